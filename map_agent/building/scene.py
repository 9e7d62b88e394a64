"""An image and what is labelled in it, whatever format that came in."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely

from map_agent.imagery.geometry import Rect, Shape, Size, is_proper

_LEAST_VISIBLE = 0.7


@dataclass(frozen=True)
class Part:
    name: str
    outline: Shape


@dataclass(frozen=True)
class Annotation:
    name: str  # Its class, in plain lower-case words.
    box: Rect
    quad: Shape | None = None  # Its oriented box.
    outline: Shape | None = None  # Its mask, as one polygon.
    family: str = ""  # The class that its own is a subtype of.
    parts: tuple[Part, ...] = ()
    difficult: bool = False  # It counts, but is never the one target of a question.
    doubtful: bool = False  # A crowd, or mostly outside the image. No question's answer may depend on it.


@dataclass(frozen=True)
class Scene:
    image: Path
    size: Size
    annotations: Sequence[Annotation]
    is_turned: bool = False  # The labels are on the picture after its EXIF rotation.

    @classmethod
    def of(cls, image: Path, size: Size, annotations: Sequence[Annotation]) -> "Scene":
        """Clips the labels to the image, and drops repeats and those that lie outside it."""
        whole, kept = Rect.of(size), []
        for annotation in dict.fromkeys(annotations):
            box = annotation.box.clip(whole)
            if min(box.width, box.height) >= 0:
                cut = min(box.width, box.height) < 1 or box.area < _LEAST_VISIBLE * annotation.box.area
                quad = (
                    annotation.quad
                    if annotation.quad and box == annotation.box and is_proper(annotation.quad)
                    else None
                )
                kept.append(replace(annotation, box=box, quad=quad, doubtful=annotation.doubtful or cut))
        return cls(image, size, kept)

    @functools.cached_property
    def classes(self) -> dict[str, list[Annotation]]:
        classes: dict[str, list[Annotation]] = {}
        for annotation in sorted(self.annotations, key=lambda annotation: annotation.name):
            classes.setdefault(annotation.name, []).append(annotation)
        return classes

    def near(self, region: Rect) -> list[Annotation]:
        """Those whose boxes touch the region, in their usual order."""
        return [self.annotations[index] for index in sorted(self._index.query(shapely.box(*region)))]

    @functools.cached_property
    def _index(self) -> shapely.STRtree:
        return shapely.STRtree(shapely.box(*np.reshape([annotation.box for annotation in self.annotations], (-1, 4)).T))

    def share(self, annotation: Annotation) -> float:
        """The fraction of the image's area that the annotation's axis-aligned box covers."""
        return annotation.box.area / (self.size[0] * self.size[1])
