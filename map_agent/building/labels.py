"""Readers of DOTA, YOLO, COCO and xView labels."""

import collections
import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from map_agent.building.scene import Annotation, Part, Scene
from map_agent.imagery.decoding import SUFFIXES, read_size
from map_agent.imagery.geometry import Rect, Shape, Size, remap
from oddgrid.io import files, terminal
from oddgrid.io.errors import UserError, first_line, require

FORMATS = ("dota", "yolo", "coco", "xview")

_CLASS_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml", "data.yml", "xview_class_labels.txt")
_DOTA_HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
# Each family is a class too, which labels an object whose subtype is not clear.
_XVIEW_FAMILIES = {
    "fixed wing aircraft": range(11, 14),
    "passenger vehicle": range(17, 20),
    "truck": range(20, 33),
    "railway vehicle": range(33, 39),
    "maritime vessel": range(40, 53),
    "engineering vehicle": range(53, 67),
    "building": range(71, 78),
}
_IGNORED = ("ignore", "ignored", "ignored region", "ignored regions")


def read_scenes(images: Path, labels: Path, format: str | None = None, classes: Path | None = None) -> list[Scene]:
    """Every image that has labels. `classes` names YOLO's and xView's class ids, if no file beside the labels does."""
    require(images.is_dir(), f"{images}: no such folder of images.")
    require(labels.exists(), f"{labels}: no such file or folder of labels.")
    pictures = _Pictures(images)
    paths = [labels] if labels.is_file() else _visible(labels, (".txt",)) or _visible(labels, (".json", ".geojson"))
    paths = [path for path in paths if path.name.lower() not in _CLASS_FILES and path != classes]
    require(paths, f"{labels}: expected .txt, .json or .geojson labels, but found {files.describe_contents(labels)}.")
    annotations: dict[Path, list[Annotation]] = {}
    sources: dict[Path, Path] = {}
    for path, image, own in _read_all(paths, format, functools.partial(_class_names, classes, labels), pictures):
        # Two versions of one image's labels would count its objects twice.
        first = sources.setdefault(image, path)
        require(first == path, f"{image.name} is labelled in both {first} and {path}. Give --labels only one of them.")
        annotations[image] = own
    require(
        annotations, f"No label in {labels} names an image in {images}, which holds {files.describe_contents(images)}."
    )
    if pictures.missing:
        terminal.warn(
            f"{len(pictures.missing)} labelled image(s) are not in {images}, such as {min(pictures.missing)}."
        )
    return [Scene.of(image, read_size(image), _without_hulls(annotations[image])) for image in sorted(annotations)]


def _read_all(
    paths: Sequence[Path], format: str | None, class_names: Callable[[], dict[int, str]], pictures: "_Pictures"
) -> Iterator[tuple[Path, Path, list[Annotation]]]:
    """Each label file, with an image that it labels and the annotations in that."""
    if format is None and paths[0].suffix.lower() == ".txt":
        format = "dota" if _looks_like_dota(paths) else "yolo"
    names = class_names() if format == "yolo" else {}
    for path in paths:
        if format in ("dota", "yolo"):
            if image := pictures.find(path.name):
                yield path, image, _read_dota(path) if format == "dota" else _read_yolo(path, names, read_size(image))
            continue
        stored = files.read_object(path)
        is_xview = format == "xview" if format else "features" in stored
        found = _read_xview(path, stored, class_names(), pictures) if is_xview else _read_coco(path, stored, pictures)
        yield from ((path, image, own) for image, own in found.items())


def _without_hulls(annotations: list[Annotation]) -> list[Annotation]:
    """Quads that are all upright were made from upright boxes, and say nothing of orientation."""
    hulls = all(_is_upright(annotation.quad) for annotation in annotations if annotation.quad)
    return [replace(annotation, quad=None) for annotation in annotations] if hulls else annotations


def _visible(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in suffixes and path.is_file())
    return sorted(path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts))


