"""Reads a contract from a question's wording. Where that is in doubt, the model gets the words as they are."""

import re

from map_agent.agent.answer_types import answer_type, words
from map_agent.agent.contract import AnswerType, Contract, Situation
from map_agent.imagery import views
from map_agent.imagery.geometry import Rect, Size
from oddgrid.reading.options import OPTION, on_own_lines, read_options, without_options

NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
COORDINATES = re.compile(rf"\[\s*{NUMBER}(?:\s*,\s*{NUMBER})+\s*\]")

_ORIENTED = words(r"oriented|rotated\s+(?:bounding\s+)?box(?:es)?|obbs?|(?:four|4)\s+(?:corners?|vertices)|x4")
_UPRIGHT = words(r"(?:horizontal|axis-aligned|upright)\s+(?:bounding\s+)?box(?:es)?|hbbs?")
_DIFFERENCE = words(
    r"difference(?!\s+in\s+(?!(?:the\s+)?(?:number|count)))|how\s+many\s+(?:more|fewer)|(?:numbers?|counts?)\b[^.?]*\sdiffers?"
    r"(?!\s+in\s+[a-z]+\b(?<!region))|by\s+how\s+(?:many|much)"
)
_LAYOUT = words(
    r"nearest|closest|farthest|furthest|distribut\w+|arrange\w+|concentrated|densest|layout|(?:holds?|has|contains?)\s+the\s+(?:most|fewest)"
)
_DIRECTION = words(r"direction|relative\s+to|relative\s+position|with\s+respect\s+to")
_PLACE = words(
    r"(?:left|right|top|bottom|upper|lower|north\w*|south\w*|east\w*|west\w*|central)[\s-]+(?:of|half|side|part|corner|quarter|quadrant|area)"
    r"|above|below|near|beside|next\s+to|adjacent\s+to|along|around|between"
)
SOMEWHERE = words(r"(?:in|on|at|inside|within) the (?!image|scene|picture|whole|entire|full|form)\w+")
_REGION = words(r"region|area|rectangle|zone|inside|within|in(?=\s*\[)")
_ANCHOR = words(
    r"(?:nearest|closest|farthest|furthest|next|adjacent)\s+(?:to|from)|near|(?:left|right|north|south|east|west)\s+of"
)
# What shows that the objects themselves are in the place, as in "How many cars near a tree are inside [".
_ARE_IN = re.compile(r"(?:\b(?:are|is|lie|there)|,)\s+(?:in|inside|within)\s+(?:\w+\s+){0,2}$", re.IGNORECASE)
_PLACES_ALONE = re.compile(r"^\(?A[.:)]\s*\[", re.MULTILINE)  # Regions A and B, and not options.
_EXCLUDING = re.compile(
    r"(?:\b(?:outside|out|beyond|except|exclud\w+|besides|other than|apart from|ignor\w+|without|not)|n't)\s+"
    r"(?:(?:of|for|those|ones|any|that|which|are|located|in|inside|within|the|this|given|bounding|region|area|rectangle"
    r"|zone|box)\s+)*\[|\brest of the (?:image|scene)\b"
    r"|\b(?:outside|beyond)\b(?!\s+(?:of\s+)?(?:the|an?|their)\s+(?!given|region|area|rectangle|zone|box|bounding)\w)",
    re.IGNORECASE,
)
# What stands before a place that is only a landmark, as in "north of the region [" and "within 50 m of [".
_BESIDE = re.compile(
    r"\b(?:(?:left|right|north\w*|south\w*|east\w*|west\w*|m|km|meters|metres|pixels|px|edges?|border)\s+of|away\s+from"
    r"|(?:next|adjacent|close|nearest|closest)\s+to|f[au]rthest\s+from|near|around|above|below|beside|behind|surrounding"
    r"|bordering)\s+(?:(?:the|this|that|given|bounding|region|area|rectangle|zone|box)\s+)*\[[^\],]+,[^\],]+,",
    re.IGNORECASE,
)
_CORNERS = words(r"corners?|(?:top|upper)[\s-]+left|rectangle|(?:from|between)\s*(?=\[)")
_SUBTYPE = words(r"model|sub-?types?|variant|sub-?category|sub-?class|fine-grained|specific\s+type")
_PART = words(
    r"wings?|engines?|bow|stern|cab|cabin|tail|nose|fuselage|deck|hull|trailer|rotors?|wheels?|windshield|bridge\s+of"
)

# A sentence that is made of these words alone is about the form of the answer, and not about the image.
_FORMAT_VERB = words(r"answer|reply|respond|give|return|output|provide|write|use|format|report|express|select|choose")
_FORMAT_WORD = words(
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


def read_contract(question: str, size: Size, answer: AnswerType | None = None) -> Contract:
    """`answer` is the answer's type, where the caller knows it. Wording that matches no rule asks for free text.

    Raises `ValueError` for more options than there are letters.
    """
    question = on_own_lines(question) if answer in (None, AnswerType.CHOICE) else question
    letters = "".join(read_options(question)) if answer in (None, AnswerType.CHOICE) else ""
    if answer is None and answer_type(question, question) is AnswerType.COUNT and _PLACES_ALONE.search(question):
        letters = ""
    stem = without_options(without_format_request(question)) if letters else without_format_request(question)
    answer = answer or (AnswerType.CHOICE if letters else answer_type(question, stem))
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
        letters=letters or "ABCD",
    )


def outside_image(question: str, size: Size) -> list[str]:
    """The lists of coordinates in the question that lie wholly outside the image."""
    lists = {match[0]: coordinates(match[0]) for match in COORDINATES.finditer(question)}
    seen = {text: Rect.around(values).clip(Rect.of(size)) for text, values in lists.items() if len(values) % 2 == 0}
    return [text for text, rect in seen.items() if min(rect.width, rect.height) < 0]


def _geometry(question: str, size: Size) -> tuple[Rect, ...]:
    if outside_image(question, size):
        return ()
    lists = [values for match in COORDINATES.finditer(question) if len(values := coordinates(match[0])) % 2 == 0]
    if len(lists) % 2 == 0 and all(len(values) == 2 for values in lists) and _CORNERS.search(question):
        lists = [first + second for first, second in zip(lists[::2], lists[1::2], strict=True)]
    rects = []
    for values in lists:
        rect = Rect.around([min(max(value, 0), size[index % 2]) for index, value in enumerate(values)])
        rects.append(rect if rect.area else views.window(rect.centre, size).footprint(size))
    return tuple(rects)


def _situation(stem: str, answer: AnswerType, given: tuple[Rect, ...]) -> tuple[Situation, tuple[Rect, ...]]:
    if given and (_EXCLUDING.search(stem) or (len(given) == 1 and _BESIDE.search(stem))):
        # What is asked about is not in the given place, so a view of that place would answer another question.
        return Situation.SCENE if answer in (AnswerType.COUNT, AnswerType.BOXES) else Situation.OTHER, ()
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
        before = stem.partition("[")[0]
        if _ANCHOR.search(before) and not _ARE_IN.search(before):
            return Situation.OTHER, ()
        return Situation.REGION if _REGION.search(stem) else Situation.TARGET, given
    elif answer in (AnswerType.COUNT, AnswerType.BOXES) and not given:
        # "At the airport" may well be the whole scene, and a count from one or two windows would then be too low.
        is_narrow = _PLACE.search(stem) or (answer is AnswerType.BOXES and SOMEWHERE.search(stem))
        return Situation.PLACE if is_narrow else Situation.SCENE, ()
    return Situation.OTHER, given
