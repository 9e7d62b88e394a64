"""The one table of benchmarks and training tasks. A user's `module:object` works in the same places."""

import importlib
import sys
from pathlib import Path
from typing import Any

from oddgrid.io.errors import UserError, first_line, unknown

REGISTRY = {
    "benchmark": {
        "oddgrid": "oddgrid.cli.oddgrid_flags:ODDGRID",
        "uhr_micro": "map_agent.cli.uhr_micro_flags:UHR_MICRO",
    },
    "task": {
        "oddgrid": "oddgrid.bench.task:OddGridTask",
    },
}


def find(kind: str, name: str) -> Any:
    """Imports the benchmark or task of that name, or the object at `module:object`."""
    module, colon, attribute = REGISTRY[kind].get(name.lower(), name).partition(":")
    if not (module and colon):
        raise unknown(kind, name, [*REGISTRY[kind], "module:object"])
    # An installed command, unlike `python train.py`, does not look for modules where it is run.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise UserError(f"The {kind} {name!r} cannot be imported: {first_line(error)}.") from error
