"""Finds benchmarks, tasks and users' objects by name."""

import argparse
import importlib.metadata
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

HELD = "python:"  # Opens the name of an object that was passed from Python.

_places: dict[str, dict[str, str]] = {}
_held: dict[str, Any] = {}
_loaded: set[str] = set()


@dataclass(frozen=True)
class BenchmarkEntry:
    """What `--bench` names. `create` makes a `Benchmark` from the flags, among them those that `add_flags` declared.

    The shipped entries import their benchmarks within `create`, so that `--help` does not wait for JAX.
    """

    create: Callable[[argparse.Namespace], Any]
    add_flags: Callable[[argparse.ArgumentParser], None] = lambda parser: None


def register(kind: str, **places: str) -> None:
    """Gives short names to places such as `module:object`. Other packages do so by entry points in `oddgrid.KIND`."""
    _places[kind] = _places.get(kind, {}) | places


def names(kind: str) -> dict[str, str]:
    plugged_in = importlib.metadata.entry_points(group=f"oddgrid.{kind}")
    return _places.get(kind, {}) | {point.name: point.value for point in plugged_in}


def hold(label: str, value: Any) -> str:
    """A name for the object, which can stand in a config for as long as this process lives."""
    _held[HELD + label] = value
    return HELD + label


def find(kind: str, name: str) -> Any:
    """Imports the benchmark or task of that name, or the object at `module:object`."""
    return load(kind, place_named(kind, name))


def place_named(kind: str, name: str) -> str:
    if ":" in name:
        return name
    own = _places.get(kind, {})
    if name.lower() not in (known := own if name.lower() in own else names(kind)):  # Listing packages is slow.
        raise unknown(kind, name, [*known, "module:object"])
    return known[name.lower()]


def load(kind: str, place: str) -> Any:
    """The object at `module:object` or `path/to/file.py:object`. `kind` is for messages."""
    if place.startswith(HELD):
        require(
            place in _held, f"The {kind} {place} was passed from Python, so a command cannot find it. Name another."
        )
        return _held[place]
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
    """Under a name of its own, since another module may have the file's. It runs again only after an edit."""
    name = f"{path.stem}_{digest([str(path), digest(path.read_bytes())])}"
    if name not in _loaded:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        _loaded.add(name)
    return sys.modules[name]
