"""Every label of a built benchmark's scenes, which training on tiles needs and the questions alone do not give."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from map_agent.building.scene import Scene
from map_agent.imagery.geometry import Rect, Size
from oddgrid.io import files
from oddgrid.io.errors import UserError, require
from oddgrid.io.records import read_records

_FILE = "labels.jsonl"


@dataclass(frozen=True)
class SceneLabels:
    image: str  # Relative to the benchmark's root.
    size: Size
    is_drawn: bool  # As `Question.is_drawn`.
    objects: Mapping[str, Sequence[Rect]]  # By class.
    unclear: Sequence[Rect]  # Crowds, ignored regions and objects of no exact class. A count there is unknown.

    @classmethod
    def of(cls, scene: Scene, image: str, classes: Collection[str], *, is_drawn: bool) -> "SceneLabels":
        objects: dict[str, list[Rect]] = {}
        unclear: list[Rect] = []
        for one in scene.annotations:
            is_clear = one.name in classes and not one.doubtful
            (objects.setdefault(one.name, []) if is_clear else unclear).append(one.box)
        return cls(image, scene.size, is_drawn, objects, unclear)


def write_labels(root: Path, split: str, scenes: Sequence[SceneLabels]) -> None:
    files.write_atomically(root / split / _FILE, files.json_lines(map(asdict, scenes)))


def read_labels(root: Path, split: str) -> list[SceneLabels]:
    path, scenes = root / split / _FILE, []
    require(path.exists(), f"{path} is missing, so its tiles have no labels. Make the folder with `map-agent build`.")
    for place, row in read_records(path, ["image"]):
        try:
            objects = {name: list(map(_box, boxes)) for name, boxes in row["objects"].items()}
            width, height = row["size"]
            unclear = list(map(_box, row["unclear"]))
            scenes.append(SceneLabels(row["image"], (width, height), row["is_drawn"], objects, unclear))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{place}: not as `map-agent build` wrote it ({error!r}). Build it again.") from error
    return scenes


def _box(edges: Sequence[float]) -> Rect:
    return Rect(*map(float, edges))
