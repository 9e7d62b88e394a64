"""Cuts a scene into windows, each of which is then asked about as a scene of its own."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from map_agent.building.scene import Annotation, Part, Scene
from map_agent.imagery import Raster, Rect, View
from map_agent.imagery.geometry import Shape


def windows(
    scene: Scene,
    side: int,
    folder: Path,
    bands: Sequence[int],
    is_wanted: Callable[[Scene], bool],
    most: int,
    seed: int,
) -> Iterator[Scene]:
    """Up to `most`, at random. They overlap by about half. A window's image is in `folder` until the next is made."""
    size = min(side, scene.size[0]), min(side, scene.size[1])
    lefts, tops = (_starts(length, own) for length, own in zip(scene.size, size, strict=True))
    wanted = []
    for top, left in itertools.product(tops, lefts):
        frame, path = Rect(left, top, left + size[0], top + size[1]), folder / f"{scene.image.stem}_{left}_{top}.png"
        inside = [_moved(one, left, top) for one in scene.near(frame) if one.box.clip(frame).area]
        if is_wanted(window := Scene.of(path, size, inside)):
            wanted.append((frame, window))
    raster = Raster(scene.image, bands, upright=scene.is_turned)
    for index in sorted(np.random.default_rng(seed).permutation(len(wanted))[:most]):
        frame, window = wanted[index]
        raster.draw(View("window", frame, size)).save(window.image, compress_level=3)
        yield window
        window.image.unlink()


def _starts(length: int, side: int) -> list[int]:
    return np.linspace(0, length - side, math.ceil(2 * (length - side) / side) + 1).round().astype(int).tolist()


def _moved(annotation: Annotation, left: int, top: int) -> Annotation:
    def move(shape: Sequence[float]) -> Shape:
        return tuple(value - (left, top)[index % 2] for index, value in enumerate(shape))

    return dataclasses.replace(
        annotation,
        box=Rect(*move(annotation.box)),
        quad=annotation.quad and move(annotation.quad),
        outline=annotation.outline and move(annotation.outline),
        parts=tuple(Part(part.name, move(part.outline)) for part in annotation.parts),
    )
