"""Odd-one-out sets whose items are pictures: different ones of one kind, and one of another."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from oddgrid.bench.layout import is_sequence, lay_out
from oddgrid.bench.pictures import Contrast, PictureSet
from oddgrid.bench.ranges import Ranges
from oddgrid.bench.records import ATTRIBUTES, Differences, Record
from oddgrid.bench.sampling import SPLITS
from oddgrid.io import terminal
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.image_file import decode_image
from oddgrid.io.images import encode_png
from oddgrid.io.paths import digest

_RANGES = Ranges(grid=(3, 5), side=(160, 160), gap=(10, 10), margin=(10, 10))
_KEPT_TILES = 2048


class FromImages:
    """A source of grids. Each is a function of the pictures, the seed, the split and its index."""

    name = "pictures"

    def __init__(
        self,
        folder: str | Path,
        count: int,
        *,
        pairs: Sequence[tuple[str, str]] = (),
        layout: str = "grid",
        seed: int = 0,
        ranges: Mapping[str, Any] | None = None,
    ) -> None:
        """`count` is of each split. For a sequence, the range `grid` gives the number of items."""
        for_icons = ", ".join(sorted((ranges or {}).keys() & {*ATTRIBUTES, "centred"}))
        require(not for_icons, f"The range {for_icons} is for icons. Pictures differ only in what they show.")
        require(seed >= 0 and count >= 1, "The seed cannot be negative, and a split needs at least one image.")
        self.ranges, self._is_sequence = _RANGES.replace(ranges or {}), is_sequence(layout)
        if self._is_sequence:
            self.ranges = self.ranges.replace({"cell": self.ranges.cell or self.ranges.side[1]})
        self._pictures, self._count, self._seed = PictureSet(folder, pairs), count, seed
        self._contrasts = functools.cache(self._find_contrasts)
        self._tile = functools.lru_cache(_KEPT_TILES)(self._read_tile)

    def check(self, split: str) -> None:
        self._contrasts(split)

    def image_digests(self, split: str) -> list[str]:
        return []

    def describe(self, split: str) -> str:
        kind = "good and defective parts" if self._pictures.has_defects else "classes"
        shape = "sequences" if self._is_sequence else "grids"
        return f"{shape} of pictures ({kind} from {self._pictures.root.resolve().name}), not a released set"

    def identity(self, split: str) -> Json:
        contrasts = self._contrasts(split)
        kinds = {id(kind): kind for contrast in contrasts for kind in (contrast.usual, contrast.odd)}
        return {
            "pictures": digest([list(kinds.values()), [contrast[:2] for contrast in contrasts]]),
            "layout": "sequence" if self._is_sequence else "grid",
            "seed": self._seed,
            "ranges": dataclasses.asdict(self.ranges),
            "count": self._count,
        }

    def count(self, split: str) -> int:
        self.check(split)
        return self._count

    def sample(self, split: str, index: int) -> tuple[Record, bytes]:
        random, contrasts = np.random.default_rng((self._seed, SPLITS.index(split), index)), self._contrasts(split)
        contrast = contrasts[random.integers(len(contrasts))]
        rows, columns = random.integers(*self.ranges.grid, size=2, endpoint=True).tolist()
        grid = (1 if self._is_sequence else rows, columns)
        cells, side = list(np.ndindex(grid)), int(random.integers(*self.ranges.side, endpoint=True))
        items = [contrast.usual[int(n)] for n in random.choice(len(contrast.usual), len(cells) - 1, replace=False)]
        items.insert(odd := int(random.integers(len(cells))), contrast.odd[int(random.integers(len(contrast.odd)))])

        layout = lay_out(grid, side, 0, Differences(), self.ranges, random)
        corners = [(layout.origin + column * layout.pitch, layout.origin + row * layout.pitch) for row, column in cells]
        image = Image.new("RGB", layout.size, "white")
        for item, corner in zip(items, corners, strict=True):
            image.paste(self._tile(item.path, layout.side), corner)
        record = Record(
            id=f"{split}-{self._seed}-{index}",
            image=f"image_{index}.png",
            grid=grid,
            answer=(cells[odd][0] + 1, cells[odd][1] + 1),
            attributes=(),
            image_size=layout.size,
            box=(*corners[odd], layout.side, layout.side),
            icon=contrast.odd_name,
            category=contrast.usual_name,
            is_sequence=self._is_sequence,
            pictures=tuple(item.path for item in items),
        )
        return record, encode_png(image)

    def _read_tile(self, path: str, side: int) -> Image.Image:
        return ImageOps.pad(decode_image(self._pictures.root / path), (side, side), color="white")

    def _find_contrasts(self, split: str) -> list[Contrast]:
        """Those that can fill the largest grid without showing a picture twice."""
        needed, every = self.ranges.grid[1] ** (1 if self._is_sequence else 2) - 1, self._pictures.contrasts(split)
        enough = [contrast for contrast in every if len(contrast.usual) >= needed and contrast.odd]
        lack = f"{needed} pictures of one kind and one of another in the {split} split"
        require(
            enough,
            f"{self._pictures.root} does not have {lack}. Test gets a fifth of the pictures, and val a tenth. "
            "Add pictures, or ask for fewer items, as with --range=grid=2,3.",
        )
        if left_out := sorted({one.usual_name for one in every} - {one.usual_name for one in enough}):
            terminal.warn(f"No sample has {', '.join(left_out)} as its majority class: that needs {lack}.")
        return enough
