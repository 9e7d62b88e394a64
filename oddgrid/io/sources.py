"""Digests of a user's code: a module, and every module of theirs that it imports."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from oddgrid.io.paths import digest
from oddgrid.io.registry import HELD, load

_OURS = ("oddgrid", "map_agent")


def digests(*places: str) -> dict[str, str]:
    """By file name, for places such as `module:object` or `file.py:object` that have been loaded.

    Installed libraries are left out, except one that a place names. Imports within functions count.
    """
    held = {place: digest(_definition(load("object", place), set())) for place in places if place.startswith(HELD)}
    modules = [place.rpartition(":")[0] for place in places if place not in held]
    named = {module.partition(".")[0] for module in modules if not module.endswith(".py")}
    waiting = [(Path(one).expanduser().resolve(), Path(one).name) for one in modules if one.endswith(".py")]
    waiting += [found for module in modules if not module.endswith(".py") for found in _files(module, named)]
    found: dict[Path, str] = {}
    while waiting:
        path, name = waiting.pop(0)
        if path not in found:
            found[path] = name if name not in found.values() else f"{name} ({len(found)})"
            waiting += _imported(path, named)
    return held | {name: digest(path.read_bytes().replace(b"\r\n", b"\n")) for path, name in found.items()}


def place_of(definition: type) -> str:
    """The place of a class. One of ours, or one that a notebook defines, has no digests."""
    is_ours = definition.__module__.partition(".")[0] in _OURS
    path = None if is_ours else getattr(sys.modules.get(definition.__module__), "__file__", None)
    return f"{path or _OURS[0]}:{definition.__name__}"


def _definition(value: Any, seen: set[int]) -> Any:
    """JSON that changes with the code of an object from a notebook, and with the functions and CONSTANTS that it uses.

    Of an object's attributes, only those that its constructor takes count. Others may change as it works.
    """
    if isinstance(value, str | int | float | None):
        return repr(value)
    if isinstance(value, tuple | list):
        return [_definition(one, seen) for one in value]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _definition(value.co_consts, seen)]
    if id(value) in seen:
        return None
    seen.add(id(value))
    if isinstance(value, functools.partial):
        return _definition([value.func, value.args, sorted(value.keywords.items())], seen)
    value = inspect.unwrap(getattr(value, "__func__", value))
    if inspect.isfunction(value):
        if str(value.__module__).partition(".")[0] in _OURS:
            return value.__qualname__
        scope, names = value.__globals__, sorted(names_in(value.__code__) & value.__globals__.keys())
        helpers = [one for one in map(scope.get, names) if inspect.isfunction(one) and one.__globals__ is scope]
        constants = [scope[name] for name in names if name.isupper() and isinstance(scope[name], str | int | float)]
        defaults = value.__defaults__, sorted((value.__kwdefaults__ or {}).items())
        captured = [one for one in closed_over(value) if inspect.isfunction(one) or isinstance(one, str | int | float)]
        return _definition([value.__code__, defaults, constants, helpers, captured], seen)
    kind = value if inspect.isclass(value) else type(value)
    own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in (*_OURS, "builtins")]
    methods = [one for base in own for one in vars(base).values() if inspect.isfunction(one)]
    taken = getattr(getattr(kind, "__init__", None), "__code__", None)
    fields = [getattr(value, name, None) for name in (taken.co_varnames[1:] if taken else ())]
    return _definition([methods, [one for one in fields if callable(one) or isinstance(one, str | int | float)]], seen)


def closed_over(function: Any) -> list[Any]:
    """The values that it has captured from the functions around it."""
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # A name that has no value yet.
            values.append(cell.cell_contents)
    return values


def names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _imported(path: Path, named: set[str]) -> Iterator[tuple[Path, str]]:
    with contextlib.suppress(SyntaxError):  # In a module that was never run.
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (found for alias in node.names for found in _files(alias.name, named))
            elif isinstance(node, ast.ImportFrom):
                for name in (f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names):
                    yield from _within([path.parents[node.level - 1]], name) if node.level else _files(name, named)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
                names = [str(one.value) for one in node.args[:1] if isinstance(one, ast.Constant)]
                yield from (found for name in names if not name.startswith(".") for found in _files(name, named))


def _files(module: str, named: set[str]) -> list[tuple[Path, str]]:
    """The files that importing the module runs. Nothing is imported to find them."""
    top = module.partition(".")[0]
    try:
        spec = None if top in _OURS or top in sys.stdlib_module_names else importlib.util.find_spec(top)
    except ValueError:  # It was made at run time.
        return []
    folders = (
        [Path(one).parent for one in spec.submodule_search_locations or [spec.origin or ""] if one] if spec else []
    )
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return _within([one for one in folders if top in named or not any(map(one.is_relative_to, libraries))], module)


def _within(folders: list[Path], module: str) -> list[tuple[Path, str]]:
    parts = module.split(".")
    stems = ["/".join(parts[: count + 1]) for count in range(len(parts))]
    names = [name for stem in stems for name in (f"{stem}.py", f"{stem}/__init__.py")]
    paths = [(folder, path) for folder in folders for name in names for path in sorted(folder.glob(name))]  # For `*`.
    return [(path.resolve(), path.relative_to(folder).as_posix()) for folder, path in paths]
