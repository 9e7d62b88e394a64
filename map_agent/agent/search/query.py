"""What the search is asked for, as data: which objects, where, which of them, and what result."""

import dataclasses
import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from map_agent.agent.contract import AnswerType
from map_agent.imagery.geometry import Point, Rect, bracketed
from map_agent.imagery.ground import Length, read_heading
from oddgrid.io.files import Json

_MOST_NOUNS, _LONGEST_NAME = 8, 80

Place = str | Point  # An object's name, or a point in the image's pixels.


class Result(enum.StrEnum):
    COUNT = "count"
    EXISTS = "exists"
    DENSITY = "density"
    PER_POLYGON = "per_polygon"
    DIFFERENCE = "difference"  # Between the counts of two regions.
    FULLEST = "fullest"  # Of the parts that the options name.
    EMPTIEST = "emptiest"
    BOXES = "boxes"
    BOX = "box"  # Of the only one.
    NEAREST = "nearest"
    FARTHEST = "farthest"
    LARGEST = "largest"
    SMALLEST = "smallest"
    OUTERMOST = "outermost"
    DISTANCE = "distance"  # Of the nearest.
    DIRECTION = "direction"  # Likewise.


# Those that need only numbers, and those whose answer is boxes.
COUNTING = (Result.COUNT, Result.EXISTS, Result.DENSITY, Result.DIFFERENCE, Result.FULLEST, Result.EMPTIEST)
RANKING = (Result.NEAREST, Result.FARTHEST, Result.LARGEST, Result.SMALLEST, Result.OUTERMOST)
_FROM_NEAR = (Result.NEAREST, Result.FARTHEST, Result.DISTANCE, Result.DIRECTION)
_BY_HEADING = (Result.DIRECTION, Result.FULLEST, Result.EMPTIEST)


@dataclass(frozen=True)
class SearchQuery:
    """An object's place is the centre of its box. Making a query that contradicts itself raises `ValueError`."""

    objects: tuple[str, ...] = ()
    result: Result = Result.COUNT
    regions: tuple[Rect, ...] = ()  # In pixels. With none, the whole area.
    part: str = ""  # A half or a quarter of the area, by its heading.
    near: Place | None = None
    within: Length | None = None  # These three are measured from `near`.
    beyond: Length | None = None
    side: str = ""
    longer_than: Length | None = None
    shorter_than: Length | None = None
    attribute: str = ""  # The model checks it on a magnified crop of each object.
    k: int = 1
    toward: str = ""  # For the outermost.
    options: Mapping[str, Any] = field(default_factory=dict)  # By letter: a heading, a place, a number, or yes or no.

    def __post_init__(self) -> None:
        result, is_from_near = self.result, bool(self.within or self.beyond or self.side or self.result in _FROM_NEAR)
        faults = {
            "it names no object": not (self.objects or self.ranks_options),
            f"it names more than {_MOST_NOUNS} objects": len(self.objects) > _MOST_NOUNS,
            "it needs near, to measure from": is_from_near and self.near is None,
            "near needs within, beyond or a side, or a result such as the nearest": self.near and not is_from_near,
            "a density cannot have a side or beyond": result is Result.DENSITY and (self.side or self.beyond),
            "a difference needs two regions": result is Result.DIFFERENCE and len(self.regions) != 2,
            "the outermost, and nothing else, needs a heading": (result is Result.OUTERMOST) != bool(self.toward),
            "k is for the nearest, the largest and the like": self.k != 1 and (result not in RANKING or self.k < 1),
            "it needs options that name parts": result in (Result.FULLEST, Result.EMPTIEST) and not self.options,
            "its result cannot choose among options": self.options and not _option_reader(result),
            "options that are places take no filter": self.ranks_options and (self.has_filters or self.regions),
        }
        if fault := next(filter(faults.get, faults), None):
            raise ValueError(fault)

    @classmethod
    def read(cls, given: Any) -> "SearchQuery":
        """From JSON, in which null leaves a key out. Raises `ValueError` for anything that it cannot hold."""
        if not isinstance(given, dict):
            raise ValueError("it is not a JSON object")
        keys: Json = {key: value for key, value in given.items() if value not in (None, "", [], {})}
        if others := sorted(keys.keys() - _READERS.keys()):
            raise ValueError(f"it has a condition that cannot be checked, {others[0]}")
        try:
            values = {key: _READERS[key](value) for key, value in keys.items()}
            if read_option := _option_reader(values.get("result", Result.COUNT)):
                values["options"] = {letter: read_option(own) for letter, own in values.get("options", {}).items()}
        except TypeError as error:
            raise ValueError(f"a value has the wrong type ({error})") from error
        return cls(**values)

    @property
    def stored(self) -> Json:
        """What `read` takes."""
        values = {one.name: getattr(self, one.name) for one in dataclasses.fields(self)}
        return {key: str(value) if isinstance(value, Length) else value for key, value in values.items() if value}

    @property
    def ranks_options(self) -> bool:
        return bool(self.options) and self.result in (Result.NEAREST, Result.FARTHEST)

    @property
    def has_filters(self) -> bool:
        """Whether it has conditions that take an object's own box."""
        return any((self.within, self.beyond, self.side, self.longer_than, self.shorter_than, self.attribute))

    @property
    def lengths(self) -> list[Length]:
        return [one for one in (self.within, self.beyond, self.longer_than, self.shorter_than) if one]

    @property
    def answer_type(self) -> AnswerType:
        if self.options:
            return AnswerType.CHOICE
        if self.result in (Result.COUNT, Result.DIFFERENCE):
            return AnswerType.COUNT
        if self.result is Result.BOXES or self.k > 1:
            return AnswerType.BOXES
        return AnswerType.BOX if self.result in (Result.BOX, *RANKING) else AnswerType.TEXT

    def describe(self) -> str:
        """In words, for the user to check."""
        things, near = " or ".join(map(_named, self.objects)) or "option", self.near and _named(self.near)
        some = "the" if self.k == 1 else f"the {self.k}"
        opening = {
            Result.COUNT: f"count each {things}",
            Result.EXISTS: f"say whether there is any {things}",
            Result.DENSITY: f"give the density of {things}",
            Result.PER_POLYGON: f"count, for each polygon, each {things}",
            Result.DIFFERENCE: f"give the difference between two regions' counts of {things}",
            Result.FULLEST: f"choose the part with the most of {things}",
            Result.EMPTIEST: f"choose the part with the fewest of {things}",
            Result.BOXES: f"mark each {things}",
            Result.BOX: f"mark the only {things}",
            Result.NEAREST: f"mark {some} {things} nearest to {near}",
            Result.FARTHEST: f"mark {some} {things} farthest from {near}",
            Result.OUTERMOST: f"mark {some} {things} farthest to the {self.toward}",
            Result.DISTANCE: f"give the distance from {near} to the nearest {things}",
            Result.DIRECTION: f"give the direction from {near} to the nearest {things}",
        }.get(self.result, f"mark {some} {self.result} {things}")
        conditions = [
            self.regions and f"inside the pixels {' or '.join(map(bracketed, self.regions))}",
            self.part and f"in the {self.part} {'quarter' if '-' in self.part else 'half'}",
            self.within and f"within {self.within} of {near}",
            self.beyond and f"more than {self.beyond} from {near}",
            self.side and f"to the {self.side} of {near}",
            self.longer_than and f"longer than {self.longer_than}",
            self.shorter_than and f"shorter than {self.shorter_than}",
            self.attribute and f'that a close look shows to be "{self.attribute}"',
        ]
        return ", ".join([opening, *(one for one in conditions if isinstance(one, str) and one)])


