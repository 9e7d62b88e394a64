"""Reads boxes and quads."""

import re

from oddgrid.reading import cues, marks
from oddgrid.reading.cues import pattern

Shape = tuple[float, ...]  # x1, y1, x2, y2; or the x and y of each of four corners.

_NUMBER = r"-?[0-9]{1,12}(?:\.[0-9]{1,20})?"
_ITEM = rf"[\"']?{_NUMBER}[\"']?"
_NUMBERS = rf"{_ITEM}(?:(?:\s*+,\s*+|[ ]++){_ITEM}){{3,7}}+"
# Numbers count in brackets or a box tag, or where they end a line as the whole of it or after "at" or a colon.
_SHAPE = pattern(rf"(?m)[\[(>]\s*+({_NUMBERS})\s*+,?\s*+[\])<]|(?:^|:|\b(?:at|is))[ ]*+({_NUMBERS})\.?[ ]*+$")
_POINTS = pattern(rf"(?:[\[(]\s*+{_NUMBER}\s*+,\s*+{_NUMBER}\s*+[\])](?:\s*+(?:,|to|and)\s*+(?=[\[(]))?){{2,4}}")
_FIELD = rf"\b([xy]_?(?:[1-4]|min|max)?|width|height|left|top|right|bottom)[\"']?\s*+[=:]\s*+[\"']?({_NUMBER})[\"']?"
_FIELDS = pattern(rf"(?:{_FIELD}[\s,;\"'*-]*+){{4,8}}")
_IN_ANGLES = pattern(r"\{" + rf"<({_NUMBER})>" * 4 + r"\}")  # GeoChat's form.
_NEXT_CORNER = pattern(r"(?<=[\])])[\s,;*-]*+(?:[a-z]+ ){0,3}(?:bottom|lower)[ -]right[a-z :*]{0,20}(?=[\[(])")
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
_ANOTHER = pattern(r"\b(?:or|wait|actually|alternatively|instead)\b[^\[\]\"]*$")
_IN_QUOTES = pattern(r'"[^"]*"')  # A label may be any words.


def read_shapes(reply: str, question: str | None = None) -> tuple[Shape, ...] | None:
    """Every box or quad, x first, in the reply's own units. Empty if the reply says that there is none.

    A "region" is taken for the one that was asked about, unless the question is given and does not have it.
    """
    passages = marks.passages(reply)
    text = "\n".join(dict.fromkeys(passage.text for passage in passages))
    if any(passage.is_opening for passage in passages) and not _is_whole_statement(text):
        return None
    plain = _ASKED.sub(lambda match: " " if _is_asked(match[0], question) else match[0], text)
    plain = _FIELDS.sub(_by_name, _NEXT_CORNER.sub(", ", _IN_ANGLES.sub(r"[\1, \2, \3, \4]", plain)))
    plain = _POINTS.sub(lambda match: f"[{', '.join(re.findall(_NUMBER, match[0]))}]", plain)
    shapes: tuple[Shape, ...] = ()
    for match in _SHAPE.finditer(plain):
        start, end = match.span(1) if match[1] else match.span(2)
        before = plain[max(start - marks.CONTEXT, 0) : start].rstrip("[( ") + " "
        after = plain[end : end + marks.CONTEXT].lstrip("]) ")
        shape = tuple(map(float, re.findall(_NUMBER, plain[start:end])))
        if len(shape) not in (4, 8) or cues.is_denied(_IN_QUOTES.sub("", before), after):
            continue
        if cues.is_doubted(_IN_QUOTES.sub("", before), after) or (shapes and _ANOTHER.search(before)):
            return None
        if shape not in shapes or not before.endswith((" is ", " at ")):  # A sentence may repeat a box.
            shapes += (shape,)
    if cues.retracts(text):
        return None
    if _Y_FIRST.search(text):
        return tuple(tuple(shape[index ^ 1] for index in range(len(shape))) for shape in shapes) or _none(text)
    if _WITH_SIZE.search(text):
        return tuple((x, y, x + width, y + height) for x, y, width, height, *_ in shapes) or _none(text)
    return shapes or _none(text)


def _is_asked(place: str, question: str | None) -> bool:
    if question is None or place.lower().startswith("no "):
        return True
    return f" {' '.join(re.findall(_NUMBER, place))} " in f" {' '.join(re.findall(_NUMBER, question))} "


def _is_whole_statement(text: str) -> bool:
    """Whether the start of a reply that was cut off is one sentence with all its boxes, and then only words."""
    first, *later = text.split("```")[1:] if text.startswith("```") else cues.SENTENCE_END.split(text)
    is_closed = first.count("[") == first.count("]") and not cues.MUSES.match(first)
    return bool(later or first.endswith("]")) and is_closed and not re.search(r"[0-9]", "".join(later))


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
