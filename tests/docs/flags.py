"""Writes docs/flags.md from the commands' own parsers: `python -m tests.docs.flags`."""

import argparse
import contextlib
from unittest import mock

from map_agent.cli import main as map_agent
from oddgrid.cli import evaluate, tools, train
from tests.helpers import ROOT

PAGE = ROOT / "docs/flags.md"
COMMANDS = {
    "train.py": (train.main, []),
    "eval.py": (evaluate.main, []),
    **{f"eval.py --bench={name}": (evaluate.main, [f"--bench={name}"]) for name in ("oddgrid", "uhr_micro", "vqa")},
    **{f"oddgrid {name}": (tools.main, [name]) for name in ("generate", "compare", "table", "ablate")},
    **{f"map-agent {name}": (map_agent.main, [name]) for name in ("ask", "serve", "build", "replay")},
}
INTRODUCTION = """# Flags

This page lists every flag of every command, as `--help` does. A set of flags that several commands share is listed
under the first of them. The keys that `--config.KEY=VALUE` sets are listed for
[training in general](training.md#config-keys), for [your own data](your-data.md#layouts) and for
[learning to zoom](zoom.md#training-on-your-own-scenes).
"""


def parser_of(main, arguments):
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown,
        contextlib.suppress(SystemExit),
    ):
        main([*arguments, "--help"])
    return shown.call_args.args[0]


def row(action):
    name = next(iter(action.option_strings), "")
    assert action.help, f"{name} needs a help text"
    value = action.metavar or ",".join(action.choices or ()) or ("" if name else action.dest)
    text = action.help.replace("%%", "%").replace("<", "&lt;")
    return "| `{}` | {} |".format(*(cell.replace("|", "\\|") for cell in (f"{name}={value}".strip("="), text)))


def render():
    parts, listed = [INTRODUCTION], {}
    for command, how in COMMANDS.items():
        rows, shared = [], {}
        for group in parser_of(*how)._action_groups:
            own = tuple(row(action) for action in group._group_actions if action.dest != "help")
            if own in listed:
                shared.setdefault(listed[own], []).append("general" if group.title == "options" else group.title)
            elif own:
                listed[own], rows = command, [*rows, *own]
        parts.append(f"## `{command}`\n\n| flag | meaning |\n|---|---|\n" + "\n".join(rows) + "\n")
        parts += [
            f"It shares these sets of flags with `{first}`: {'; '.join(sets)}.\n" for first, sets in shared.items()
        ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render())
