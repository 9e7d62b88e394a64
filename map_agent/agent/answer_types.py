"""Tells what kind of answer a question wants, but only where its wording leaves no doubt.

Any other question is free text, which is always safe: the user's words go to the model, and its words come back.
"""

import re

from map_agent.agent.contract import AnswerType


def words(pattern: str) -> re.Pattern[str]:
    """Whole words, in any case. A space in the pattern matches any white space."""
    return re.compile(r"\b(?:{})\b".format(pattern.replace(" ", r"\s+")), re.IGNORECASE)


_CLAUSE = r"(?:^|(?<=[.,:;?!\n]))\s*(?:(?:please|now|then|can you|could you)\s+)*"
_DETERMINERS = r"(?:(?:me|all|every|each|of|the|only|an?|one|single|this|that|these|those|any)\s+)*"
# Verbs that can only ask for a place, and those that can also ask for a fact, as in "find the colour of the roof".
_POINTING = "locate|detect|mark|outline|box|segment|highlight|circle|pinpoint|ground|delineate"
_SEEKING = r"find|retrieve|where\s+(?:is|are)"
_IMPERATIVE = re.compile(rf"{_CLAUSE}(?:({_POINTING})|{_SEEKING})\s+({_DETERMINERS})([^.?\n]+)", re.IGNORECASE)
_COUNTING = re.compile(rf"{_CLAUSE}(?:count|tally)\s|\bhow\s+many\b", re.IGNORECASE)
_NUMBER_OF = re.compile(
    rf"(?:{_CLAUSE}|\b(?:the|their|total|exact|absolute)\s+)(?:numbers?|counts?)\s+of\s+([^.?\n]+)", re.IGNORECASE
)
_ASKS_FOR_FACT = words("out|whether|if|what|which|how|why|who")
_OTHER_QUESTION = re.compile(
    rf"{_CLAUSE}(?:is|are|does|do|did|has|why|who|which|describe|explain|tell)\b", re.IGNORECASE
)
_ENDS_NOUN = words(
    r"of|in|on|at|to|by|near|with|without|inside|within|outside|along|around|between|beside|behind|above|below|under"
    r"|from|for|as|and|that|which|whose|are|is|next|nearest|closest|farthest|furthest|left|right|north|south|east|west"
    r"|visible|present|here|there|please|only|now|\w+er than"
    r"|(?!building|crossing|opening|clearing|landing|dwelling|parking)\w{3,}ing|\w{3,}[^e\W]ed"
)
_PLURAL = re.compile(
    r"\w*[^\Wsui]s|taxis|people|men|women|children|cattle|aircraft|watercraft|sheep|fish", re.IGNORECASE
)

_BOXES_FORM = words(
    r"(?:bounding |of |oriented |rotated |horizontal |give |their |as |with )boxes|bboxes|[ho]bbs|(?:locations"
    r"|positions|coordinates) of (?:all|every|each)"
)
_BOX_FORM = words(
    r"(?:bounding|one|single|oriented|rotated|horizontal) box|(?:with|as|give) (?:a|its) box|bbox|hbb|obb|x1"
    r"|x_?min|(?:location|coordinates) of"
)
_COUNT_FORM = words(
    r"numerals?|(?:an|one|single|negative) integer|(?:with|give|as|return|output)(?: only| just)? (?:a"
    r"|one)(?: single| whole)? number|count difference"
)
_ABOUT_A_THING = re.compile(
    rf"{_CLAUSE}(?:what|which)\s+(?!(?:is|are)\s+(?:the|its|their)\s+(?:\w+\s+)?(?:b?box|location|coordinates))", re.I
)
_GIVEN_BOX = re.compile(r"\b(?:bounding\s+)?b?box(?:es)?\s*(?=\[\s*[-0-9])", re.IGNORECASE)
_NO_OBJECT = words(
    "distance|size|area|colou?r|type|cover|use|photo|picture|image|scene|height|length|width|name|difference"
)
_EVERY = words("all|every|each")


def answer_type(question: str, stem: str) -> AnswerType:
    """The answer type of a question that has no options.

    `stem` is the question without the sentences that only say how to write the answer.
    """
    number_of = _NUMBER_OF.search(stem)
    counts = _COUNTING.search(stem) or (
        number_of and _is_plural(number_of[1]) and not number_of[1].lower().startswith("the ")
    )
    is_mixed = _OTHER_QUESTION.search(stem) or len(re.findall(r"\?|\band\s+(?:what|which|how|where)\b", stem)) > 1
    if counts and not is_mixed:
        return AnswerType.COUNT
    pointing = _pointing(stem)
    # A box may be what a question is about, as in "What colour is the car in the bounding box [...]?"
    request = question.replace(stem, "") if _ABOUT_A_THING.search(stem) else _GIVEN_BOX.sub("", question)
    if _BOXES_FORM.search(request):
        return AnswerType.BOXES
    if _BOX_FORM.search(request) and not is_mixed:
        return pointing or (AnswerType.BOXES if _EVERY.search(stem) else AnswerType.BOX)
    if _COUNT_FORM.search(question):
        return AnswerType.COUNT
    return pointing if pointing and not is_mixed else AnswerType.TEXT


def _pointing(stem: str) -> AnswerType | None:
    """One box or several, by whether the thing to point at is plural."""
    if not (match := _IMPERATIVE.search(stem)):
        return None
    only_points, determiners, phrase = match.groups()
    if _EVERY.search(determiners):
        return AnswerType.BOXES
    rest = phrase[len(_noun(phrase)) :].strip().lower()
    is_fact = re.match(r"(?:of|between)\b|\w+ing(?: to)?$", rest) or _NO_OBJECT.search(_noun(phrase))
    if _ASKS_FOR_FACT.match(phrase) or (is_fact and not only_points):
        return None
    return AnswerType.BOXES if _is_plural(phrase) else AnswerType.BOX


def _noun(phrase: str) -> str:
    """The words up to the head noun, as "parked cars" of "parked cars near the pier"."""
    first = re.match(r"\s*\S*", phrase)
    end = _ENDS_NOUN.search(phrase, first.end() if first else 0)
    return re.split(r"[\[(,]", phrase[: end.start()] if end else phrase)[0]


def _is_plural(phrase: str) -> bool:
    return any(_PLURAL.fullmatch(word) for word in _noun(phrase).split()[-1:])
