"""COCO labels, also as CVAT and Roboflow export them."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from map_agent.building.labels.pictures import named_in
from map_agent.building.labels.records import Labelled, annotation, expecting, is_upright, numbers, rotated
from map_agent.building.scene import Annotation, Part
from map_agent.imagery.geometry import Shape, Size
from oddgrid.io.errors import require
from oddgrid.io.files import Json


def read_coco(path: Path, stored: Json) -> Iterator[Labelled]:
    with expecting(str(path), "COCO's images, categories and annotations, or GeoJSON"):
        categories, images = _by_id(stored["categories"], "category", path), _by_id(stored["images"], "image", path)
        families, entries = _families(categories), list(stored["annotations"])
    wholes: dict[str, list[tuple[str, Annotation]]] = {id: [] for id in images}
    parts = collections.defaultdict(list)
    for number, entry in enumerate(entries, 1):
        with expecting(f"{path}, annotation {number}", "a known image_id, a named category and a bbox"):
            kind, image, (x, y, width, height) = (
                str(entry["category_id"]),
                str(entry["image_id"]),
                numbers(entry["bbox"], 4),
            )
            if float(entry.get("score") or 1) < 1:
                raise ValueError("it has a score, and a detector's guess is not ground truth")
            # CVAT stores the box as it was before it was turned.
            attributes = entry.get("attributes")
            rotation = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
            found = annotation(
                categories[kind]["name"],
                rotated((x, y, x + width, y + height), rotation),
                family=families[kind],
                doubtful=any(float(entry.get(flag) or 0) for flag in ("iscrowd", "ignore")),
                outline=_outline(entry.get("segmentation")),
            )
            if entry.get("part_of") is None:
                wholes[image].append((str(entry.get("id")), found))
            elif found.outline:
                parts[image, str(entry["part_of"])].append(Part(found.name, found.outline))

    def read(image: str, _: Size) -> list[Annotation]:
        return [
            replace(one, parts=tuple(parts[image, id])) if (image, id) in parts else one for id, one in wholes[image]
        ]

    for id, entry in images.items():
        with expecting(f"{path}, image {id}", "a file_name, and a width and height if any"):
            size = (int(entry["width"]), int(entry["height"])) if entry.get("width") and entry.get("height") else None
            yield Labelled(path, named_in(path, entry["file_name"]), functools.partial(read, id), size)


def _by_id(entries: Sequence[Json], kind: str, path: Path) -> dict[str, Json]:
    found: dict[str, Json] = {}
    for entry in entries:
        first, key = found.setdefault(str(entry["id"]), entry), "file_name" if kind == "image" else "name"
        require(
            first[key] == entry[key],
            f"{path}: the {kind} id {entry['id']} is repeated, for {first[key]} and {entry[key]}, so their labels "
            "cannot be told apart.",
        )
    return found


def _families(categories: Mapping[str, Json]) -> dict[str, str]:
    """Roboflow makes up a category 0, named after the project, as the supercategory of all. That is no family."""
    root = categories.get("0", {})
    made_up = str(root.get("name")).lower() if root.get("supercategory") == "none" else None
    stated = {id: " ".join(str(one.get("supercategory") or "").lower().split()) for id, one in categories.items()}
    return {id: "" if family in ("none", made_up) else family for id, family in stated.items()}


def _outline(segmentation: Any) -> Shape | None:
    """The mask, if it is one polygon and more than the box over again."""
    if not isinstance(segmentation, list) or not segmentation:
        return None
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    outline = numbers(polygons[0])
    usable = len(polygons) == 1 and len(outline) >= 6 and len(outline) % 2 == 0
    return outline if usable and not is_upright(outline) else None
