"""SVG icons as alpha masks, divided so that splits share none."""

import codecs
import collections
import functools
import importlib.metadata
import importlib.resources
import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.cluster.hierarchy
from PIL import Image

from oddgrid.io import store
from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.files import Json, describe_contents, read_bytes
from oddgrid.io.paths import digest

_MASK_SIDE = 192  # Twice the largest icon of the paper's distribution.
_LEFT_OUT = {"brands", "square-full.svg"}  # Of Font Awesome: trade marks, and an icon with no outline.


@dataclass(frozen=True)
class Icon:
    name: str
    category: str  # The folder that it is in.
    mask: Image.Image


@functools.cache
def rasteriser() -> str:
    try:
        import cairosvg  # noqa: F401
    except (ImportError, OSError):  # OSError: the system has no libcairo.
        return "resvg-py"
    return "cairosvg"


def rasterise(path: Path) -> Image.Image:
    """The icon's coverage, centred in a square."""
    svg = read_bytes(path)
    try:
        if svg.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            svg = re.sub(r"<\?xml.*?\?>", "", svg.decode("utf-16"), count=1).encode()
        svg = svg.removeprefix(codecs.BOM_UTF8).lstrip()
        require(svg, "the file is empty")  # cairosvg would take no bytes as a cue to open the current folder.
        if rasteriser() == "cairosvg":
            import cairosvg

            png = cairosvg.svg2png(bytestring=svg, output_width=_MASK_SIDE, output_height=_MASK_SIDE)
        else:
            import resvg_py

            png = bytes(
                resvg_py.svg_to_bytes(
                    svg_string=svg.decode(errors="replace"),
                    width=_MASK_SIDE,
                    height=_MASK_SIDE,
                    skip_system_fonts=True,
                )
            )
    except Exception as error:  # cairosvg raises whatever its parsing runs into.
        raise UserError(f"{path}: not a valid SVG ({first_line(error)}).") from error
    alpha = Image.open(io.BytesIO(png)).convert("RGBA").getchannel("A")
    least, most = np.asarray(alpha).min(), np.asarray(alpha).max()
    require(most > 0, f"{path}: the SVG draws nothing.")
    require(least < most, f"{path}: the SVG fills its whole canvas. An icon needs a transparent background.")
    mask = Image.new("L", (_MASK_SIDE, _MASK_SIDE))
    # Stretched to full opacity, so that the colour on the page is the colour that is recorded.
    mask.paste(
        alpha.point(lambda value: value * 255 / int(most)),
        ((_MASK_SIDE - alpha.width) // 2, (_MASK_SIDE - alpha.height) // 2),
    )
    return mask


class IconSet:
    """Every SVG under a folder; by default Font Awesome Free's, less the brands."""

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
        self._root = root
        self.paths = [
            root.joinpath(*parts)
            for parts in inside
            if not any(part.startswith(".") for part in parts) and (folder or not _LEFT_OUT.intersection(parts))
        ]
        require(self.paths, f"{root} holds no SVG files. Found {describe_contents(root)}.")

    @functools.cached_property
    def identity(self) -> Json:
        contents = [(path.relative_to(self._root).as_posix(), digest(read_bytes(path))) for path in self.paths]
        return {"name": self.name, "digest": digest(contents), "rasteriser": rasteriser()}

    def split(self, name: str) -> list[Icon]:
        require(self._splits[name], f"{self._root} has too few different icons for a {name} split of its own.")
        return self._splits[name]

    @functools.cached_property
    def _splits(self) -> dict[str, list[Icon]]:
        """Icons with one name (two styles of it) or one picture (an alias) stay together. No seed is involved."""
        icons = [
            Icon(path.stem, path.parent.name * (path.parent != self._root), rasterise(path)) for path in self.paths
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
