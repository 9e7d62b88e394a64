"""Turns a question in words into a `SearchQuery`: by the model, unless it is one of the plainest sentences."""

import json
import math
import re

from map_agent.agent.contract import AnswerType, Contract
from map_agent.agent.replies import payload, read_json
from map_agent.agent.search.query import Result, SearchQuery
from map_agent.agent.wording import COORDINATES, coordinates, without_format_request
from map_agent.imagery.geometry import Rect
from map_agent.imagery.ground import Length
from oddgrid.reading import read_options
from oddgrid.reading.options import without_options
from oddgrid.rollout import Call

_PROMPT = """\
A program can find objects in an aerial image of {width} x {height} pixels, and then count and measure them. Turn \
the question at the end into a query for it. Do not answer the question. Reply with one JSON object, and leave out the \
keys that you do not need.

"objects": a list of singular nouns in English, with no condition in them, as in ["storage tank"].
"result": one of
  "count", "exists", "density", "per_polygon" (a count for each polygon that the user gave),
  "boxes" (all of them), "box" (the only one), "nearest" or "farthest" (from "near"), "largest", "smallest",
  "outermost" (with "toward", a heading), "distance" or "direction" (from "near" to the nearest object),
  "difference" (between the counts in two "regions"), "fullest" or "emptiest" (of the parts that the options name).
"k": how many of the nearest, largest and so on, if more than one.
"regions": boxes in pixels, as [[x1, y1, x2, y2]]. "Left of x = 400" is [[0, 0, 400, {height}]].
"part": a heading, for a half or a quarter of the image.
"near": a noun, or a point as [x, y]. "within", "beyond" and "side" are measured from it.
"within", "beyond", "longer_than", "shorter_than": a length with its unit, as in "250 m" or "40 px".
"side": a heading, for the objects on that side of "near".
"attribute": what one close look at an object would show, as in "red" or "has its cargo doors open".
"options": for a question with lettered options, what each letter stands for: a heading, a noun, a point, a number, \
"yes" or "no".
A heading is a compass point such as "north" or "south-west", or a side of the image such as "left" or "top-right".

Copy the question's numbers as they are. Every condition of the question must be in the query. If one cannot be, as \
for "on the runway", "in a row" or a change over time, reply {{"unsupported": "that condition"}}. If the question is \
not about finding, counting or measuring objects, reply {{"describe": true}}.

The question, as a JSON string: {question}"""

_NOUN = r"(?P<noun>(?:[a-z]+(?<![^aius]s)[ -])?[a-z]+)"  # One word or two. A word after a plural begins a condition.
_THERE = (
    r"(?: (?:in|within) (?:the|this) (?:whole )?(?:image|scene|picture)"
    rf"| (?:in|inside|within)(?: the region)? (?P<region>{COORDINATES.pattern}))?"
)
_PLAINEST = {
    rf"how many {_NOUN}(?: are there| are(?= in| within))?{_THERE}": Result.COUNT,
    rf"count (?:the |all |all the )?{_NOUN}{_THERE}": Result.COUNT,
    rf"(?:find|locate|detect|mark) (?:all the|all|every|each) {_NOUN}{_THERE}": Result.BOXES,
    rf"(?:find|locate|mark) the {_NOUN}(?<!s){_THERE}": Result.BOX,
    rf"(?:is there (?:an?|any)|are there(?: any)?) {_NOUN}{_THERE}": Result.EXISTS,
}
# A name with one of these words holds a condition, or is of something that a tile cannot show.
_NO_PLAIN_NAME = re.compile(
    r"\b(?:\w{3,}(?:most|est|ern|ly)|\w{3,}[^e]ed|\w{3,}ing(?=\s)|(?:north|south|east|west)\w*|left|right|top|bottom"
    r"|upper|lower|middle|cent\w+|near\w*|close|far|distant|adjacent|outer|inner|lone|new|old|more|fewer|less|other|same"
    r"|different|distinct|unique|only|first|second|third|last|two|three|four|five|ten|most|few|non|no|not|and|or|but|of"
    r"|in|on|at|to|by|per|with\w*|from|inside|outside|along|around|between|be\w+|above|under|over|off|up|down|away|ashore"
    r"|that|which|are|is|were|do|did|can|have|here|there|now|today|them|it|the|an?|missing|gone|total|average"
    r"|types?|kinds?|class(?:es)?|colou?rs?|rows?|pairs?|groups?|clusters?|changes?|(?:kilo)?met[er]+s?|km|feet|miles?"
    r"|pixels?|acres?|hectares?|times?|distance|size|area|length|width|height)\b"
)
_DESCRIPTIVE = re.compile(r"\s*(?:what|which|who|why|describe|explain|read|tell|does|do|(?:is|are) (?!there))\b", re.I)
_SURVEYING = re.compile(
    r"\b(?:how (?:many|far|close)|(?:is|are) there|any|count|the (?:total )?number of|distance|density|direction"
    r"|nearest|closest|f[au]rthest|largest|biggest|longest|smallest|\w+most|per)\b",
    re.IGNORECASE,
)
_RELATION = re.compile(r"\s(?:on|in|at|near|by|beside|next|within|inside|outside|that|which|except|and|or|not)\s", re.I)
_CHECKED_WORD = re.compile(r"\b(?:north|south|east|west|(?:red|green|blue|yellow|orange|white|black|gr[ae]y)\b)")
_LENGTH = re.compile(r"(?<![\w.])[0-9]+(?:\.[0-9]+)?\s*(?:k?m|cm|px|ft|feet|(?:kilo)?met(?:er|re)s?|pixels?|miles?)\b")
_NUMERAL = re.compile(r"(?<![\w.])[0-9]+(?:\.[0-9]+)?")
_THOUSANDS = re.compile(r"(?<=[0-9]),(?=[0-9]{3}\b(?![^\[]*\]))")  # The comma of 1,500, unless that is within brackets.


