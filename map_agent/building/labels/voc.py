"""Pascal VOC labels: an XML file for each image."""

import codecs
import math
from pathlib import Path
from xml.etree import ElementTree

from map_agent.building.labels.pictures import Pictures, named_in
from map_agent.building.labels.records import Labelled, annotation, expecting, numbers, rotated
from map_agent.building.scene import Annotation
from map_agent.imagery.geometry import Rect, Shape
from oddgrid.io import files
from oddgrid.io.errors import UserError, first_line, require


def is_voc(path: Path) -> bool:
    """Other XML files lie beside satellite images, and hold their metadata."""
    return b"<annotation" in files.read_bytes(path).lower().replace(b"\0", b"") or not path.stat().st_size


def read_voc(path: Path, pictures: Pictures) -> Labelled:
    try:
        root = ElementTree.fromstring(files.read_bytes(path).removeprefix(codecs.BOM_UTF8).lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{path}: not valid XML in UTF-8 ({first_line(error)}).") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    require(root.tag == "annotation", f"{path}: expected Pascal VOC's <annotation>, found <{root.tag}>.")
    annotations = [_object(one, f"{path}, object {number}") for number, one in enumerate(root.iter("object"), 1)]
    with expecting(str(path), "a size of two numbers"):
        width, height = (int(float((root.findtext(f"size/{side}") or "").strip() or 0)) for side in ("width", "height"))
    # The name inside is often that of the image before it was renamed.
    inner = (root.findtext("filename") or "").strip()
    image = named_in(path, inner) if inner and not pictures.named(path) else path
    return Labelled(path, image, lambda _: annotations, (width, height) if width and height else None)


def _object(element: ElementTree.Element, place: str) -> Annotation:
    def values(box: str, *keys: str) -> Shape:
        return numbers([element.findtext(f"{box}/{key}", "") for key in keys])

    with expecting(place, "Pascal VOC's name, and a bndbox of xmin, ymin, xmax and ymax"):
        if element.find("robndbox") is not None:  # As roLabelImg writes a turned box.
            x, y, width, height, radians = values("robndbox", "cx", "cy", "w", "h", "angle")
            box, degrees = tuple(Rect.centred((x, y), width, height)), math.degrees(radians)
        else:
            box = values("bndbox", "xmin", "ymin", "xmax", "ymax")
            degrees = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)  # CVAT's.
        difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
        return annotation(element.findtext("name"), rotated(box, degrees), difficult=difficult)
