"""Rewrites a question's coordinates for the view that the model is shown with it."""

import re
from typing import NamedTuple

from map_agent.agent.contract import AnswerType, Contract, Situation
from map_agent.agent.wording import COORDINATES, coordinates, without_format_request
from map_agent.imagery import views
from map_agent.imagery.geometry import Rect, Size, bracketed, decimal
from map_agent.imagery.views import View

THRESHOLD = re.compile(
    r"\b(?:(?P<side>(?:to\s+the\s+)?(?:left|right)\s+of|above|below)\s+(?:the\s+line\s+)?(?:(?P<named>[xy])\s*=\s*)?"
    r"|(?P<axis>[xy])(?:[\s-]coordinate)?\s+(?:is\s+|of\s+)?(?P<than>(?:less|smaller|greater|larger|more)\s+than|[<>])\s*)"
    r"(?P<value>[0-9]+(?:\.[0-9]+)?)(?P<unit>\s*(?:pixels?|px)\b)?",
    re.IGNORECASE,
)
_OF_CORNERS = (
    r"(?:[\s,:=-]|\b(?:an?|the|its|and|to|at|is|top|bottom|upper|lower|left|right|corners?|vert(?:ex|ices)|points?"
    r"|coordinates?|pixels?|bounding|box)\b){0,24}"
)
# The given geometry, with the words that lead up to it and, for two corners, those that join them.
_LOCATOR = re.compile(
    r"(?:\b(?:located|lying|that\s+lies?|found)\s+)?(?:\b(?:in|inside|within|at)\s+)?"
    r"(?:\b(?:the|this|a)\s+)?(?:\b(?:given|specified|rectangular|oriented|horizontal|bounding)\s+)*"
    r"(?:\b(?:region|area|rectangle|zone|box|point|polygon|coordinates)\b:?\s*)?"
    rf"(?:\b(?:with|from|(?:defined|given|bounded)\s+by)\b{_OF_CORNERS})?"
    rf"{COORDINATES.pattern}(?:{_OF_CORNERS}{COORDINATES.pattern})?",
    re.IGNORECASE,
)


class Limit(NamedTuple):
    axis: int  # 0 for x, 1 for y.
    wants_less: bool
    value: float


def read_limit(match: re.Match[str]) -> Limit | None:
    """For a match of `THRESHOLD`. None if nothing says that its number is a place in the image."""
    if not (match["unit"] or match["named"] or match["axis"]):
        return None
    words = (match["side"] or match["than"]).lower()
    axis = (match["named"] or match["axis"] or ("y" if words in ("above", "below") else "x")).lower()
    wants_less = any(word in words for word in ("left", "above", "less", "smaller", "<"))
    return Limit("xy".index(axis), wants_less, float(match["value"]))


def for_overview(contract: Contract) -> str:
    """Coordinates and thresholds on the whole image's 0 to 1000."""
    return _in_frame(_stem(contract), views.overview(contract.size), contract.size)


def for_view(contract: Contract, view: View) -> str:
    if contract.situation is Situation.REGION and view.kind == "exact":
        question = replace_locator(contract.question, "in this view")
    elif contract.situation is Situation.TARGET and contract.answer in (AnswerType.CHOICE, AnswerType.TEXT):
        question = replace_locator(_stem(contract), _pictured(view, contract.given[0]))
    elif view.kind == "tile" and contract.situation is not Situation.REGION:
        return for_overview(contract)
    else:
        question = _stem(contract)
    return _in_frame(question, view, contract.size)


def _stem(contract: Contract) -> str:
    # With no known answer type, the question's own request is all that says what form the answer takes.
    return contract.question if contract.answer is AnswerType.TEXT else without_format_request(contract.question)


def replace_locator(question: str, phrase: str) -> str:
    return _LOCATOR.sub(phrase, question)


def _pictured(view: View, target: Rect) -> str:
    """Says where the target is in the view. After a window is slid or padded, that may not be the centre."""
    if all(abs(value - 500) < 20 for value in view.to_units(target.centre)):
        return "pictured at the centre of this view"
    return f"pictured at {bracketed(target.centre)}"


def _in_frame(question: str, view: View, size: Size) -> str:
    real = view.footprint(size)

    def geometry(match: re.Match[str]) -> str:
        values = coordinates(match[0])
        if len(values) % 2:
            return match[0]
        seen = Rect.around(values).clip(real)
        if min(seen.width, seen.height) < 0 and real != Rect.of(size):
            return "(a place outside this view)"
        return bracketed(
            view.to_units([min(max(value, real[i % 2]), real[i % 2 + 2]) for i, value in enumerate(values)])
        )

    def threshold(match: re.Match[str]) -> str:
        if not (limit := read_limit(match)):
            return match[0]
        vertical, wants_less, value = limit
        low, high = real[vertical], real[vertical + 2]
        if low < value < high:
            lead = match[0][: match.start("value") - match.start()]
            return f"{lead}{decimal(view.to_units((value, value))[vertical], 1)} (of 1000)"
        holds = "always" if wants_less == (value >= high) else "never"
        return f"{match['side'] or match['axis'] + ' ' + match['than']} a limit (this {holds} holds here)"

    return THRESHOLD.sub(threshold, COORDINATES.sub(geometry, question))
