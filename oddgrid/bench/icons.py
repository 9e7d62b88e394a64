"""SVG icons as alpha masks, divided so that splits share none."""

import collections
import functools
import importlib.metadata
import importlib.resources
from dataclasses import dataclass
from pathlib import Path

import scipy.cluster.hierarchy
from PIL import Image

from oddgrid.bench import svg
from oddgrid.io import store, terminal
from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json, describe_contents, read_bytes
from oddgrid.io.paths import digest

_MOST_NAMED = 20
_LEFT_OUT = {"brands", "square-full.svg"}  # Of Font Awesome: trade marks, and an icon with no outline.


@dataclass(frozen=True)
class Icon:
    name: str
    category: str  # The folder that it is in.
    mask: Image.Image


class IconSet:
    """Every SVG under a folder that can be drawn; by default Font Awesome Free's, less the brands."""

    def __init__(self, folder: str | Path | None = None) -> None:
        if folder:
            root = store.local_folder(folder)
            require(root.is_dir(), f"{folder}: no such folder of icons.")
            self.name = f"icons from {root.resolve().name}"
        else:
            root = Path(str(importlib.resources.files("fontawesomefree"))) / "static/fontawesomefree/svgs"
            self.name = f"Font Awesome Free {importlib.metadata.version('fontawesomefree')} icons"
        inside = sorted(
            path.relative_to(root).parts for path in root.rglob("*") if path.suffix.lower() == ".svg" and path.is_file()
        )
        self._root, self._is_default = root, not folder
        self.paths = [
            root.joinpath(*parts)
            for parts in inside
            if not any(part.startswith(".") for part in parts) and (folder or not _LEFT_OUT.intersection(parts))
        ]
        require(self.paths, f"{root} holds no SVG files. Found {describe_contents(root)}.")

    @functools.cached_property
    def identity(self) -> Json:
        contents = [(path.relative_to(self._root).as_posix(), digest(read_bytes(path))) for path in self.paths]
        identity = {"name": self.name, "digest": digest(contents), "rasteriser": svg.rasteriser()}
        corrected = 0 if self._is_default else sum(drawn.is_corrected for drawn in self._drawn.values())
        return identity | ({"corrected": corrected} if corrected else {})

    @functools.cached_property
    def _drawn(self) -> dict[Path, svg.Drawn]:
        if self._is_default:
            return {path: svg.Drawn(svg.rasterise(path)) for path in self.paths}
        drawn, errors = {}, []
        for path in self.paths:
            try:
                drawn[path] = svg.rasterise_as_browser(path)
            except UserError as error:
                errors.append(error)
        if not drawn:
            raise errors[0]
        for refused in errors[:_MOST_NAMED]:
            terminal.warn(f"{refused} It is left out.")
        if len(errors) > _MOST_NAMED:
            terminal.warn(f"In all, {len(errors)} of the {len(self.paths)} icons are left out.")
        return drawn

    def split(self, name: str) -> list[Icon]:
        require(self._splits[name], f"{self._root} has too few different icons for a {name} split of its own.")
        return self._splits[name]

    @functools.cached_property
    def _splits(self) -> dict[str, list[Icon]]:
        """Icons with one name (two styles of it) or one picture (an alias) stay together. No seed is involved."""
        icons = [
            Icon(path.stem, path.parent.name * (path.parent != self._root), drawn.mask)
            for path, drawn in self._drawn.items()
        ]
        kin = scipy.cluster.hierarchy.DisjointSet(range(len(icons)))
        first: dict[str | bytes, int] = {}
        for index, icon in enumerate(icons):
            for key in (icon.name.lower(), icon.mask.tobytes()):
                kin.merge(index, first.setdefault(key, index))
        families = collections.defaultdict(list)
        for index, icon in enumerate(icons):
            families[kin[index]].append(icon)
        shuffled = sorted(families.values(), key=lambda family: digest(family[0].name.lower()))
        test = max(len(shuffled) // 5, 1)
        held_out = test + (max(len(shuffled) // 10, 1) if len(shuffled) > 2 else 0)
        parts = {"test": shuffled[:test], "val": shuffled[test:held_out], "train": shuffled[held_out:]}
        return {name: [icon for family in part for icon in family] for name, part in parts.items()}
