"""Readers of DOTA, YOLO, COCO, Pascal VOC, xView and GeoJSON labels."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from map_agent.building.labels import class_names, coco, geojson, text, voc
from map_agent.building.labels.pictures import Pictures, visible
from map_agent.building.labels.records import Labelled, is_upright
from map_agent.building.scene import Annotation, Scene
from oddgrid.io import files, terminal
from oddgrid.io.errors import require, unknown
from oddgrid.io.image_file import ImageFile

__all__ = ["FORMATS", "read_scenes"]

_SUFFIXES = {
    **dict.fromkeys(("dota", "yolo"), (".txt",)),
    "voc": (".xml",),
    **dict.fromkeys(("coco", "xview", "geojson"), (".json", ".geojson")),
}
FORMATS = tuple(_SUFFIXES)


def read_scenes(
    images: Path,
    labels: Path,
    format: str | None = None,
    classes: Path | None = None,
    naming: geojson.Naming = geojson.Naming(),  # noqa: B008
) -> list[Scene]:
    """Every image that has labels. `classes` names YOLO's and xView's class ids, if no file beside the labels does."""
    require(images.is_dir(), f"{images}: no such folder of images.")
    require(labels.exists(), f"{labels}: no such file or folder of labels.")
    if format is not None and format not in FORMATS:
        raise unknown("format", format, FORMATS)
    pictures = Pictures(images)
    paths = [labels] if labels.is_file() else _label_files(labels, format, classes, pictures)
    found = list(_read_all(paths, format, class_names.ClassFiles(classes, labels), naming, pictures))
    matched = pictures.match(found)
    require(matched, f"No label in {labels} fits an image in {images}, which holds {files.describe_contents(images)}.")
    scenes, unsure = [], []
    for image, own in sorted(matched.items()):
        file = ImageFile(image)
        stated = next((one.size for one in own if one.size), None)
        # Labelling tools show a photo upright. Only a stated size can say that this one did not.
        upright = stated != file.stored_size or stated == file.size
        size = file.size if upright else file.stored_size
        require(stated in (None, size), f"{own[0].source}: the labels are for {stated} pixels, but {image} is {size}.")
        if file.is_turned and (stated is None or file.size == file.stored_size):
            unsure.append(image)
        annotations = _without_hulls([annotation for one in own for annotation in one.read(size)])
        scenes.append(replace(Scene.of(image, size, annotations), is_turned=file.is_turned and upright))
    if unsure:
        terminal.warn(
            f"{len(unsure)} photo(s), such as {unsure[0]}, have an EXIF rotation. Their labels are taken to be on the "
            "upright picture, as viewers show it."
        )
    return scenes


def _label_files(folder: Path, format: str | None, classes: Path | None, pictures: Pictures) -> list[Path]:
    """Exports come with READMEs and lists of images, so a text file counts only if it is named like an image."""
    by_suffix = collections.defaultdict(list)
    for path in visible(folder, _SUFFIXES[format] if format else (".txt", ".xml", ".json", ".geojson")):
        if path.name.lower() not in class_names.FILES and path != classes and not path.name.endswith(".aux.xml"):
            by_suffix[path.suffix.lower()].append(path)
    texts = [path for path in by_suffix[".txt"] if pictures.named(path) or text.opens_with_numbers(path)]
    paths = texts or list(filter(voc.is_voc, by_suffix[".xml"])) or by_suffix[".json"] + by_suffix[".geojson"]
    require(
        paths,
        f"{folder}: expected .txt or .xml labels named like the images, or .json or .geojson labels, but found "
        f"{files.describe_contents(folder)}.",
    )
    return paths


def _read_all(
    paths: Sequence[Path],
    format: str | None,
    classes: class_names.ClassFiles,
    naming: geojson.Naming,
    pictures: Pictures,
) -> Iterator[Labelled]:
    if format is None and paths[0].suffix.lower() == ".txt":
        format = "dota" if text.looks_like_dota(paths) else "yolo"
    if format == "yolo" and not classes.has_keypoints:
        text.refuse_keypoints(paths)
    for path in paths:
        if format in ("dota", "yolo"):
            yield text.read_dota(path) if format == "dota" else text.read_yolo(path, classes)
        elif format == "voc" or (format is None and path.suffix.lower() == ".xml"):
            yield voc.read_voc(path, pictures)
        else:
            stored = files.read_object(path)
            kind = format or _json_format(stored)
            if len(paths) > 1 and not stored.keys() & {"categories", "features", "geometry", "coordinates"}:
                terminal.warn(f"{path} holds no boxes, and is left out.")
                continue
            if kind == "coco":
                yield from coco.read_coco(path, stored)
            elif kind == "xview":
                yield from geojson.read_xview(path, stored, classes.names)
            else:
                yield from geojson.read_footprints_on(pictures, path, stored, naming)


def _json_format(stored: files.Json) -> str:
    if geojson.is_xview(stored):
        return "xview"
    return "geojson" if "type" in stored and "images" not in stored else "coco"


def _without_hulls(annotations: list[Annotation]) -> list[Annotation]:
    """Quads that are all upright were made from upright boxes, and say nothing of orientation."""
    hulls = all(is_upright(annotation.quad) for annotation in annotations if annotation.quad)
    return [replace(annotation, quad=None) for annotation in annotations] if hulls else annotations
