"""Decides which of the values that a passage mentions is its answer, whatever their type.

A passage may open with its answer and then explain it, or reason and then conclude. Either way it has no answer if
it offers another value beside that one.
"""

import functools
import itertools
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
    rf"(?:{COPULA}|\b(?:see|count(?:ed)?|shows?|contains?|has|have|found|find|get|total|gives us|say"
    rf"|option|choice|letter|choose|select|pick|go with)\b|[:有共选项])\s*{ROUGHLY}(?:an?\s+|the\s+)?[\s$]*$"
)
_PREDICATE = pattern(r"(?:\s+[a-z-]+){0,3}?\s+(?:are|is|can|were|in|visible)\b")
_NAMES_ANSWER = pattern(
    rf"(?:\b(?:it|that|this|answer|result|count|option|choice|one)\s*(?:must|should|would|has to)?\s*{COPULA}"
    rf"|\b(?:choose|select|pick|say|go with|lean towards?))\s*(?:also\s+)?{_FILLER}$"
)
_CALLS_IT_RIGHT = pattern(
    r" *(?:is|seems|looks|[:-])? *(?:also|too\b(?! \w)|as well|yes|likely(?! \w)|if|fits|works"
    r"|(?:the )?(?:correct|right|best|better|possible))\b"
)
_LEADS_TO_TOTAL = pattern(
    r"(?:\b(?:total(?:\s+(?:count|number))?(?:\s+of(?:\s+\w+\s+is)?|\s+is)?|count\s+is"
    r"|(?:total|altogether|overall|conclusion)\W+there (?:are|is)"
    rf"|(?:correct|right|best) (?:option|choice|one)(?: is)?)|共有?)[\s:(]*{ROUGHLY}$"
)
_FOLLOWS_TOTAL = pattern(
    r"(?:\s+[a-z-]+){0,2}\s+(?:in\s+total|in\s+all|altogether)\b|\s*is (?:the )?(?:correct|right|best)\b"
)
_WORKED_OUT = pattern(rf"{X}[^=,;]*(?:=|\bequals|\bmakes|\bgives)\s*{ROUGHLY}$")
_CHECKS = pattern(rf"{X}(?:[ ,(]+(?:because|since)|\W+check)\b[^,.]*$")
_LAST_STEP = pattern(r"=.*\n+[a-z] = $")
_THEREFORE = pattern(
    r"(?:^|,)\s*(?:and )?(?:so|therefore|thus|hence|(?:that|which) (?:makes|gives)|making|in conclusion)\b|所以|因此"
)
_IN_A_LIST = pattern(rf"{X}(?:\s*[a-z]+){{0,2}}?[\s,(]*(?:\b(?:or|to)\b|[/&或])\s*(?:[a-z]+\s+){{0,3}}$|{X}\s*$")
_ADDS = pattern(r"\b(?:another|plus|also)\b")
_BREAKS_OFF = pattern(rf"(?!,\s*and\b)(?:{cues.CLAUSE_END.pattern})|:")
_PLACE = pattern(r"\s+(?:(?:are|is) )?(?:visible|present|shown|(?:in|on) (?:the|this) (?:image|picture|photo|scene))")
_PART_OF_IMAGE = pattern(r"\b(?:left|right|top|bottom|upper|lower|corner|side|row|\w+ground|so far|first|here)\b")
_SUBJECT = pattern(
    rf"(?<!{X})\b(?!(?:number|count|total|value|measure) of)([a-z]+)"
    rf"(?: (?:of|in|for|with) (?:(?!\b(?:is|are|was)\b)[^:=])*?)?\s*(?:{COPULA}|:)\s*{ROUGHLY}(?:in )?$"
)
_OWNER = pattern(r"\bof the ([a-z]+) is $")
_NO_TOPIC = re.compile(
    "an?|the|it|that|this|there|they|which|is|are|was|were|can|and|or|of|in|on|at|by|to|near|more|further|other|here"
    "|with|for|from|but|number|count|answer|result|too|also|instead"
)
_MEASURES = {"area", "perimeter", "volume", "circumference", "diameter", "radiu"}  # As stems.
_ASIDE = pattern(rf"\b(?:in|on|at|by|of|to|for|from|with|near|than|per|each|all|both|between|{X} and)\s+{ROUGHLY}$")
_GOES_WITH = pattern(r"[ ,/&]*(?:(?:and|or)\s+)?")
_REST_OF_LIST = pattern(rf"^(?:,\s*{X})*(?:,?\s*(?:and|or)\s+{X}\)?|\))(?=\s+(?:are|do)(?:n't)?\b)")
_START_OF_LIST = pattern(rf"(?:{X},\s*)+(?:n?or\s+)?$")
_ENDS_IN_OR = pattern(rf"(?:,\s*{X})*,?\s*n?or\s+{X}")


class Mention(NamedTuple):
    value: Any  # None if it is no exact value, as a bound or a range is not.
    start: int
    end: int
    is_indirect: bool = False  # It gives an option's words without its letter.


