"""Reads a contract from a question's wording. No model and no task label is consulted."""

import re

from map_agent.agent.contract import AnswerType, Contract, Situation
from map_agent.imagery import views
from map_agent.imagery.geometry import Rect, Size

NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
COORDINATES = re.compile(rf"\[\s*{NUMBER}(?:\s*,\s*{NUMBER})+\s*\]")
OPTION = re.compile(r"^[ \t]*\(?([A-H])[.:)][ \t]*(\S.*)$", re.MULTILINE)


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{pattern})\b", re.IGNORECASE)


_SEVERAL = _words(
    r"(?:find|detect|locate|list|identify|mark|box|retrieve|return|output|give|show)\s+(?:me\s+)?(?:all|every|each)"
    r"|(?:bounding\s+)?boxes|locations|positions|where\s+are"
)
_COUNT = _words(r"how\s+many|count|counts|number\s+of|numerals?|integer|(?:a|single|one)\s+number")
_BOX = _words(r"box|bbox|hbb|obb|locate|find|where\s+is|segment|outline|location|coordinates|x1|x_?min")
_ORIENTED = _words(r"oriented|rotated\s+(?:bounding\s+)?box(?:es)?|obbs?|(?:four|4)\s+(?:corners?|vertices)|x4")
_UPRIGHT = _words(r"(?:horizontal|axis-aligned|upright)\s+(?:bounding\s+)?box(?:es)?|hbbs?")
_DIFFERENCE = _words(r"difference|how\s+many\s+(?:more|fewer)|differ")
_LAYOUT = _words(
    r"nearest|closest|farthest|furthest|distribut\w+|arrange\w+|concentrated|densest|layout|(?:holds?|has|contains?)\s+the\s+(?:most|fewest)"
)
_DIRECTION = _words(r"direction|relative\s+to|relative\s+position|with\s+respect\s+to")
_SCENE = _words(
    r"(?:whole|entire|full)\s+(?:image|scene|picture)|in\s+(?:the|this)\s+(?:image|scene|picture)|in\s+total|altogether"
)
_PLACE = _words(
    r"(?:left|right|top|bottom|upper|lower|north\w*|south\w*|east\w*|west\w*|central)[\s-]+(?:of|half|side|part|corner|quarter|quadrant|area)"
    r"|above|below|near|beside|next\s+to|adjacent\s+to|along|around|between"
    r"|(?:in|on|at|inside|within)\s+the\s+(?!image|scene|picture|whole|entire|full|form)\w+"
)
_REGION = _words(r"region|area|rectangle|zone|inside|within|in(?=\s*\[)")
_ANCHOR = _words(
    r"(?:nearest|closest|farthest|furthest|next|adjacent)\s+(?:to|from)|near|(?:left|right|north|south|east|west)\s+of"
)
_CORNERS = _words(r"corners?|(?:top|upper)[\s-]+left|rectangle|from\s*(?=\[)")
_SUBTYPE = _words(r"model|sub-?types?|variant|sub-?category|sub-?class|fine-grained|specific\s+type")
_PART = _words(
    r"wings?|engines?|bow|stern|cab|cabin|tail|nose|fuselage|deck|hull|trailer|rotors?|wheels?|windshield|bridge\s+of"
)

# A sentence that is made of these words alone is about the form of the answer, and not about the image.
_FORMAT_VERB = _words(r"answer|reply|respond|give|return|output|provide|write|use|format|report|express|select|choose")
_FORMAT_WORD = _words(
    r"a|an|the|your|its?|them|their|one|single|each|only|just|final|correct|best|exactly|please|must|should|be|is"
    r"|with|as|in|of|or|and|for|from|using|like|such|e|g|no|not|non|without|more|other|any|this|following|above|below"
    r"|forms?|results?|options?|choices?|letters?|numbers?|numerals?|arabic|integers?|digits?|negative|whole|values?"
    r"|lists?|json|box|boxes|bbox|bounding|oriented|rotated|horizontal|upright|axis|aligned|hbbs?|obbs?|four|eight"
    r"|corners?|vertices|coordinates?|pixels?|clockwise|order|text|words|explanation|[xy]_?(?:[0-9]|min|max)?|[0-9]+|[b-d]"
)


