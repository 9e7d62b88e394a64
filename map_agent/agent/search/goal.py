"""Reads from a question what to search for, and the conditions on its position, which code then checks.

Every word of the question must be accounted for. Otherwise the question goes to the model as it is.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from map_agent.agent import rewriting
from map_agent.agent.contract import AnswerType, Contract, Situation
from map_agent.agent.search import cells
from map_agent.agent.wording import COORDINATES, coordinates, without_format_request
from map_agent.imagery.geometry import Point, Rect, Size
from oddgrid.reading.options import without_options


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text.replace(" ", r"\s+"), re.IGNORECASE)


_LEAD = _pattern(
    r"\b(?:how many(?: more| fewer)?|(?:number|count) of|(?:holds?|has|contains?) the (?:most|fewest)|where (?:is|are)"
    r"|count(?! of| difference)|tally|find|detect|locate|segment|box|outline|list|retrieve|mark|highlight|circle) "
    r"(?:(?:all|every|each|of|the|only|an?) )*([^.?]+)"
)
_FILLER = _pattern(
    r"\b(?:(?:in|within|across|of) (?:the|this) (?:whole |entire |full )?(?:image|scene|picture)|in total|altogether"
    r"|(?:are|is)(?: there)?|can be seen|(?:whose|with (?:a|its|their)) cent(?:re|er)s?(?: lies?)?)"
)
# What may stand around the request and its objects without changing what is asked.
_IDLE = _pattern(
    r"\b(?:please|can|could|you|tell|me|give|what|which|is|the|total|absolute|difference|between|in|of|and|part|half"
    r"|quarter|quadrant|side|image|scene|picture)\b|\W"
)
# Counts of these do not add up over cells.
_NOT_A_SUM = _pattern(
    r"\b(?:types?|kinds?|classes|categories|colou?rs|different|distinct|unique|rows|do(?:es)?(?! you)|per|long"
    r"|wide|than)\b"
)
_EXTREME = _pattern(r"\b(left|right|top|bottom|upper|lower|west|east|north|south)(?:ern)?-?most\b")
_PART = _pattern(
    r"\b(?:in|on|within) the ((?:(?:top|upper|bottom|lower|left|right|north|south|east|west)(?:ern)?[\s-]*){1,2})"
    r"(?:half|quarter|quadrant|corner|side|part)(?: of the (?:image|scene|picture)|(?! of))"
)
_NEAREST = _pattern(rf"\b(?:that is )?(?:nearest|closest) to [^\[.?]*({COORDINATES.pattern})")
_SIDES = {
    (-1, 0): r"left|west",
    (1, 0): r"right|east",
    (0, -1): r"above|upper|top|north|\bup\b",
    (0, 1): r"below|lower|bottom|south|\bdown\b",
}
_PAIRS = (
    _pattern(
        r"(?:(?:as )?(?:seen|viewed) )?(?:from|relative to) (?P<origin>[^,?]+), (?:in )?(?:which"
        r"|what) direction (?:is|lies) (?P<other>[^?]+)\??"
    ),
    _pattern(
        r"(?:(?:in )?(?:which|what) direction is|what is the (?:direction|position) of|where is) (?P<other>[^?]+?)"
        r"(?<!ing) (?:relative to|with respect to|from) (?P<origin>[^?]+)\??"
    ),
)
_RANKING = _pattern(
    r"(?:which|what)(?: of (?:these|the following))?(?: \w+){0,2} (?:is|lies) (?:the )?"
    r"(?P<word>nearest|closest|farthest|furthest) (?:to|from) (?P<origin>[^?]+)\??"
)
_MARK = _pattern(
    r"\b(?:(?:ringed|circled) in (?P<ring>\w+)|(?:in|inside|by|with) (?:the|a) (?P<mark>\w+ (?:circle|box)))"
)


@dataclass(frozen=True)
class Goal:
    things: str  # As the question words them; empty if it names none.
    area: Rect  # Where their centres may be.
    anchor: Point | None = None  # The nearest to this is wanted.
    heading: tuple[int, int] = (0, 0)  # The outermost in this direction is wanted.

    @property
    def cost(self) -> Callable[[Rect], float] | None:
        """Gives a cell the cost of its best point: the distance from `anchor`, or minus the reach along `heading`."""
        if anchor := self.anchor:
            return lambda cell: cells.gap(cell, anchor)
        dx, dy = self.heading
        return (lambda c: -max(dx * c.left, dx * c.right) - max(dy * c.top, dy * c.bottom)) if dx or dy else None


def stem(contract: Contract) -> str:
    return " ".join(without_options(without_format_request(contract.question)).split())


def read_goal(contract: Contract) -> Goal:
    text, anchor = stem(contract), None
    is_placed = contract.situation in (Situation.REGION, Situation.TARGET)
    area = list(contract.given[0] if is_placed else Rect.of(contract.size))
    if nearest := _NEAREST.search(text):
        anchor, text = Rect.around(coordinates(nearest[1]) * 2).centre, text.replace(nearest[0], "")
    if not re.search(r"\b(?:or|not)\b", text):  # Otherwise the limits do not describe one rectangle.
        for match in list(rewriting.THRESHOLD.finditer(text)):
            if limit := rewriting.read_limit(match):
                edge = limit.axis + 2 * limit.wants_less
                area[edge], text = (
                    (min if limit.wants_less else max)(area[edge], limit.value),
                    text.replace(match[0], ""),
                )
    if (part := _PART.search(text)) and not re.search(r"\b(?:or|not|except|excluding)\b", text):
        area, text = list(Rect(*area).clip(part_of(contract.size, heading(part[1])))), text.replace(part[0], "")
    if COORDINATES.search(text) and contract.situation not in (
        Situation.REGION,
        Situation.TARGET,
        Situation.DIFFERENCE,
    ):
        return Goal("", Rect(*area))  # They mean something that the cells would not be told.
    text = re.sub(r"\bregion [AB]\b", "region", text, flags=re.IGNORECASE)
    text = rewriting.replace_locator(text, "")
    if not (lead := _LEAD.search(text)) or _IDLE.sub("", _FILLER.sub("", text.replace(lead[0], "", 1))):
        return Goal("", Rect(*area))
    phrase = lead[1]
    extreme = _EXTREME.match(phrase)
    words = _FILLER.sub("", phrase[extreme.end() if extreme else 0 :]).replace(",", " ").split()
    while words and words[-1].lower() in ("and", "in", "that", "which", "located", "lying", "lie", "lies", "between"):
        words.pop()
    if _NOT_A_SUM.search(" ".join(words)) and contract.answer is not AnswerType.BOX:
        return Goal("", Rect(*area))
    return Goal(" ".join(words), Rect(*area), anchor, heading(extreme[1]) if extreme else (0, 0))


def heading(words: str) -> tuple[int, int]:
    """Steps right and down for words such as "upper left" or "north-east". Zeros if they name no direction."""
    named = [step for step, pattern in _SIDES.items() if re.search(pattern, words, re.IGNORECASE)]
    return sum(step[0] for step in named), sum(step[1] for step in named)


def part_of(size: Size, toward: tuple[int, int]) -> Rect:
    """The half or quarter of the image that lies that way."""
    (width, height), (dx, dy) = size, toward
    return Rect(width / 2 * (dx > 0), height / 2 * (dy > 0), width / (1 + (dx < 0)), height / (1 + (dy < 0)))


def direction_pair(contract: Contract) -> tuple[str, str] | None:
    """The words for where a direction is seen from, and for what it points to."""
    match = next(filter(None, (pattern.fullmatch(stem(contract)) for pattern in _PAIRS)), None)
    return (match["origin"], match["other"]) if match else None


def ranking(contract: Contract) -> tuple[str, bool] | None:
    """The words for the thing that distances are from, and whether the farthest is wanted."""
    match = _RANKING.fullmatch(stem(contract))
    return (match["origin"], match["word"].lower().startswith("f")) if match else None


def landmark(words: str) -> Point | str:
    """Returns the landmark's position if the words give coordinates, and otherwise what to search for.

    For a marked object that is the mark, which is easier to see.
    """
    if listed := COORDINATES.search(words):
        return Rect.around(coordinates(listed[0]) * 2).centre
    if mark := _MARK.search(words):
        return mark["mark"] or f"{mark['ring']} circle"
    return re.sub(r"^(?:the|an?)\s+", "", words.strip(" ."), flags=re.IGNORECASE)