@dataclass(frozen=True)
class _Claim:
    """A mention in its place."""

    value: Any
    masked: str  # The passage, with `X` for every mention.
    at: int
    is_indirect: bool

    def agrees(self, other: "_Claim") -> bool:
        if hasattr(self.value, "agrees") and other.value is not None:
            return self.value.agrees(other.value)
        return self.value == other.value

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
    def is_denied(self) -> bool:
        """Also as one of a list, as in "not A, B or C" and "A, B and C are wrong"."""
        is_listed = self.before.endswith("or ") or _ENDS_IN_OR.match(self.after)
        before = _START_OF_LIST.sub("", self.before) if is_listed else self.before
        return cues.is_denied(before, _REST_OF_LIST.sub("", self.after))

    @property
    def is_total(self) -> bool:
        return bool(_LEADS_TO_TOTAL.search(self.before) or _FOLLOWS_TOTAL.match(self.after))

    @property
    def is_offered(self) -> bool:
        """Whether it is put forward as the answer, or as a possible one."""
        sentence = re.sub(f"{X},? or ", "", self.sentence_before) if self.is_indirect else self.sentence_before
        revises = cues.REVISES.search(sentence) or _ADDS.search(self.clause_before)
        naming = _NAMES_ANSWER.search(self.before) or re.search(r"\bthere (?:are|is) $", self.before, re.IGNORECASE)
        is_named = naming and self.ends_clause
        is_allowed = cues.ALLOWS.search(self.clause_before + X + self.clause_after) or _CALLS_IT_RIGHT.match(self.after)
        return bool(revises or is_named or is_allowed or self.is_total)

    @functools.cached_property
    def subject(self) -> str:
        """As "area" in "the area of the lot is 12"."""
        match = _SUBJECT.search(self.clause_before)
        return _stem(match[1]) if match and not _NO_TOPIC.fullmatch(match[1].lower()) else ""

    @functools.cached_property
    def topics(self) -> set[str]:
        """What it measures or counts: its subject, or else "red" and "ship" in "3 red ships are moored"."""
        words = re.findall(r"[a-z]+", re.split(r"[^a-z ]", self.clause_after.lower())[0])[:2]
        nouns = itertools.takewhile(lambda word: not _NO_TOPIC.fullmatch(word), words)
        return {self.subject} if self.subject else set() if "ones" in words else set(map(_stem, nouns))

    @property
    def owner(self) -> str:
        """As "lot" in "the area of the lot is 12"."""
        return _stem(match[1]) if (match := _OWNER.search(self.before)) else ""


def settle(passage: Passage, mentions: Iterable[Mention], question: str = "") -> Any:
    """The value that the passage gives as its answer, or None. The mentions are in order, and do not overlap."""
    claims, asked = _claims(passage.text, mentions), _stems(question)
    denied = [claim for claim in claims if claim.is_denied]
    live = _about(asked, [claim for claim in claims if claim not in denied])
    if not live:
        return None
    first = live[0]
    opens = first.is_bare and not first.masked[: first.at].strip(" :>#[({'-\n")
    if passage.is_opening and not _can_open(first):
        return None
    conclusion = None if opens or passage.is_opening else _conclusion(live)
    chosen = conclusion or first
    if any(claim.value == chosen.value and claim.at > chosen.at for claim in denied):
        return None
    if cues.is_doubted(chosen.before, chosen.after) or cues.retracts(chosen.masked[chosen.at + 1 :]):
        return None
    if conclusion:
        return None if _is_one_of_several(conclusion, live, asked) else conclusion.value
    is_only_marked = passage.is_marked and all(map(first.agrees, live))
    is_answer = (first.is_stated or is_only_marked) and not marks.declines(first.masked[: first.at])
    return first.value if is_answer and not _has_rival(first, live[1:], asked, opens=opens) else None


def is_rivalled(text: str, mentions: Iterable[Mention], question: str = "") -> bool:
    """Whether a text that opens with a marked answer goes on to offer another."""
    answer, *later = _claims(text, mentions)
    asked = _stems(question)
    later = [claim for claim in later if not claim.is_denied and _may_be_about(asked, claim)]
    return _has_rival(answer, later, asked, opens=True)


def _claims(text: str, mentions: Iterable[Mention]) -> list[_Claim]:
    masked, places, position = "", [], 0
    for mention in mentions:
        masked += text[position : mention.start].replace(X, " ")
        places.append((mention, len(masked)))
        masked, position = masked + X, mention.end
    masked += text[position:].replace(X, " ")
    return [_Claim(mention.value, masked, at, mention.is_indirect) for mention, at in places]


def _about(asked: set[str], claims: list[_Claim]) -> list[_Claim]:
    """Without those that are about something else, as in "3 ships and 2 cars" and "in 2020, the count was 3"."""
    if asked & _MEASURES:
        claims = [claim for claim in claims if claim.subject not in _MEASURES - asked]
    if any(claim.owner in asked for claim in claims):
        claims = [claim for claim in claims if not claim.owner or claim.owner in asked]
    if not any(claim.topics & asked for claim in claims):
        return claims
    claims = [claim for claim in claims if _may_be_about(asked, claim)]
    named = next((index for index, claim in enumerate(claims) if claim.subject in asked), 0)
    is_total = "number of" in claims[named].clause_before.lower()
    has_answered = any(
        one.is_bare or one.is_offered or (_STATES.search(one.before) and not is_total) for one in claims[:named]
    )
    return claims if has_answered else claims[named:]


