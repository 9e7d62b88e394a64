"""Binary masks as runs of pixels, so that scoring one never allocates an array of the image's size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from map_agent.imagery.geometry import Rect, Size
from map_agent.questions.metrics import with_partial_credit


@dataclass(frozen=True, eq=False)
class Mask:
    size: Size
    starts: np.ndarray  # Of each run of foreground, counting down the columns as COCO does.
    ends: np.ndarray

    @classmethod
    def from_windows(cls, size: Size, windows: Iterable[tuple[int, int, np.ndarray]]) -> "Mask":
        """Each window is its left, its top and its pixels. They share no column, and go from left to right."""
        edges = [np.zeros(0, np.int64)]
        for left, top, pixels in windows:
            columns, rows = np.nonzero(np.diff(pixels.T, axis=1, prepend=False, append=False))
            edges.append((columns + left) * size[1] + rows + top)
        # A run that ends a column and one that starts the next are one run.
        places, counts = np.unique(np.concatenate(edges), return_counts=True)
        return cls(size, places[counts == 1][::2], places[counts == 1][1::2])

    @classmethod
    def from_box(cls, size: Size, box: Sequence[float]) -> "Mask":
        """The pixels whose centres lie in the box."""
        left, top, right, bottom = (math.ceil(value - 0.5) for value in box)
        columns = np.arange(left, right if bottom > top else left, dtype=np.int64) * size[1]
        return cls(size, columns + top, columns + bottom)

    @classmethod
    def from_polygon(cls, size: Size, values: Sequence[float]) -> "Mask":
        """As the official code draws it: truncated vertices, and Pillow's fill with its outline."""
        extent = Rect.around([int(value) for value in values])
        top, bottom = max(int(extent.top), 0), min(int(extent.bottom) + 1, size[1])
        # Only rows are cropped. Pillow computes x in floats, so a shift in x could change the rounding.
        canvas = Image.new("1", (min(max(int(extent.right) + 1, 1), size[0]), max(bottom - top, 0)))
        points = [(int(x), int(y) - top) for x, y in zip(values[::2], values[1::2], strict=True)]
        ImageDraw.Draw(canvas).polygon(points, fill=1, outline=1)
        return cls.from_windows(size, [(0, top, np.asarray(canvas, bool))] if canvas.height else [])

    @classmethod
    def from_rle(cls, size: Size, text: str) -> "Mask":
        """Reads COCO's compressed form. Raises `ValueError` unless it describes an image of this size."""
        lengths: list[int] = []
        value = shift = 0
        for code in (ord(character) - 48 for character in text):
            if not 0 <= code < 64 or shift > 60:
                raise ValueError("it is not a compressed COCO RLE")
            value, shift = value | (code & 31) << shift, shift + 5
            if not code & 32:
                signed = value - (1 << shift if code & 16 else 0)
                lengths.append(signed + (lengths[-2] if len(lengths) > 2 else 0))
                value = shift = 0
        if shift or min(lengths, default=-1) < 0 or sum(lengths) != size[0] * size[1]:
            raise ValueError(f"its runs do not add up to {size[0]} x {size[1]} pixels")
        edges = np.cumsum(lengths[: len(lengths) // 2 * 2], dtype=np.int64)
        filled = edges[1::2] > edges[::2]
        return cls(size, edges[::2][filled], edges[1::2][filled])

    def to_rle(self) -> str:
        edges = [0, *np.stack([self.starts, self.ends], axis=1).ravel().tolist()]
        total = self.size[0] * self.size[1]
        lengths, characters = np.diff(edges + [total] * (edges[-1] < total)).tolist(), []
        for index, length in enumerate(lengths):
            value, more = length - (lengths[index - 2] if index > 2 else 0), True
            while more:
                group, value = value & 31, value >> 5
                more = value != (-1 if group & 16 else 0)
                characters.append(chr(48 + group + 32 * more))
        return "".join(characters)

    @property
    def area(self) -> int:
        return int((self.ends - self.starts).sum())

    def overlap(self, other: "Mask") -> int:
        edges = np.concatenate([self.starts, other.starts, self.ends, other.ends])
        order = np.argsort(edges, kind="stable")
        depth = np.cumsum(np.repeat([1, -1], len(edges) // 2)[order])
        return int(np.diff(edges[order])[depth[:-1] == 2].sum())

    def centroid(self) -> np.ndarray:
        height = self.size[1]

        def sums_before(places: np.ndarray) -> np.ndarray:
            columns, rows = np.divmod(places, height)
            x = height * (columns * (columns - 1) // 2) + columns * rows
            return np.stack([x, columns * (height * (height - 1) // 2) + rows * (rows - 1) // 2])

        return (sums_before(self.ends) - sums_before(self.starts)).sum(axis=1) / self.area

    def extent(self) -> Rect:
        (first_columns, tops), (last_columns, bottoms) = (
            np.divmod(x, self.size[1]) for x in (self.starts, self.ends - 1)
        )
        wraps = (last_columns > first_columns).any()
        rows = (0, self.size[1]) if wraps else (int(tops.min()), int(bottoms.max()) + 1)
        return Rect(int(first_columns[0]), rows[0], int(last_columns[-1]) + 1, rows[1])


def mask_score(predicted: Mask, truth: Mask) -> tuple[float, float]:
    """The official score, and the IoU."""
    smaller, larger = sorted((predicted.area, truth.area))
    if not smaller:
        return 0.0, 0.0
    shared, extent = predicted.overlap(truth), truth.extent()
    iou = shared / (smaller + larger - shared)
    distance = np.linalg.norm(predicted.centroid() - truth.centroid())
    terms = np.array(iou), np.array(distance), math.hypot(extent.width, extent.height), np.array(smaller / larger)
    return float(with_partial_credit(*terms)), iou
