"""The one table of benchmarks and training tasks. A user's `module:object` works in the same places."""

import argparse
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from oddgrid.io.errors import UserError, first_line, require, unknown
from oddgrid.io.paths import digest

REGISTRY = {
    "benchmark": {
        "oddgrid": "oddgrid.cli.oddgrid_flags:ODDGRID",
        "uhr_micro": "map_agent.cli.uhr_micro_flags:UHR_MICRO",
        "vqa": "oddgrid.cli.vqa_flags:VQA",
    },
    "task": {
        "oddgrid": "oddgrid.bench.task:OddGridTask",
        "vqa": "oddgrid.vqa.task:VqaTask",
        "zoom": "map_agent.training.task:ZoomTask",
    },
    # The agents live in map_agent, which oddgrid does not import.
    "agents": {
        "add_flags": "map_agent.cli.flags:add_agent_flags",
        "for_questions": "map_agent.cli.flags:for_questions",
    },
}


@dataclass(frozen=True)
class BenchmarkEntry:
    """What `--bench` names. `create` makes a `Benchmark` from the flags, among them those that `add_flags` declared.

    The shipped entries import their benchmarks within `create`, so that `--help` does not wait for JAX.
    """

    create: Callable[[argparse.Namespace], Any]
    add_flags: Callable[[argparse.ArgumentParser], None] = lambda parser: None


def find(kind: str, name: str) -> Any:
    """Imports the benchmark or task of that name, or the object at `module:object`."""
    return load(kind, place_named(kind, name))


def place_named(kind: str, name: str) -> str:
    if ":" not in (place := REGISTRY[kind].get(name.lower(), name)):
        raise unknown(kind, name, [*REGISTRY[kind], "module:object"])
    return place


def load(kind: str, place: str) -> Any:
    """The object at `module:object` or `path/to/file.py:object`. `kind` is for messages."""
    module, _, attribute = place.rpartition(":")
    folder = Path.cwd()  # An installed command, unlike `python train.py`, does not look for modules where it is run.
    if module.endswith(".py"):
        require((path := Path(module).expanduser().resolve()).is_file(), f"The {kind} {place!r}: no such file.")
        folder = path.parent
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        return getattr(_from_file(path) if module.endswith(".py") else importlib.import_module(module), attribute)
    except Exception as error:  # It may be the user's code.
        raise UserError(f"The {kind} {place!r} cannot be imported: {first_line(error)}.") from error


def source_digest(definitions: Iterable[object]) -> str:
    """Changes when a file that defines one of these functions or classes does."""
    paths = [path for one in definitions if (path := getattr(inspect.getmodule(one), "__file__", None))]
    return digest([digest(Path(path).read_bytes()) for path in paths])


def _from_file(path: Path) -> ModuleType:
    """Under a name of its own, since another module may have the file's."""
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{digest(str(path))}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