def _may_be_about(asked: set[str], claim: _Claim) -> bool:
    is_total = claim.is_total and not claim.before.endswith("of ")  # Not "a total of 40 containers".
    is_offered = cues.REVISES.search(claim.sentence_before) or cues.ALLOWS.search(claim.clause_before)
    return bool(not asked or not claim.topics or claim.topics & asked or is_total or is_offered)


def _can_open(claim: _Claim) -> bool:
    """Whether it answers a reply that was cut off, and is not a step in its reasoning or a count of one part."""
    is_whole = not cues.SENTENCE_END.search(claim.masked[: claim.at]) and not _PART_OF_IMAGE.search(claim.clause_after)
    return not cues.MUSES.match(claim.masked) and (claim.ends_clause or (is_whole and claim.is_stated))


def _stem(word: str) -> str:
    return word.lower().removesuffix("s")


def _stems(text: str) -> set[str]:
    return set(map(_stem, re.findall(r"[A-Za-z]+", text)))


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
    is_solved = _LAST_STEP.search(last.before) and all(claim.subject != last.subject for claim in claims[:-1])
    is_worked_out = _WORKED_OUT.search(last.sentence_before) and not _CHECKS.search(last.before)
    return last if is_solved or is_worked_out or follows_so or (has_line and not is_listed) else None


def _is_one_of_several(conclusion: _Claim, claims: Sequence[_Claim], asked: set[str]) -> bool:
    earlier = [claim for claim in claims if claim.at < conclusion.at]
    if earlier and not earlier[-1].agrees(conclusion) and _IN_A_LIST.search(conclusion.before):
        return True
    if any(claim.is_total and claim.value != conclusion.value for claim in earlier):
        return True
    return _has_rival(conclusion, claims[len(earlier) + 1 :], asked, opens=True)


def _has_rival(answer: _Claim, later: Sequence[_Claim], asked: set[str], *, opens: bool) -> bool:
    """Any other value is a rival unless it explains the answer. That is likelier if the answer `opens` the passage."""
    others = [claim for claim in later if not claim.agrees(answer)]
    has_nouns = all(re.match(r"\s+[A-Za-z]", claim.after) for claim in others)
    parts = [getattr(claim.value, "value", claim.value) for claim in (answer, *others)]
    if len(others) > 1 and has_nouns and all(isinstance(part, int) for part in parts) and sum(parts[1:]) == parts[0]:
        return any(cues.REVISES.search(claim.sentence_before) for claim in others)  # It lists the parts of its count.
    repeated_at = max((claim.at for claim in later if claim.agrees(answer)), default=0)
    for claim in others:
        between = answer.masked[answer.at + 1 : claim.at]
        if claim.is_offered:
            return True
        if _BREAKS_OFF.search(between) and _is_worked_through(claim, answer, asked):
            continue
        if claim.is_bare or _GOES_WITH.fullmatch(between):
            return True
        if claim.is_indirect and not answer.is_indirect and not (_STATES.search(claim.before) and claim.ends_clause):
            continue
        is_new_statement = not opens and cues.SENTENCE_END.search(between) and _STATES.search(claim.before)
        is_explanation = claim.at < repeated_at or _explains(claim, answer, asked)
        if is_new_statement or not _BREAKS_OFF.search(between) or not is_explanation:
            return True
    return False


def _is_worked_through(claim: _Claim, answer: _Claim, asked: set[str]) -> bool:
    """Whether it is an option with a comment, as in "C: has wheels", or a term of some other equation."""
    if isinstance(claim.value, str):
        return bool(re.match(r"\s*[:\u2013\u2014-] +[A-Za-z]", claim.after))
    is_in_equation = "=" in claim.sentence_before + cues.SENTENCE_END.split(claim.after)[0]
    is_same_subject = claim.subject and claim.subject in {answer.subject, *asked} and claim.ends_clause
    return is_in_equation and not (claim.is_bare and claim.before.endswith(", ")) and not is_same_subject


def _explains(claim: _Claim, answer: _Claim, asked: set[str]) -> bool:
    """Whether it is an aside, a part of the count, a number of something else, or an option that is described."""
    if claim.value is None or _ASIDE.search(claim.before):
        return True
    if isinstance(claim.value, str):
        return not _STATES.search(claim.before) or not claim.ends_clause
    if isinstance(claim.value, bool) or answer.value is None:
        return False
    if claim.value.unit != answer.value.unit or (claim.topics and not claim.topics & (asked | answer.topics)):
        return True
    return claim.value.value < answer.value.value and not (_STATES.search(claim.before) and claim.ends_clause)