class Unplanned(ValueError):
    """The question has no query. The message is the reason, for the user."""


class Descriptive(Unplanned):
    """The question is not about finding, counting or measuring objects."""


def plainest(contract: Contract) -> SearchQuery | None:
    """The query of a whole sentence such as "How many trucks are there?" or "Find all trucks."."""
    sentence = " ".join(without_format_request(contract.question).lower().split()).rstrip(".?!")
    for form, result in _PLAINEST.items():
        if not (match := re.fullmatch(form, sentence)) or _NO_PLAIN_NAME.search(match["noun"]):
            continue
        region = coordinates(match["region"]) if match["region"] else []
        query = SearchQuery((match["noun"],), result, (Rect.around(region),) if region else ())
        if len(region) in (0, 4) and contract.answer in (query.answer_type, AnswerType.TEXT):
            return query
    return None


def is_descriptive(contract: Contract) -> bool:
    """Whether its wording shows that a few close looks suit it, as for "What is the building in the middle?"."""
    is_about_a_thing = contract.answer is AnswerType.TEXT and _DESCRIPTIVE.match(contract.question)
    return bool(is_about_a_thing or contract.answer is AnswerType.CHOICE) and not _SURVEYING.search(contract.question)


def planning_call(contract: Contract) -> Call:
    question = json.dumps(contract.question, ensure_ascii=False)
    return Call("plan", _PROMPT.format(width=contract.size[0], height=contract.size[1], question=question), (), 400)


def read_plan(reply: str, contract: Contract) -> SearchQuery:
    """Raises `Unplanned` unless the reply is a query that can hold the whole question."""
    said = payload(reply)
    given = read_json(said[said.find("{") : said.rfind("}") + 1])
    if isinstance(given, dict) and (condition := given.pop("unsupported", None)):
        raise Unplanned(f"The search cannot check the condition {json.dumps(condition, ensure_ascii=False):.200}")
    if isinstance(given, dict) and given.pop("describe", None):
        unplanned = Descriptive if contract.answer in (AnswerType.CHOICE, AnswerType.TEXT) else Unplanned
        raise unplanned("The model took the question to be about no objects that can be found")
    try:
        query = SearchQuery.read(given)
        _require_faithful(query, given, contract)
    except ValueError as error:
        unplanned = Descriptive if is_descriptive(contract) or contract.answer is AnswerType.CHOICE else Unplanned
        raise unplanned(f"The model's query for the question cannot be used: {error}") from error
    return query


def _require_faithful(query: SearchQuery, given: dict[str, object], contract: Contract) -> None:
    """What code can check of that: the type of the answer, the options, bare nouns, and what was dropped."""
    options, wanted = read_options(contract.question), contract.answer
    alike = {AnswerType.COUNT: (Result.DENSITY, Result.PER_POLYGON, Result.DISTANCE)}.get(wanted, ())
    are_boxes = {wanted, query.answer_type} <= {AnswerType.BOX, AnswerType.BOXES}
    if "result" not in given or not (
        wanted in (query.answer_type, AnswerType.TEXT) or query.result in alike or are_boxes
    ):
        raise ValueError(f"its result is not {contract.wanted}")
    if query.options.keys() != (options.keys() if wanted is AnswerType.CHOICE else set()):
        raise ValueError("its options are not the question's")
    if pasted := next(filter(_RELATION.search, query.objects), None):
        raise ValueError(f'its noun "{pasted}" holds a condition')
    stem = without_format_request(contract.question)
    if dropped := _dropped(without_options(stem) if query.options else stem, query, json.dumps(given).lower()):
        raise ValueError(f"it leaves out the question's {dropped[0]}")


def _dropped(question: str, query: SearchQuery, plan: str) -> list[str]:
    """The lengths, numbers, compass points and colours that the plan lacks."""
    question = _THOUSANDS.sub("", question.lower())
    numbers = set(map(float, _NUMERAL.findall(plan)))

    def has(text: str) -> bool:
        value, unit = Length.read(text)
        is_edge = unit == "px" and bool(query.regions) and value in numbers
        return is_edge or any(
            own.unit == unit and math.isclose(own.value, value, rel_tol=0.01) for own in query.lengths
        )

    return [
        *(length for length in _LENGTH.findall(question) if not has(length)),
        *(number for number in _NUMERAL.findall(_LENGTH.sub("", question)) if float(number) not in numbers),
        *(word for word in _CHECKED_WORD.findall(question) if word not in plan),
    ]
