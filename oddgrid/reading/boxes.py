"""Reads boxes and quads."""

import re

from oddgrid.reading import marks
from oddgrid.reading.marks import pattern

Shape = tuple[float, ...]  # x1, y1, x2, y2; or the x and y of each of four corners.

_NUMBER = r"-?[0-9]{1,12}(?:\.[0-9]{1,20})?"
_ITEM = rf"[\"']?{_NUMBER}[\"']?"
_NUMBERS = rf"{_ITEM}(?:(?:\s*+,\s*+|[ ]++){_ITEM}){{3,7}}+"
# Numbers count in brackets or a box tag, or where they end a line as the whole of it or after "at" or a colon.
_SHAPE = pattern(rf"(?m)[\[(>]\s*+({_NUMBERS})\s*+,?\s*+[\])<]|(?:^|:|\b(?:at|is))[ ]*+({_NUMBERS})\.?[ ]*+$")
_POINTS = pattern(rf"(?:[\[(]\s*+{_NUMBER}\s*+,\s*+{_NUMBER}\s*+[\])](?:\s*+(?:,|to|and)\s*+(?=[\[(]))?){{2,4}}")
_FIELD = rf"\b([xy]_?(?:[1-4]|min|max)?|width|height|left|top|right|bottom)[\"']?\s*+[=:]\s*+[\"']?({_NUMBER})[\"']?"
_FIELDS = pattern(rf"(?:{_FIELD}[\s,;\"']*+){{4,8}}")
_ORDERS = (
    tuple(f"{axis}{corner}" for corner in "1234" for axis in "xy"),
    ("x1", "y1", "x2", "y2"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("left", "top", "right", "bottom"),
)
_Y_FIRST = pattern(r"(?<![a-z])box_2d|\[y_?(?:min|1), ?x")  # Gemini's key. Qwen's bbox_2d is x first.
_WITH_SIZE = pattern(r"[\[(]x, ?y, ?w(?:idth)?, ?h(?:eight)?[\])]")
# The place that was asked about, which a reply may repeat.
_ASKED = pattern(r"\b(?:(?:region|area)|no (?:[a-z]+ ){1,4}(?:in|inside|within|at)(?: the \w+)?) ?\[[^\[\]]{0,200}\]")


def read_shapes(reply: str) -> tuple[Shape, ...] | None:
    """Every box or quad, x first, in the reply's own units. Empty if the reply says that there is none."""
    text = "\n".join(marks.marked_answers(reply)).strip() or marks.answer_text(reply)
    plain = _FIELDS.sub(_by_name, _ASKED.sub(" ", text))
    plain = _POINTS.sub(lambda match: f"[{', '.join(re.findall(_NUMBER, match[0]))}]", plain)
    runs = (tuple(map(float, re.findall(_NUMBER, "".join(found)))) for found in _SHAPE.findall(plain))
    shapes = tuple(run for run in runs if len(run) in (4, 8))
    if _Y_FIRST.search(text):
        return tuple(tuple(shape[index ^ 1] for index in range(len(shape))) for shape in shapes) or _none(text)
    if _WITH_SIZE.search(text):
        return tuple((x, y, x + width, y + height) for x, y, width, height, *_ in shapes) or _none(text)
    return shapes or _none(text)


def _none(text: str) -> tuple[()] | None:
    return () if re.search(r"\[\s*+\]", text) or marks.denies(text) else None


def _by_name(match: re.Match[str]) -> str:
    """Named edges, or a corner and a size, as a list."""
    fields = {key.lower().replace("_", ""): float(value) for key, value in re.findall(_FIELD, match[0], re.IGNORECASE)}
    if {"x", "y", "width", "height"} <= fields.keys():
        x, y = fields["x"], fields["y"]
        fields |= {"x1": x, "y1": y, "x2": x + fields["width"], "y2": y + fields["height"]}
    order = next((keys for keys in _ORDERS if set(keys) <= fields.keys()), ())
    return f"{[fields[key] for key in order]} " if order else " "
