"""A few drawn scenes with COCO labels, for trying the commands without the 48 GB dataset."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from map_agent.building.assembly import build_benchmark
from map_agent.imagery.geometry import Rect, Shape
from map_agent.questions.dataset import PROVENANCE
from oddgrid.io import files
from oddgrid.io.files import Json

DESCRIPTION = "Synthetic sample, NOT UHR-Micro (for the real one, pass --data=hub to download its 48 GB, or --data=DIR)"

_SCENES = 2
_WIDTH, _HEIGHT, _SHORE = 6000, 4500, 1500
_ROAD_SPACING, _ROAD_WIDTH = 900, 70

# Outlines, pointing right, in pixels from the centre.
_CAR = (-17, -6, -14, -8, 13, -8, 17, -5, 17, 5, 13, 8, -14, 8, -17, 6)
_TRUCK = (-22, -9, 19, -9, 22, -6, 22, 6, 19, 9, -22, 9)
_CAB = (12, -9, 19, -9, 22, -6, 22, 6, 19, 9, 12, 9)
_BOAT = (-20, -8, 8, -8, 22, 0, 8, 8, -20, 8)
_CABIN = (-14, -5, -2, -5, 1, 0, -2, 5, -14, 5)
_PLANE = (22, 0, 6, 3, -4, 21, -8, 21, -4, 3, -15, 2, -20, 8, -20, -8, -15, -2, -4, -3, -8, -21, -4, -21, 6, -3)
_TANK = tuple(18 * turn(step * math.tau / 12) for step in range(12) for turn in (math.cos, math.sin))

# Class, supercategory, outline, colour, where it stands, and its part.
_KINDS = (
    *((f"{color} car", "car", _CAR, color, "road", None) for color in ("red", "blue", "yellow", "white")),
    ("truck", "", _TRUCK, "silver", "road", ("cab", _CAB, "darkorange")),
    ("boat", "", _BOAT, "white", "water", ("cabin", _CABIN, "saddlebrown")),
    ("plane", "", _PLANE, "whitesmoke", "field", None),
    ("storage tank", "", _TANK, "lightgray", "field", None),
)


def write_sample(out: Path) -> Path:
    """Builds the sample unless it is there already. It has two questions of each task per scene, where it can.

    With one, both scenes could ask for the name of the same class, which leaves that task no options to deal.
    """
    if not (out / PROVENANCE).exists():
        with tempfile.TemporaryDirectory() as folder:
            write_scenes(Path(folder))
            build_benchmark(folder, Path(folder, "labels.json"), out, per_scene=2, description=DESCRIPTION)
    return out


def write_scenes(folder: Path, count: int = _SCENES, seed: int = 0) -> None:
    images, annotations = [], list[Json]()
    for index in range(count):
        random = np.random.default_rng((seed, index))
        image = _terrain(random)
        _populate(ImageDraw.Draw(image), random, index, annotations)
        image.save(folder / f"scene{index}.jpg", quality=92)
        images.append({"id": index, "file_name": f"scene{index}.jpg", "width": _WIDTH, "height": _HEIGHT})
    categories = {name: family for name, family, *_ in _KINDS} | {part[0]: "" for *_, part in _KINDS if part}
    listed = [{"id": name, "name": name, "supercategory": family} for name, family in categories.items()]
    files.write_json(folder / "labels.json", {"images": images, "categories": listed, "annotations": annotations})


def _terrain(random: np.random.Generator) -> Image.Image:
    fields = np.uint8(np.array([92, 120, 70]) + random.normal(0, 14, (15, 20, 1)) + random.normal(0, 5, (15, 20, 3)))
    image = Image.fromarray(fields).resize((_WIDTH, _HEIGHT), Image.Resampling.NEAREST)
    pen = ImageDraw.Draw(image)
    for at in range(_ROAD_SPACING // 2, _WIDTH, _ROAD_SPACING):
        pen.line((at, 0, at, _HEIGHT), (70, 70, 74), _ROAD_WIDTH)
        pen.line((0, at, _WIDTH, at), (70, 70, 74), _ROAD_WIDTH)
    pen.rectangle((0, 0, _SHORE, _HEIGHT), (36, 78, 118))
    pen.line((_SHORE, 0, _SHORE, _HEIGHT), (200, 186, 140), 40)
    return image


def _populate(pen: ImageDraw.ImageDraw, random: np.random.Generator, image: int, annotations: list[Json]) -> None:
    taken: list[Sequence[float]] = []

    def paint(name: str, outline: Shape, color: str, at: np.ndarray, angle: float, **labels: int) -> int:
        turned = (np.array(outline[::2]) + 1j * np.array(outline[1::2])) * np.exp(1j * angle) + complex(*at)
        polygon = np.stack([turned.real, turned.imag], axis=1).round(1).ravel().tolist()
        pen.polygon(polygon, color, "black")
        box = Rect.around(polygon)
        shapes = {"bbox": [box.left, box.top, box.width, box.height], "segmentation": [polygon]}
        annotations.append({"id": len(annotations), "image_id": image, "category_id": name, **shapes, **labels})
        return len(annotations) - 1

    for name, _, outline, color, ground, part in _KINDS:
        low, high = (
            ((100, 100), (_SHORE - 100, _HEIGHT - 100))
            if ground == "water"
            else ((_SHORE + 100, 100), (_WIDTH - 100, _HEIGHT - 100))
        )
        centre = random.uniform(low, high)
        for _ in range(random.integers(3, 12)):
            at, angle = np.clip(random.normal(centre, 500), low, high), random.uniform(0, math.tau)
            if ground == "road":
                at[1], angle = at[1] // _ROAD_SPACING * _ROAD_SPACING + _ROAD_SPACING // 2 + random.choice((-16, 16)), 0
            if all(math.dist(at, other) > 70 for other in taken):
                taken.append(at.tolist())
                whole = paint(name, outline, color, at, angle)
                if part:
                    paint(part[0], part[1], part[2], at, angle, part_of=whole)
