"""Decides which of the values that a passage mentions is its answer, whatever their type.

A passage may open with its answer and then explain it, or reason and then conclude. Either way it has no answer if
it offers another value beside that one.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from oddgrid.reading import cues, marks
from oddgrid.reading.cues import COPULA, ROUGHLY, pattern
from oddgrid.reading.marks import CONTEXT, Passage

X = "\ue000"  # Stands for each mention, so that the patterns below fit every type of value.

_FILLER = rf"[\s:>#\[\]{{}}'-]*(?:(?:and|or)\s+)?{ROUGHLY}(?:(?:an?|the|option|choice)\s+)?"
_NOTHING_BEFORE = pattern(_FILLER)
_LITTLE_AFTER = pattern(r"(?!.*(?:=|\b(?:is|has|have|does|would|lacks)\b))(?:[\s/]*+[^\s{}\\]++){0,2}[\s\]}]*")
_STATES = pattern(
    rf"(?:{COPULA}|\b(?:see|count(?:ed)?|shows?|contains?|has|have|found|find|get|total|say|option|choice|letter"
    rf"|choose|select|pick|go with)\b|[:有共选项])\s*{ROUGHLY}(?:an?\s+|the\s+)?[\s$]*$"
)
_PREDICATE = pattern(r"(?:\s+[a-z-]+){0,3}?\s+(?:are|is|can|were|in|visible)\b")
_NAMES_ANSWER = pattern(
    rf"(?:\b(?:it|that|this|answer|result|count|option|choice|one)\s*(?:must|should|would|has to)?\s*{COPULA}"
    rf"|\b(?:choose|select|pick|say|go with))\s*(?:also\s+)?{_FILLER}$"
)
_CALLS_IT_RIGHT = pattern(r"\s*(?:is|seems|looks)?\s*(?:also|too|as well|(?:the )?(?:correct|right|best|possible))\b")
_LEADS_TO_TOTAL = pattern(
    r"(?:\b(?:total(?:\s+(?:count|number))?(?:\s+of(?:\s+\w+\s+is)?|\s+is)?|(?:total|altogether|overall),? there (?:are"
    rf"|is)|count\s+is|(?:correct|right|best) (?:option|choice|one)(?: is)?)|共有?)[\s:(]*{ROUGHLY}$"
)
_FOLLOWS_TOTAL = pattern(
    r"(?:\s+[a-z-]+){0,2}\s+(?:in\s+total|in\s+all|altogether)\b|\s*is (?:the )?(?:correct|right|best)\b"
)
_WORKED_OUT = pattern(rf"{X}[^=,;]*(?:=|\bequals|\bmakes|\bgives)\s*{ROUGHLY}$")
_THEREFORE = pattern(r"(?:^|,)\s*(?:and )?(?:so|therefore|thus|hence|that makes|in conclusion)\b|所以|因此")
_IN_A_LIST = pattern(rf"{X}(?:\s*[a-z]+){{0,2}}?[\s,(]*(?:\b(?:or|to)\b|[/&或])\s*(?:[a-z]+\s+){{0,3}}$|{X}\s*$")
_ADDS = pattern(r"\b(?:another|plus|also)\b")
_BREAKS_OFF = pattern(rf"(?!,\s*and\b)(?:{cues.CLAUSE_END.pattern})|:")
_PLACE = pattern(r"\s+(?:(?:are|is) )?(?:visible|present|shown|(?:in|on) (?:the|this) (?:image|picture|photo|scene))")
_SUBJECT = pattern(rf"([a-z]+)\s*(?:{COPULA}|:)\s*{ROUGHLY}$")
_NO_TOPIC = re.compile(
    "an?|the|it|that|this|there|they|which|is|are|was|were|can|and|or|of|in|on|at|by|to|near|more|further|other|here"
)


class Mention(NamedTuple):
    value: Any  # None if it is no exact value, as a bound or a range is not.
    start: int
    end: int


@dataclass(frozen=True)
class _Claim:
    """A mention in its place."""

    value: Any
    masked: str  # The passage, with `X` for every mention.
    at: int

    @functools.cached_property
    def before(self) -> str:
        return self.masked[max(self.at - CONTEXT, 0) : self.at]

    @functools.cached_property
    def after(self) -> str:
        return self.masked[self.at + 1 : self.at + 1 + CONTEXT]

    @property
    def clause_before(self) -> str:
        return cues.CLAUSE_END.split(self.before)[-1]

    @property
    def clause_after(self) -> str:
        return cues.CLAUSE_END.split(self.after)[0]

    @property
    def sentence_before(self) -> str:
        return cues.SENTENCE_END.split(self.before)[-1]

    @property
    def ends_clause(self) -> bool:
        """But for a unit or a noun."""
        return bool(_LITTLE_AFTER.fullmatch(_PLACE.sub("", self.clause_after.partition(":")[0])))

    @property
    def is_bare(self) -> bool:
        return bool(_NOTHING_BEFORE.fullmatch(self.clause_before)) and self.ends_clause

    @property
    def is_stated(self) -> bool:
        """As opposed to a value that only turns up, as in gibberish."""
        is_subject = _NOTHING_BEFORE.fullmatch(self.clause_before) and _PREDICATE.match(self.after)
        is_in_sentence = re.match(rf"\s*[A-Z{X}]", self.sentence_before + X) and re.match(r"[^{}\n]*[.!]", self.after)
        return bool(self.is_bare or _STATES.search(self.before) or is_subject or is_in_sentence)

    @property
    def is_total(self) -> bool:
        return bool(_LEADS_TO_TOTAL.search(self.before) or _FOLLOWS_TOTAL.match(self.after))

    @property
    def is_offered(self) -> bool:
        """Whether it is put forward as the answer, or as a possible one."""
        revises = cues.REVISES.search(self.sentence_before) or _ADDS.search(self.clause_before)
        is_named = _NAMES_ANSWER.search(self.before) or re.search(r"\bthere (?:are|is) $", self.before, re.IGNORECASE)
        is_named = is_named and self.ends_clause
        return bool(revises or is_named or self.is_total or _CALLS_IT_RIGHT.match(self.after))

    @property
    def topic(self) -> str:
        """What it counts or measures, as "ship" in "3 ships" and "area" in "the area is 12"."""
        for match in (_SUBJECT.search(self.clause_before), re.match(r"\s+([A-Za-z]+)", self.clause_after)):
            if match and not _NO_TOPIC.fullmatch(match[1].lower()):
                return _stem(match[1])
        return ""


def settle(passage: Passage, mentions: Iterable[Mention], question: str = "") -> Any:
    """The value that the passage gives as its answer, or None. The mentions are in order, and do not overlap."""
    claims = _claims(passage.text, mentions)
    denied = [claim for claim in claims if cues.is_denied(claim.before, claim.after)]
    live = _about(question, [claim for claim in claims if claim not in denied])
    if not live:
        return None
    first = live[0]
    opens = first.is_bare and not first.masked[: first.at].strip(" :>#[({'-\n")
    if passage.is_opening and (cues.MUSES.match(first.masked) or not first.ends_clause):
        return None
    conclusion = None if opens or passage.is_opening else _conclusion(live)
    chosen = conclusion or first
    if any(claim.value == chosen.value and claim.at > chosen.at for claim in denied):
        return None
    if cues.is_doubted(chosen.before, chosen.after) or cues.retracts(chosen.masked[chosen.at + 1 :]):
        return None
    if conclusion:
        return None if _is_one_of_several(conclusion, live) else conclusion.value
    is_only_marked = passage.is_marked and all(claim.value == first.value for claim in live)
    is_answer = (first.is_stated or is_only_marked) and not marks.declines(first.masked[: first.at])
    return first.value if is_answer and not _has_rival(first, live[1:], opens=opens) else None


def _claims(text: str, mentions: Iterable[Mention]) -> list[_Claim]:
    masked, places, position = "", [], 0
    for mention in mentions:
        masked += text[position : mention.start].replace(X, " ")
        places.append((mention.value, len(masked)))
        masked, position = masked + X, mention.end
    masked += text[position:].replace(X, " ")
    return [_Claim(value, masked, at) for value, at in places]


def _about(question: str, claims: list[_Claim]) -> list[_Claim]:
    """Without those that are plainly about something else, as the cars are in "3 ships and 2 cars"."""
    asked = set(map(_stem, re.findall(r"[A-Za-z]+", question)))
    if not any(claim.topic in asked for claim in claims):
        return claims
    return [
        claim
        for claim in claims
        if claim.topic in asked or not claim.topic or claim.is_total or cues.REVISES.search(claim.sentence_before)
    ]


def _stem(word: str) -> str:
    return word.lower().removesuffix("s")


def _conclusion(claims: Sequence[_Claim]) -> _Claim | None:
    """The last total, or else a last value that ends a calculation, follows "so", or has a line of its own."""
    if totals := [claim for claim in claims if claim.is_total]:
        return totals[-1]
    last = claims[-1]
    is_alone = X not in last.sentence_before or (re.search(rf"{COPULA}\s*$", last.before) and last.ends_clause)
    follows_so = (so := _THEREFORE.search(last.sentence_before)) and (
        is_alone or X not in last.sentence_before[so.end() :]
    )
    has_line = last.is_bare and last.before.rstrip(" ").endswith("\n") and not last.after.strip(" .\n")
    is_listed = any(claim.is_bare and claim.value != last.value for claim in claims)
    return last if _WORKED_OUT.search(last.sentence_before) or follows_so or (has_line and not is_listed) else None


def _is_one_of_several(conclusion: _Claim, claims: Sequence[_Claim]) -> bool:
    earlier = [claim for claim in claims if claim.at < conclusion.at]
    if earlier and earlier[-1].value != conclusion.value and _IN_A_LIST.search(conclusion.before):
        return True
    if any(claim.is_total and claim.value != conclusion.value for claim in earlier):
        return True
    return _has_rival(conclusion, claims[len(earlier) + 1 :], opens=True)


def _has_rival(answer: _Claim, later: Sequence[_Claim], *, opens: bool) -> bool:
    """After an answer that `opens` the passage by itself, another statement is part of the explanation."""
    others = [claim for claim in later if claim.value != answer.value]
    has_nouns = all(re.match(r"\s+[A-Za-z]", claim.after) for claim in others)
    parts = [getattr(claim.value, "value", claim.value) for claim in (answer, *others)]
    if len(others) > 1 and has_nouns and all(isinstance(part, int) for part in parts) and sum(parts[1:]) == parts[0]:
        return any(cues.REVISES.search(claim.sentence_before) for claim in others)  # It lists the parts of its count.
    for claim in others:
        between = answer.masked[answer.at + 1 : claim.at]
        is_new_statement = not opens and cues.SENTENCE_END.search(between) and _STATES.search(claim.before)
        if claim.is_bare or claim.is_offered or is_new_statement or not _BREAKS_OFF.search(between):
            return True
    return False
