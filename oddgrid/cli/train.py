"""Trains a vision-language model with GRPO. Run the same command again to resume."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from oddgrid.cli import config_file
from oddgrid.cli.command import as_command
from oddgrid.runtime import terminal
from oddgrid.runtime.files import digest


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        allow_abbrev=False,
        epilog="--config.KEY=VALUE sets any key, as in --config.grpo.steps=50.",
    )
    parser.add_argument(
        "--config", required=True, metavar="FILE[:PRESET]", help="such as configs/grpo_curriculum.py:cpu"
    )
    parser.add_argument("--workdir", metavar="DIR", help="default: under runs/, named after the config")
    flags, others = parser.parse_known_args(arguments)
    with as_command():
        _train(flags, config_file.read_overrides(others))


def _train(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    path, named = config_file.locate(flags.config)
    named = overrides.pop("preset", named)

    from oddgrid.grpo import Settings, train
    from oddgrid.grpo.workdir import Workdir, fixed_keys

    preset, why = named, "as named"
    if not named and flags.workdir and Workdir.at(flags.workdir).holds_run():
        preset, why = Workdir.at(flags.workdir).settings().preset, "as the workdir has it"
    elif not named:
        why = "the default for this machine"
    config = Settings.from_config(config_file.load(path, preset)).to_config()
    plain = fixed_keys(Settings.from_config(config))
    config_file.override(config, overrides)
    settings = Settings.from_config(config)

    variant = "" if fixed_keys(settings) == plain else digest(fixed_keys(settings))[:6]
    workdir = flags.workdir or Path("runs", "-".join(filter(None, [path.stem, settings.preset, variant])))
    terminal.say(f"{f'Preset {settings.preset} ({why})' if settings.preset else path}; workdir {workdir}")
    train(config, workdir)
    terminal.say(f"\nThe model is in {workdir}/export, and the learning curve in {workdir}/curve.png.")
