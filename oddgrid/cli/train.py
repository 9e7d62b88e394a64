"""Trains a vision-language model, by GRPO or another method. Run the same command again to resume."""

import argparse
import copy
from collections.abc import Sequence

from oddgrid.cli import config_file, plans
from oddgrid.cli.command import Parser, as_command
from oddgrid.cli.hosts import add_host_flags, join_hosts
from oddgrid.io import terminal
from oddgrid.io.errors import require
from oddgrid.io.files import Json, flatten
from oddgrid.io.paths import is_remote


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(
        description=__doc__,
        allow_abbrev=False,
        epilog="--config.KEY=VALUE sets any key, as in --config.grpo.steps=50.",
    )
    parser.add_argument(
        "--config",
        required=True,
        metavar="FILE[:PRESET]",
        help="configs/grpo_curriculum.py has paper, 24gb, smolvlm, cpu",
    )
    parser.add_argument("--workdir", metavar="DIR", help="default: under runs/, named after the config")
    parser.add_argument(
        "--accept_changes",
        action="store_true",
        help="resume although the task's code or data was edited, and record it",
    )
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--prepare", action="store_true", help="only fetch the model and build the data, as before renting a pod")
    plans.add_plan_flags(instead, parser)
    add_host_flags(parser)
    flags, others = parser.parse_known_args(arguments)
    with as_command():
        _train(flags, config_file.read_overrides(others, parser))


def _train(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    path, named = config_file.locate(flags.config)
    named = overrides.pop("preset", named)
    require(flags.plan or not flags.estimate_only, "--estimate_only goes with --plan.")

    if flags.prepare or flags.plan:  # Both are for use off the pod.
        plans.leave_accelerators_alone(flags)
    join_hosts(flags)

    from oddgrid.cli.workdirs import Command
    from oddgrid.train import Settings, prepare, train
    from oddgrid.train.settings import as_dict
    from oddgrid.train.workdir import migration
    from oddgrid.train.workdir.folder import Workdir

    for_pod = bool(flags.plan) or (flags.prepare and is_remote(flags.workdir or ""))
    stored = Workdir.at(flags.workdir).settings() if flags.workdir and Workdir.at(flags.workdir).holds_run() else None
    fallback = stored.preset if stored else ""
    loaded = as_dict(config_file.load(path, named, fallback=fallback, for_accelerator=for_pod, flags=overrides))
    ceiling = migration.pop_ceiling(loaded)
    flagged_ceiling = float(overrides.pop(migration.CEILING)) if migration.CEILING in overrides else None
    plain = Settings.read(loaded).to_config()
    config = _overridden(plain, overrides)
    why = "the default for an accelerator" if for_pod else "the default for this machine"
    why = "as named" if named else "as the workdir has it" if stored else why
    title = f"Preset {config['preset']} ({why})" if config["preset"] else str(path)
    if flags.plan:
        terminal.say(f"{title}; planning for {flags.plan}")
        plans.show_training_plan(Settings.from_config(config), flags)
        return

    workdir, config = Command(path, plain, config, overrides, flagged_ceiling).workdir(flags.workdir)
    if ceiling := flagged_ceiling or ceiling:  # Only a run that began with it may still be given it.
        config["warmup"]["max_accuracy"] = ceiling
    if is_remote(workdir) and config["task"].get("data_dir") == "":
        config["task"]["data_dir"] = str(Workdir.at(workdir).data)
    terminal.say(f"{title}; workdir {workdir}")
    if flags.prepare:
        prepare(config, workdir)
        terminal.say("The model and the data are ready. Run the same command without --prepare to train.")
        return
    train(config, workdir, accept_changes=flags.accept_changes)
    terminal.say(f"\nThe model is in {workdir}/export, and its curves and replies in {workdir}/report.html.")


def _overridden(plain: Json, overrides: dict[str, str]) -> Json:
    from oddgrid.train import Settings

    config_file.override(config := copy.deepcopy(plain), overrides)
    asked, taken = flatten(config), flatten(Settings.read(config).resolved().to_config())
    for key in (key for key in overrides if asked[key] not in (None, taken[key])):
        terminal.warn(f"Under {taken['objective.name']}, {key} is {taken[key]} and not {asked[key]}.")
    return config
