"""One grid's labels, to and from the released JSON form."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json

ATTRIBUTES = ("color", "size", "rotation", "position")
GROUPS = (*ATTRIBUTES, "2-type", "3-type", "4-type")

_ABSENT = "N/A"
_ANSWER = re.compile(r"\s*Row\s*(\d{1,4})\s*,\s*Column\s*(\d{1,4})\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Differences:
    """How much the odd icon differs from the others. A field is None if it does not differ, or is not recorded."""

    color: float | None = None  # CIEDE2000 distance.
    size: float | None = None  # Ratio of sides.
    rotation: float | None = None  # Degrees anticlockwise.
    position: tuple[int, int] | None = None  # Pixels right and down.


@dataclass(frozen=True)
class Record:
    id: str
    image: str  # File name.
    grid: tuple[int, int]  # Rows and columns.
    answer: tuple[int, int]  # Row and column, from 1.
    attributes: tuple[str, ...]
    differences: Differences = Differences()
    image_size: tuple[int, int] | None = None  # Width and height.
    box: tuple[int, int, int, int] | None = None  # The odd icon's x, y, width and height.
    icon: str = ""
    category: str = ""
    is_sequence: bool = False  # The image is one row of equal cells, which a model is shown as separate images.
    pictures: tuple[str, ...] = ()  # The file that each cell shows, row by row, where the items are not icons.

    @property
    def group(self) -> str:
        """The table column that it counts in; empty if no attribute is named."""
        return f"{len(self.attributes)}-type" if len(self.attributes) > 1 else "".join(self.attributes)

    def to_released(self) -> Json:
        row, column = self.answer
        color, size, rotation, position = (_ABSENT if x is None else x for x in vars(self.differences).values())
        return {
            "id": self.id,
            "image": self.image,
            "answer": f"Row {row}, Column {column}",
            "answer_position": {"row": row, "col": column},
            "shape": self.icon,
            "category": self.category,
            "grid_size": list(self.grid),
            "odd_type": list(self.attributes),
            "angle_sacle": rotation,  # Spelled as released.
            "size_ratio": size,
            "color_delta_e": color,
            "dx_dy": "[{},{}]".format(*position) if isinstance(position, tuple) else position,
            "odd_bbox": self.box and dict(zip("xywh", self.box, strict=True)),
            "image_size": self.image_size and json.dumps(self.image_size[::-1]),
            **({"layout": "sequence"} if self.is_sequence else {}),
            **({"pictures": list(self.pictures)} if self.pictures else {}),
        }

    @classmethod
    def from_released(cls, stored: Json, place: str) -> "Record":
        """`place` names the record in messages."""
        stored = {key.strip().lower(): value for key, value in stored.items()}

        def field(key: str, read: Any, expected: str, *, needed: bool = False) -> Any:
            if str(stored.get(key)).strip().lower() in ("none", "", "n/a"):
                if needed:
                    raise UserError(f"{place}: {key} is missing.")
                return None
            try:
                return read(stored[key])
            except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                raise UserError(f"{place}: {key} must be {expected}, not {str(stored[key])[:80]!r}.") from None

        grid = field("grid_size", _pair, "[rows, columns]", needed=True)
        answer = field("answer", _cell, "of the form 'Row 2, Column 5'", needed=True)
        if not (1 <= answer[0] <= grid[0] and 1 <= answer[1] <= grid[1]):
            raise UserError(f"{place}: the answer {stored['answer']!r} lies outside the {grid[0]} x {grid[1]} grid.")
        is_sequence = str(stored.get("layout")).strip().lower() == "sequence"
        require(grid[0] == 1 or not is_sequence, f"{place}: a sequence has one row, not {grid[0]}.")
        return cls(
            id=field("id", str, "text", needed=True).strip(),
            image=field("image", str, "a file name", needed=True).strip(),
            grid=grid,
            answer=answer,
            attributes=field("odd_type", _attributes, f"a list of {', '.join(ATTRIBUTES)}") or (),
            differences=Differences(
                color=field("color_delta_e", _number, "a number"),
                size=field("size_ratio", _number, "a number"),
                rotation=field("angle_sacle", _number, "a number"),
                position=field("dx_dy", _pair, "[dx, dy]"),
            ),
            image_size=field("image_size", lambda value: _pair(value)[::-1], "[height, width]"),
            box=field("odd_bbox", lambda box: tuple(int(box[key]) for key in "xywh"), "an object of x, y, w and h"),
            icon=field("shape", str, "text") or "",
            category=field("category", str, "text") or "",
            is_sequence=is_sequence,
            pictures=field("pictures", lambda names: tuple(map(str, names)), "a list of file names") or (),
        )


def _number(value: Any) -> float:
    if not math.isfinite(float(value)):
        raise ValueError(value)
    return float(value)


def _pair(value: Any) -> tuple[int, int]:
    first, second = map(_number, json.loads(value) if isinstance(value, str) else value)
    if first % 1 or second % 1:
        raise ValueError(value)
    return int(first), int(second)


def _cell(value: Any) -> tuple[int, int]:
    if not (match := _ANSWER.fullmatch(value)):
        raise ValueError(value)
    return int(match[1]), int(match[2])


def _attributes(value: Any) -> tuple[str, ...]:
    names = tuple(
        dict.fromkeys(str(name).strip().lower() for name in (value.split(",") if isinstance(value, str) else value))
    )
    if not set(names) <= set(ATTRIBUTES):
        raise ValueError(value)
    return names
