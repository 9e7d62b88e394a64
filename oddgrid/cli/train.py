"""Trains a vision-language model with GRPO. Run the same command again to resume."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from oddgrid.cli import config_file
from oddgrid.cli.command import as_command
from oddgrid.cli.hosts import add_host_flags, join_hosts
from oddgrid.runtime import terminal
from oddgrid.runtime.errors import require
from oddgrid.runtime.paths import digest, is_remote

if TYPE_CHECKING:
    from oddgrid.grpo import Settings


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        allow_abbrev=False,
        epilog="--config.KEY=VALUE sets any key, as in --config.grpo.steps=50.",
    )
    parser.add_argument(
        "--config", required=True, metavar="FILE[:PRESET]", help="configs/grpo_curriculum.py has paper, smolvlm and cpu"
    )
    parser.add_argument("--workdir", metavar="DIR", help="default: under runs/, named after the config")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--prepare", action="store_true", help="only fetch the model and build the data, as before renting a pod")
    instead("--plan", metavar="TOPOLOGY", help="only compile for a TPU slice, such as v5e-16, and say whether it fits")
    add_host_flags(parser)
    flags, others = parser.parse_known_args(arguments)
    with as_command():
        _train(flags, config_file.read_overrides(others))


def _train(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    path, named = config_file.locate(flags.config)
    named = overrides.pop("preset", named)

    if flags.prepare or flags.plan:  # Both are for use off the pod, and leave any accelerator alone.
        os.environ["JAX_PLATFORMS"], flags.num_hosts = "cpu", 1
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Only a TPU could read such entries back.
    join_hosts(flags)

    from oddgrid.grpo import Settings, prepare, train
    from oddgrid.grpo.workdir import Workdir, fixed_keys

    for_pod = bool(flags.plan) or (flags.prepare and is_remote(flags.workdir or ""))
    preset, why = named, "as named"
    if not named and flags.workdir and Workdir.at(flags.workdir).holds_run():
        preset, why = Workdir.at(flags.workdir).settings().preset, "as the workdir has it"
    elif not named:
        why = "the default for an accelerator" if for_pod else "the default for this machine"
    config = Settings.from_config(config_file.load(path, preset, for_accelerator=for_pod)).to_config()
    plain = fixed_keys(Settings.from_config(config))
    config_file.override(config, overrides)
    settings = Settings.from_config(config)

    title = f"Preset {settings.preset} ({why})" if settings.preset else str(path)
    if flags.plan:
        terminal.say(f"{title}; planning for {flags.plan}")
        _plan(settings, flags.plan)
        return

    variant = "" if fixed_keys(settings) == plain else digest(fixed_keys(settings))[:6]
    workdir = flags.workdir or Path("runs", "-".join(filter(None, [path.stem, settings.preset, variant])))
    if is_remote(workdir) and config["task"].get("data_dir") == "":
        config["task"]["data_dir"] = str(Workdir.at(workdir).data)
    terminal.say(f"{title}; workdir {workdir}")
    if flags.prepare:
        prepare(config, workdir)
        terminal.say("The model and the data are ready. Run the same command without --prepare to train.")
        return
    train(config, workdir)
    terminal.say(f"\nThe model is in {workdir}/export, and the learning curve in {workdir}/curve.png.")


def _plan(settings: "Settings", topology: str) -> None:
    from oddgrid.grpo.plan import plan

    made = plan(settings, topology)
    terminal.show(made.table())
    require(made.fits, f"This config does not fit {topology}.")
