"""What a program can be written against: names, parameters, flags and config keys."""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import io
import re

PACKAGES = (
    "oddgrid",
    *(f"oddgrid.{name}" for name in ("vlm", "evaluation", "grpo", "bench")),
    *(f"map_agent.{name}" for name in ("imagery", "agent", "uhr_micro")),
)
COMMANDS = (
    "oddgrid.cli.train",
    *(f"oddgrid.cli.evaluate --bench={name}" for name in ("oddgrid", "uhr_micro")),
    *(f"oddgrid.cli.tools {name}" for name in ("generate", "compare", "ablate")),
    *(f"map_agent.cli.main {name}" for name in ("ask", "build", "replay")),
)
CONFIGS = ("grpo_curriculum", "grpo_no_curriculum", "grpo_no_distance", "grpo_plain", "gspo")
PRESETS = ("paper", "smolvlm", "cpu")


def names():
    """Each public name and member, with its parameters if it is called."""
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            found[path] = _parameters(value)
            if inspect.isclass(value):
                found |= {f"{path}.{member}": _parameters(getattr(value, member, None)) for member in _members(value)}
    return found


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith(("oddgrid", "map_agent"))]
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return sorted({name for name in [*fields, *(n for base in ours for n in vars(base))] if not name.startswith("_")})


def _parameters(value):
    """As in `name`, `name=default` and `*name=default`, which is given by keyword only."""
    if not callable(value) or isinstance(value, enum.EnumMeta):
        return []
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # An exception class.
        return []

    def default(value):
        plain = isinstance(value, str | int | float | tuple | None)
        return "" if value is inspect.Parameter.empty else f"={value!r}" if plain else "=..."

    stars = {inspect.Parameter.KEYWORD_ONLY: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [stars.get(one.kind, "") + one.name + default(one.default) for one in parameters]


def flags():
    found = {}
    for command in COMMANDS:
        module, *arguments = command.split()
        with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
            importlib.import_module(module).main([*arguments, "--help"])
        found[command] = sorted(set(re.findall(r"^  (--\w+)", text.getvalue(), re.MULTILINE)))
    return found


def presets():
    """Every key of every preset, with its value."""

    def flat(section, prefix=""):
        for key, value in section.items():
            yield from flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]

    get_config = importlib.import_module("oddgrid.configs.grpo_curriculum").get_config
    return {preset: dict(flat(get_config(preset).to_dict())) for preset in PRESETS}
