"""Digests of a user's code: a module, and every module of theirs that it imports."""

import ast
import contextlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from oddgrid.io.paths import digest

_OURS = ("oddgrid", "map_agent")


def digests(*places: str) -> dict[str, str]:
    """By file name, for places such as `module:object` or `file.py:object` that have been loaded.

    Installed libraries are left out, except one that a place names. Imports within functions count.
    """
    modules = [place.rpartition(":")[0] for place in places]
    named = {module.partition(".")[0] for module in modules if not module.endswith(".py")}
    waiting = [(Path(one).expanduser().resolve(), Path(one).name) for one in modules if one.endswith(".py")]
    waiting += [found for module in modules if not module.endswith(".py") for found in _files(module, named)]
    found: dict[Path, str] = {}
    while waiting:
        path, name = waiting.pop(0)
        if path not in found:
            found[path] = name if name not in found.values() else f"{name} ({len(found)})"
            waiting += _imported(path, named)
    return {name: digest(path.read_bytes().replace(b"\r\n", b"\n")) for path, name in found.items()}


def place_of(definition: type) -> str:
    """The place of a class. One of ours, or one that a notebook defines, has no digests."""
    is_ours = definition.__module__.partition(".")[0] in _OURS
    path = None if is_ours else getattr(sys.modules.get(definition.__module__), "__file__", None)
    return f"{path or _OURS[0]}:{definition.__name__}"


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
    folders = [Path(one).parent for one in spec.submodule_search_locations or [spec.origin] if one] if spec else []
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return _within([one for one in folders if top in named or not any(map(one.is_relative_to, libraries))], module)


def _within(folders: list[Path], module: str) -> list[tuple[Path, str]]:
    parts = module.split(".")
    stems = ["/".join(parts[: count + 1]) for count in range(len(parts))]
    names = [name for stem in stems for name in (f"{stem}.py", f"{stem}/__init__.py")]
    paths = [(folder, path) for folder in folders for name in names for path in sorted(folder.glob(name))]  # For `*`.
    return [(path.resolve(), path.relative_to(folder).as_posix()) for folder, path in paths]
