"""`--config=FILE[:PRESET]` and `--config.KEY=VALUE`."""

import argparse
import functools
import importlib.resources
import inspect
import runpy
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oddgrid.cli.command import literal, unknown_argument
from oddgrid.io.errors import UserError, require, unknown
from oddgrid.io.files import Json, flatten


def locate(argument: str) -> tuple[Path, str]:
    """The file, and the preset or "". A file that is not there is looked for among the packaged ones."""
    name, colon, preset = argument.rpartition(":")
    if not colon or preset.endswith(".py"):
        name, preset = argument, ""
    path = Path(name).expanduser()
    if not path.is_file() and path.parent in (Path(), Path("configs")):
        path = Path(str(importlib.resources.files("oddgrid.configs"))) / path.with_suffix(".py").name
    require(path.is_file(), f"{name}: no such config file.")
    return path, preset.strip().lower()


def is_shipped(path: Path) -> bool:
    return path.resolve().parent == Path(str(importlib.resources.files("oddgrid.configs"))).resolve()


def load(
    path: Path,
    preset: str,
    *,
    fallback: str = "",
    for_accelerator: bool = False,
    flags: Mapping[str, str] | None = None,
) -> Json:
    """Runs the file, as ml_collections does, and calls its `get_config`.

    With no `preset`, a file that has presets gives `fallback`, or with `for_accelerator` its `ACCELERATOR_PRESET`.
    If `get_config` has the keyword-only parameter `flags`, it gets the `--config.KEY` flags, to suit its defaults to.
    """
    if str(path.resolve().parent) not in sys.path:  # So that the file can name a task that lies beside it.
        sys.path.append(str(path.resolve().parent))
    try:
        names = runpy.run_path(str(path))
        get_config = names.get("get_config")
        if not callable(get_config):
            raise UserError(f"{path} defines no get_config function.")
        parameters = dict(inspect.signature(get_config).parameters)
        if "flags" in parameters and parameters["flags"].kind is inspect.Parameter.KEYWORD_ONLY:
            get_config = functools.partial(get_config, flags=dict(flags or {}))
            del parameters["flags"]
        if parameters:
            preset = preset or fallback or names.get("ACCELERATOR_PRESET", "") * for_accelerator
        else:
            require(not preset, f"{path} has no presets.")
        config = get_config(preset) if preset else get_config()
        return dict(config) if isinstance(config, Mapping) else config.to_dict()
    except (SyntaxError, AttributeError, KeyError, TypeError, NameError, ImportError) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        cause = " ".join(str(error.args[0] if error.args else error).split())
        raise UserError(f"{path}, line {lines[-1] if lines else getattr(error, 'lineno', 1)}: {cause}") from error


def read_overrides(arguments: Sequence[str], parser: argparse.ArgumentParser) -> dict[str, str]:
    """From the arguments that the parser does not know."""
    overrides, remaining = {}, iter(arguments)
    for argument in remaining:
        if not argument.startswith("--config."):
            raise UserError(unknown_argument(parser, argument))
        key, equals, text = argument.removeprefix("--config.").partition("=")
        overrides[key] = text if equals else next(remaining, "--")
        require(
            equals or not overrides[key].startswith("--"),
            f"{argument} needs a value, as in {argument}=VALUE.",
        )
    return overrides


def override(config: Json, overrides: Mapping[str, str]) -> None:
    """Sets keys that the config has, to values of the type that they have. An algorithm checks its own keys itself."""
    known = flatten(config)
    for key, text in overrides.items():
        if key not in known and key.rpartition(".")[0] != "objective":
            raise unknown("config key", key, known)
        put(config, key, _like(known.get(key), key, text))


def put(config: Json, key: str, value: Any) -> None:
    *sections, leaf = key.split(".")
    for name in sections:
        config = config[name]
    config[leaf] = value


def _like(old: Any, key: str, text: str) -> Any:
    if isinstance(old, str):
        return text
    value = literal(text)
    if isinstance(old, tuple | list):
        numbers = isinstance(value, tuple | list) and all(isinstance(item, int | float) for item in value)
        require(numbers, f"{key} must be numbers like {old}, not {text!r}.")
        return tuple(value)
    if old is None or type(value) is type(old):
        return value
    exact = type(value) in (int, float) and abs(value) < 2**63 and type(old)(value) == value
    require(exact, f"{key} must be of type {type(old).__name__}, not {text!r}.")
    return type(old)(value)