class _Pictures:
    """Finds an image by the stem of a name, in any case."""

    def __init__(self, folder: Path) -> None:
        self._by_stem = collections.defaultdict(list)
        for path in _visible(folder, SUFFIXES):
            self._by_stem[path.stem.lower()].append(path)
        self.missing: set[str] = set()

    def find(self, name: str) -> Path | None:
        named = PureWindowsPath(name.lower())  # Takes either kind of slash.
        found = self._by_stem.get(named.stem) or self._by_stem.get(named.name, [])
        if len(found) > 1:
            exact = [path for path in found if path.as_posix().lower().endswith(f"/{named.as_posix()}")]
            require(len(exact) == 1, f"The labels of {name} could belong to {found[0]} or to {found[1]}.")
            return exact[0]
        self.missing |= set() if found else {name}
        return found[0] if found else None


@contextlib.contextmanager
def _expecting(place: str, form: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{place}: expected {form} ({cause}).") from error


def _numbers(values: Sequence[Any], *counts: int) -> Shape:
    numbers = tuple(map(float, values))
    if not all(map(math.isfinite, numbers)) or (counts and len(numbers) not in counts):
        raise ValueError(f"found {len(numbers)} values, or one that is not finite")
    return numbers


def _annotation(name: object, shape: Shape, **details: Any) -> Annotation:
    """Brackets are dropped from the name, since a question's brackets hold coordinates."""
    words = " ".join(re.sub(r"[-_\[\]]", " ", str(name)).lower().split())
    if not words:
        raise ValueError("the class has no name")
    words = f"class {words} object" if words.isdecimal() else words
    annotation = Annotation(words, Rect.around(shape), shape if len(shape) == 8 else None, **details)
    return replace(annotation, doubtful=annotation.doubtful or words in _IGNORED)


def _rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    for number, line in enumerate(files.read_text(path).split("\n"), 1):
        if line.strip() and not _DOTA_HEADER.match(line.strip()) and not line.lstrip().startswith("#"):
            yield f"{path}, line {number}", line.replace(",", " ").split()


def _looks_like_dota(paths: Sequence[Path]) -> bool:
    fields = next((fields for path in paths for _, fields in _rows(path)), [])
    return len(fields) == 10 or (len(fields) >= 9 and any(map(str.isalpha, fields[8])) and "." not in fields[8])


def _read_dota(path: Path) -> list[Annotation]:
    annotations = []
    for place, fields in _rows(path):
        with _expecting(place, "DOTA's x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]"):
            flag = fields.pop() if len(fields) > 9 and fields[-1].isdecimal() else "0"
            annotations.append(_annotation(" ".join(fields[8:]), _numbers(fields[:8], 8), difficult=int(flag) > 0))
    return annotations


def _read_yolo(path: Path, names: Mapping[int, str], size: Size) -> list[Annotation]:
    annotations = []
    for place, (label, *fields) in _rows(path):
        with _expecting(place, "YOLO's class x y width height, or class and corners, as shares of the image"):
            number, values = float(label), _numbers(fields)
            if len(values) < 4 or len(values) % 2 or max(map(abs, values)) > 1.5:
                raise ValueError(f"found {' '.join(fields)[:60]!r}")
            require(number in names, f"{place}: class {label} is not among the {len(names)} class names.")
            shape = remap(
                Rect.centred((values[0], values[1]), *values[2:]) if len(values) == 4 else values,
                Rect.of((1, 1)),
                Rect.of(size),
            )
            annotations.append(
                _annotation(names[int(number)], shape, **({} if len(shape) in (4, 8) else {"outline": shape}))
            )
    return annotations


def _class_names(given: Path | None, labels: Path) -> dict[int, str]:
    near = [folder for folder in (labels.resolve(), *labels.resolve().parents[:2]) if folder.is_dir()]
    path = given or next(
        (path for folder in near for path in sorted(folder.iterdir()) if path.name.lower() in _CLASS_FILES), None
    )
    if path is None:
        raise UserError(f"{labels} gives classes as numbers. Name them with --classes: one name, or id:name, a line.")
    text = files.read_text(path)
    if path.suffix.lower() in (".yaml", ".yml"):
        try:
            names = yaml.safe_load(text)["names"]
            return {
                int(key): str(name) for key, name in (names.items() if isinstance(names, dict) else enumerate(names))
            }
        except (yaml.YAMLError, TypeError, KeyError, ValueError) as error:
            raise UserError(f"{path}: expected YAML with a list of names ({first_line(error)}).") from error
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    numbered = [match for line in lines if (match := re.fullmatch(r"([0-9]+)\s*:\s*(.+)", line))]
    return {int(match[1]): match[2] for match in numbered} if len(numbered) == len(lines) else dict(enumerate(lines))


def _read_coco(path: Path, stored: files.Json, pictures: _Pictures) -> dict[Path, list[Annotation]]:
    with _expecting(str(path), "COCO's images, categories and annotations, or xView's features"):
        categories = {str(category["id"]): category for category in stored["categories"]}
        images = {str(image["id"]): pictures.find(image["file_name"]) for image in stored["images"]}
        entries = list(stored["annotations"])
        for entry in stored["images"]:
            if (image := images[str(entry["id"])]) and entry.get("width") and entry.get("height"):
                stated, real = (int(entry["width"]), int(entry["height"])), read_size(image)
                require(stated == real, f"{path}: the labels are for {stated} pixels, but {image} is {real}.")
    wholes, parts = [], collections.defaultdict(list)
    for number, entry in enumerate(entries, 1):
        with _expecting(f"{path}, annotation {number}", "a known image_id and category_id, and a bbox"):
            category, (x, y, width, height) = categories[str(entry["category_id"])], _numbers(entry["bbox"], 4)
            family = " ".join(str(category.get("supercategory") or "").lower().replace("none", "").split())
            annotation = _annotation(
                category["name"],
                (x, y, x + width, y + height),
                family=family,
                doubtful=bool(float(entry.get("iscrowd") or 0)),
            )
            annotation = replace(annotation, outline=_coco_outline(entry.get("segmentation")))
            if entry.get("part_of") is None:
                wholes.append((images[str(entry["image_id"])], str(entry.get("id")), annotation))
            elif annotation.outline:
                parts[str(entry["part_of"])].append(Part(annotation.name, annotation.outline))
    annotations: dict[Path, list[Annotation]] = {image: [] for image in images.values() if image}
    for image, key, annotation in wholes:
        if image:
            annotations[image].append(replace(annotation, parts=tuple(parts[key])))
    return annotations


def _coco_outline(segmentation: Any) -> Shape | None:
    """The mask, if it is one polygon and more than the box over again."""
    if not isinstance(segmentation, list) or not segmentation:
        return None
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    outline = _numbers(polygons[0])
    usable = len(polygons) == 1 and len(outline) >= 6 and len(outline) % 2 == 0
    return outline if usable and not _is_upright(outline) else None


def _is_upright(shape: Shape) -> bool:
    return len(set(shape[::2])) <= 2 and len(set(shape[1::2])) <= 2


def _read_xview(
    path: Path, stored: files.Json, names: Mapping[int, str], pictures: _Pictures
) -> dict[Path, list[Annotation]]:
    annotations, features = collections.defaultdict(list), stored.get("features")
    require(isinstance(features, list), f"{path}: expected xView's list of features.")
    for number, feature in enumerate(features or (), 1):
        with _expecting(f"{path}, feature {number}", "xView's image_id, type_id and bounds_imcoords"):
            properties = feature["properties"]
            box, kind = _numbers(properties["bounds_imcoords"].split(","), 4), int(properties["type_id"])
            if image := pictures.find(properties["image_id"]):
                # The full set has ids that its class list lacks.
                family = next((name for name, kinds in _XVIEW_FAMILIES.items() if kind in kinds), "")
                annotations[image].append(_annotation(names.get(kind, _IGNORED[0]), box, family=family))
    return annotations