def _is_format_request(sentence: str) -> bool:
    others = _FORMAT_WORD.sub("", _FORMAT_VERB.sub("", sentence))
    return bool(_FORMAT_VERB.search(sentence)) and not re.search(r"\w", others) and not COORDINATES.search(sentence)


def without_format_request(question: str) -> str:
    """Drops sentences that only say how to write the answer. The first is always kept, and so are options."""
    lines: list[str] = []
    for line in question.strip().splitlines():
        sentences = [line] if OPTION.match(line) else re.split(r"(?<=[.?!])\s+", line)
        kept = [
            sentence
            for index, sentence in enumerate(sentences)
            if not (lines or index) or not _is_format_request(sentence)
        ]
        lines += [" ".join(kept)] if kept else []
    return "\n".join(lines)


def coordinates(listing: str) -> list[float]:
    """The values of one match of `COORDINATES`."""
    return [float(value) for value in listing[1:-1].split(",")]


def read_contract(question: str, size: Size) -> Contract:
    """Never fails: wording that matches no rule gets the default, one or two proposed windows."""
    letters = "".join(match[1] for match in OPTION.finditer(question))
    stem = OPTION.sub("", without_format_request(question)) if len(letters) > 1 else without_format_request(question)
    answer = _answer_type(question, stem, letters)
    situation, given = _situation(stem, answer, _geometry(question, size))
    names_part = bool(_PART.search(stem))
    return Contract(
        question,
        size,
        answer,
        situation,
        given,
        oriented=bool(_ORIENTED.search(question)) and not _UPRIGHT.search(question),
        fine=names_part or (answer is AnswerType.CHOICE and bool(_SUBTYPE.search(stem))),
        names_part=names_part,
        letters=letters if answer is AnswerType.CHOICE else "ABCD",
    )


def _answer_type(question: str, stem: str, letters: str) -> AnswerType:
    if len(letters) > 1:
        return AnswerType.CHOICE
    # "How many ships are in the boxes [..] and [..]" names boxes without asking for them.
    if _SEVERAL.search(question) and not re.search(r"\bhow\s+many\b|\bnumber\s+of\b", stem, re.IGNORECASE):
        return AnswerType.BOXES
    # "Give [x1,y1,x2,y2] as integers" asks for no count.
    if _COUNT.search(stem) or (_COUNT.search(question) and not _BOX.search(question)):
        return AnswerType.COUNT
    return AnswerType.BOX if _BOX.search(question) else AnswerType.TEXT


def _geometry(question: str, size: Size) -> tuple[Rect, ...]:
    lists = [values for match in COORDINATES.finditer(question) if len(values := coordinates(match[0])) % 2 == 0]
    if len(lists) % 2 == 0 and all(len(values) == 2 for values in lists) and _CORNERS.search(question):
        lists = [first + second for first, second in zip(lists[::2], lists[1::2], strict=True)]
    rects = []
    for values in lists:
        rect = Rect.around([min(max(value, 0), size[index % 2]) for index, value in enumerate(values)])
        rects.append(rect if rect.area else views.window(rect.centre, size).footprint(size))
    return tuple(rects)


def _situation(stem: str, answer: AnswerType, given: tuple[Rect, ...]) -> tuple[Situation, tuple[Rect, ...]]:
    pair = given if len(given) == 2 else ()
    if answer is AnswerType.COUNT and _DIFFERENCE.search(stem):
        return Situation.DIFFERENCE, pair
    if answer in (AnswerType.CHOICE, AnswerType.TEXT):
        if _LAYOUT.search(stem):
            return Situation.LAYOUT, given
        if _DIRECTION.search(stem):
            return Situation.DIRECTION, pair
        if len(given) == 1:
            return Situation.TARGET, given
    elif len(given) == 1:
        # "The ship nearest to the pier in [..]" gives a landmark, whose view need not show the answer.
        if _ANCHOR.search(stem.partition("[")[0]):
            return Situation.OTHER, ()
        return Situation.REGION if _REGION.search(stem) else Situation.TARGET, given
    elif answer in (AnswerType.COUNT, AnswerType.BOXES) and not given:
        if _PLACE.search(stem):
            return Situation.PLACE, ()
        if answer is AnswerType.BOXES or _SCENE.search(stem):
            return Situation.SCENE, ()
    return Situation.OTHER, given
