"""DOTA and YOLO labels: a text file for each image, with a row for each object."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from map_agent.building.labels.class_names import ClassFiles
from map_agent.building.labels.records import Labelled, annotation, expecting, numbers
from map_agent.building.scene import Annotation
from map_agent.imagery.geometry import Rect, Shape, Size, is_proper, remap
from oddgrid.io import files
from oddgrid.io.errors import UserError, require

_DOTA_HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
_DIFFICULT = re.compile(r"[012](?:\.0+)?")
_ROWS_JUDGED = 500
_SCORE = re.compile(r"[0-9]*\.[0-9]+(?:e-?[0-9]+)?|[0-9]+e-[0-9]+")


def _rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    for number, line in enumerate(files.read_text(path).split("\n"), 1):
        if line.strip() and not _DOTA_HEADER.match(line.strip()) and not line.lstrip().startswith("#"):
            yield f"{path}, line {number}", line.partition(" #")[0].replace(",", " ").split()


def opens_with_numbers(path: Path) -> bool:
    """Whether the file starts with a row of numbers, as labels do and a README in any encoding does not."""
    return bool(re.match(rb"\W*(?:(?:[a-z ]+:|(?<=#)|#).*\s+)*(?:-?[0-9.]+[ ,\t]+){4}", files.read_bytes(path)[:4000]))


def looks_like_dota(paths: Sequence[Path]) -> bool:
    """DOTA's ninth field is a class, which is a word or else a whole number after coordinates in pixels."""
    fields = next((fields for path in paths for _, fields in _rows(path)), [])
    if len(fields) < 9:
        return False
    in_pixels = any(not re.match(r"-?[012]?(?:\.|$|e)", field) for field in fields[1:8])
    return bool(re.search(r"[^0-9.e+-]", fields[8])) or (in_pixels and len(fields) == 10)


def read_dota(path: Path) -> Labelled:
    def read(_: Size) -> list[Annotation]:
        annotations = []
        for place, fields in _rows(path):
            with expecting(place, "DOTA's x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]"):
                flag = fields.pop() if len(fields) > 9 and _DIFFICULT.fullmatch(fields[-1]) else ""
                # A name may end in a number, as "Boeing 737" does, but only a flag after it shows that it is no score.
                ends_in_number = not flag and re.fullmatch("-?[0-9]+", fields[-1])
                if len(fields) > 9 and (any(map(_SCORE.fullmatch, fields[8:])) or ends_in_number):
                    raise ValueError(
                        f"{' '.join(fields[8:])!r} has a score, and a detector's guess is not ground truth"
                    )
                annotations.append(
                    annotation(" ".join(fields[8:]), numbers(fields[:8], 8), difficult=float(flag or 0) > 0)
                )
        return annotations

    return Labelled(path, path, read)


def read_yolo(path: Path, classes: ClassFiles) -> Labelled:
    def read(size: Size) -> list[Annotation]:
        annotations, names = [], classes.names
        for place, (label, *fields) in _rows(path):
            with expecting(place, "YOLO's class x y width height, or class and corners, as shares of the image"):
                number, values = float(label), numbers(fields[:4] if classes.has_keypoints else fields)
                if len(values) < 4 or len(values) % 2 or max(map(abs, values)) > 1.5:
                    raise ValueError(f"found {' '.join(fields)[:60]!r}")
                require(number in names, f"{place}: class {label} is not among the {len(names)} class names.")
                shares = Rect.centred((values[0], values[1]), *values[2:]) if len(values) == 4 else values
                shape = remap(shares, Rect.of((1, 1)), Rect.of(size))
                annotations.append(
                    annotation(names[int(number)], shape, outline=None if len(shape) in (4, 8) else shape)
                )
        return annotations

    return Labelled(path, path, read)


def refuse_keypoints(paths: Sequence[Path]) -> None:
    """Refuses YOLO pose labels. It checks many rows, since one polygon can look like a box with keypoints."""
    rows = itertools.islice((row for path in paths for row in _rows(path) if len(row[1]) > 6), _ROWS_JUDGED)
    verdicts = {}
    for place, fields in rows:
        with contextlib.suppress(ValueError):  # It is named when it is read.
            verdicts[place] = _has_keypoints(numbers(fields[1:]))
    if 2 * sum(verdicts.values()) > len(verdicts):
        place = next(place for place in verdicts if verdicts[place])
        raise UserError(
            f"{place}: most rows seem to have keypoints after their box. If so, add kpt_shape to data.yaml."
        )


def _has_keypoints(values: Shape) -> bool:
    """A pose row and a polygon can have one length. Keypoints have visibility flags, or lie in the row's box."""
    rest, box = values[4:], Rect.centred((values[0], values[1]), 1.2 * values[2], 1.2 * values[3])
    if len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1, 2} and (2 in rest[2::3] or len(values) % 2):
        return True
    step = 3 if len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1} else 2
    points = [point for point in zip(rest[::step], rest[1::step], strict=False) if any(point)]
    # As a polygon's second corner, the width and height would lie far from the others.
    others = Rect.around([*values[:2], *(value for point in points for value in point)])
    return (
        all(map(box.contains, points))
        and not others.grown(max(others.width, others.height) / 2 + 0.01).contains((values[2], values[3]))
        and (len(values) != 8 or not is_proper(values))
    )
