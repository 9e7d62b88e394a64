"""Reads a count."""

import re
from typing import NamedTuple

from oddgrid.reading import marks
from oddgrid.reading.marks import pattern

_UNITS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_VALUES = {word: n for n, word in enumerate(_UNITS)} | {word: 10 * n for n, word in enumerate(_TENS, 2)}
_VALUES |= {sign: n for n, sign in enumerate("一二三四五六七八九十", 1)} | {"两": 2}

_COUNT = pattern(
    r"(?<![\w.-])(?:[0-9]{1,3}(?:,[0-9]{3}){1,2}|[0-9]{1,9})(?:\.0+)?(?!\w|\.[0-9])"
    rf"|\b(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_UNITS[1:10])}))?|{'|'.join(_UNITS)})\b"
    r"|(?<=[有共])[一二两三四五六七八九十](?=[艘辆架个只座台条栋])"
)
_HEDGE = r"(?:(?:about|around|approximately|roughly|only|just|exactly|a total of)\s+)?"
_OPENING = pattern(_HEDGE)
_LEADS_TO_COUNT = pattern(
    rf"(?:\b(?:are|is|be|see|count(?:ed)?|shows?|contains?|has|found|find|total|number)\b\s*|[:有共是为=]\s*){_HEDGE}$"
)
_FOLLOWS_COUNT = pattern(r"(?:\s+[a-z-]+){0,3}?\s+(?:are|is|can|were|in|visible)\b|(?:\s*[^\s{}\\]+){0,2}\s*$|[.,!]\s")
_LEADS_TO_TOTAL = pattern(rf"(?:\btotal(?:\s+(?:count|number))?(?:\s+(?:of|is))?|\bcount\s+is|[共=]有?)[\s:]*{_HEDGE}$")
_FOLLOWS_TOTAL = pattern(r"(?:\s+[a-z-]+){0,2}\s+(?:in\s+total|in\s+all|altogether)\b")
# A bound, a range, or a sum that is not worked out.
_INEXACT = pattern(
    r"\b(?:(?:more|less|fewer) than|at (?:least|most)|hundreds?|thousands?|dozens?)\b"
    r"|[0-9] ?(?:-|to|or) ?[0-9]|[0-9] ?\+(?![0-9 +]*=)"
)
# Coordinates, measures, and parts of the count.
_OTHER_NUMBERS = pattern(
    r"[\[(][-0-9.,\s]*+[\])]|\b[0-9.]++ ?(?:%|(?:k?m|ft|feet|met(?:er|re)s?|px|pixels?)\b)|\bone of\b"
    r"|\b\w+ of (?:which|them are|them is)\b.*"
)


class _Found(NamedTuple):
    value: int
    before: str
    after: str

    @property
    def opens(self) -> bool:
        return bool(_OPENING.fullmatch(self.before))


def read_count(reply: str) -> int | None:
    """The reply's count: one that is marked, called the total, on a line of its own, or the only one stated."""
    text = marks.answer_text(reply) or _opening_of_cut_off(reply)
    if len(text) > marks.LONGEST_PROSE:
        return None
    text = re.sub(r"[*_`$\"]", "", text).strip()
    if _COUNT.fullmatch(bare := text.strip("[](){} .")):
        return _value(bare)
    text = _OTHER_NUMBERS.sub(" ", text).strip()
    lines = [line.strip(" .") for line in text.splitlines()] or [""]
    if alone := [line for line in (lines[-1], lines[0]) if _COUNT.fullmatch(line)]:
        return _value(alone[0])
    found = [
        _Found(_value(match[0]), text[max(match.start() - 40, 0) : match.start()], text[match.end() :][:80])
        for match in _COUNT.finditer(text)
    ]
    if _INEXACT.search(text):
        return None
    if not found:
        return 0 if marks.denies(text) else None
    if totals := [one for one in found if _LEADS_TO_TOTAL.search(one.before) or _FOLLOWS_TOTAL.match(one.after)]:
        return totals[-1].value
    if found[0].opens and marks.marked_answers(reply):
        return found[0].value
    is_stated = any(
        _LEADS_TO_COUNT.search(one.before) or (one.opens and _FOLLOWS_COUNT.match(one.after)) for one in found
    )
    return found[0].value if is_stated and len({one.value for one in found}) == 1 and not marks.declines(text) else None


def _opening_of_cut_off(reply: str) -> str:
    """A reply that began with its answer has lost only its explanation."""
    first, ended, _ = marks.after_thinking(reply).strip().replace("\n", ". ").partition(". ")
    return first if isinstance(reply, marks.CutOff) and ended and re.match(r"[0-9]+$|There (?:are|is) ", first) else ""


def _value(text: str) -> int:
    if text[0].isdigit():
        return int(text.replace(",", "").partition(".")[0])
    return sum(_VALUES[word] for word in re.split("[ -]", text.lower()))