def _named(place: Place) -> str:
    return f'"{place}"' if isinstance(place, str) else f"the pixel {bracketed(place)}"


def _words(value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(words := " ".join(value.split())) <= _LONGEST_NAME:
        raise ValueError(f"{value!r:.90} is not a name of up to {_LONGEST_NAME} characters")
    return words


def _numbers(value: Any, count: int) -> tuple[float, ...]:
    is_list = isinstance(value, list | tuple) and len(value) == count
    if not is_list or not all(type(one) in (int, float) and math.isfinite(one) for one in value):
        raise ValueError(f"{value!r:.90} is not a list of {count} numbers")
    return tuple(map(float, value))


def _place(value: Any) -> Any:
    return _words(value) if isinstance(value, str) else _numbers(value, 2)


def _result(value: Any) -> Result:
    if value not in list(Result):
        raise ValueError(f"{value!r:.90} is not one of {', '.join(Result)}")
    return Result(value)


def _whole(value: Any) -> int:
    if type(value) is not int:
        raise ValueError(f"{value!r:.90} is not a whole number")
    return value


def _option_reader(result: Result) -> Callable[[Any], Any] | None:
    if result in _BY_HEADING:
        return read_heading
    if result in (Result.NEAREST, Result.FARTHEST):
        return _place
    return {Result.COUNT: _whole, Result.DIFFERENCE: _whole, Result.EXISTS: lambda one: _words(one).lower()}.get(result)


_READERS: dict[str, Callable[[Any], Any]] = {
    "objects": lambda names: tuple(dict.fromkeys(map(_words, [names] if isinstance(names, str) else names))),
    "result": _result,
    "regions": lambda regions: tuple(Rect.around(_numbers(one, 4)) for one in regions),
    "near": _place,
    "attribute": _words,
    "k": _whole,
    "options": dict,
    **dict.fromkeys(("part", "side", "toward"), read_heading),
    **dict.fromkeys(("within", "beyond", "longer_than", "shorter_than"), Length.read),
}
