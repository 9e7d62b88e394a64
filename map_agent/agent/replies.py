"""Strict readers for the model's replies. Nothing is clamped or salvaged."""

import enum
import json
import re
from typing import Any

from map_agent.agent.contract import AnswerType, Contract
from map_agent.imagery.geometry import Point, Rect, Shape, is_proper
from map_agent.imagery.views import View
from oddgrid.reading import after_thinking, declines

FINAL = "Final answer:"

_LABEL = re.compile(r"final\s+answer\s*:", re.IGNORECASE)
_NOTHING = re.compile(
    r"null|none|(?:there\s+(?:are|is)\s+)?no\s+[a-z][a-z\s,'-]{0,80}|not\s+(?:found|visible|present)", re.IGNORECASE
)
_ROUNDING = 0.05  # A view's real area is told to the model to one decimal.


class Missing(enum.Enum):
    ABSENT = "absent"  # The model says that the view holds no such thing.
    INVALID = "invalid"


Value = int | str | tuple[Shape, ...] | Missing  # Shapes are in source pixels.


def payload(reply: str) -> str:
    """What follows the last final-answer label, or else all that follows any reasoning, without a code fence."""
    text = _LABEL.split(after_thinking(reply))[-1].strip()
    if len(text) >= 6 and text.startswith("```") and text.endswith("```"):
        text = text[3:-3].removeprefix("json").strip()
    return text


def read_json(reply: str) -> Any:
    """None unless the whole payload is JSON."""
    try:
        return json.loads(payload(reply))
    except (ValueError, RecursionError):
        return None


def numbers(value: Any, lengths: tuple[int, ...]) -> Shape | None:
    """The value as floats, if it is a list of one of those lengths with only finite numbers in it."""
    fits = isinstance(value, list) and len(value) in lengths
    return tuple(map(float, value)) if fits and all(type(x) in (int, float) and abs(x) < 1e12 for x in value) else None


def in_range(units: Shape) -> bool:
    return all(0 <= value <= 1000 for value in units)


def read_members(reply: str) -> list[Shape | None] | None:
    """Each shape that the reply lists, in its own units, with None for a member that is no shape."""
    text = payload(reply)
    value = read_json(text)
    if value is None and text.startswith("["):
        value = read_json(f"[{text}]")
    if isinstance(value, dict) or numbers(value, (4, 8)) or _from_corners(value):
        value = [value]
    if not isinstance(value, list):
        return None
    bare = [member.get("bbox_2d") if isinstance(member, dict) else member for member in value]
    return [numbers(member, (4, 8)) or _from_corners(member) for member in bare]


def _from_corners(value: Any) -> Shape | None:
    if isinstance(value, list) and len(value) == 4 and all(numbers(corner, (2,)) for corner in value):
        return numbers([x for corner in value for x in corner], (8,))
    return None


def read_value(reply: str, view: View, contract: Contract) -> Value:
    """Reads the reply's value, and maps any boxes from the view's coordinates to source pixels."""
    text = payload(reply)
    bare = text.removesuffix(".")
    if contract.answer is AnswerType.COUNT:
        return int(bare) if re.fullmatch("[0-9]{1,9}", bare) else Missing.INVALID
    if contract.answer is AnswerType.TEXT:
        return Missing.ABSENT if bare.lower() == "null" else text or Missing.INVALID
    if _NOTHING.fullmatch(bare) and not declines(bare):
        return Missing.ABSENT
    if contract.answer is AnswerType.CHOICE:
        return bare.upper() if len(bare) == 1 and bare.upper() in contract.letters else Missing.INVALID

    members = read_members(reply) or []
    shapes = [shape for shape in members if shape and in_range(shape) and is_proper(shape)]
    footprint = view.footprint(contract.size)
    real = Rect(*view.to_units(footprint)).grown(_ROUNDING)
    too_many = contract.answer is AnswerType.BOX and len(members) > 1
    if not shapes or too_many or not all(real.covers(Rect.around(shape)) for shape in shapes):
        return Missing.INVALID
    return tuple(view.to_source(shape) for shape in shapes)


def read_points(reply: str, contract: Contract, most: int | None = None) -> list[Point]:
    """The proposed points in source pixels, without repeats. Any flaw discards them all."""
    listed = read_json(reply)
    points = list(dict.fromkeys(numbers(point, (2,)) for point in listed)) if isinstance(listed, list) else []
    usable = [point for point in points if point and in_range(point)]
    if (
        len(usable) < len(points)
        or len(usable) > (most or contract.points[1])
        or (contract.paired and len(usable) != 2)
    ):
        return []
    return [(x * contract.size[0] / 1000, y * contract.size[1] / 1000) for x, y in usable]


def read_operands(reply: str) -> tuple[int, int] | None:
    counts = read_json(reply)
    first, second = (counts.get(key) if isinstance(counts, dict) else None for key in ("count_a", "count_b"))
    return (first, second) if type(first) is int and type(second) is int and min(first, second) >= 0 else None
