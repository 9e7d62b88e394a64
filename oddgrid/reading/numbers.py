"""Reads a number or a count, in digits, words or LaTeX."""

import math
import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import regex

from oddgrid.reading import cues, formulas, marks
from oddgrid.reading.claims import Mention, is_rivalled, settle
from oddgrid.reading.cues import SCALES, pattern
from oddgrid.reading.marks import Passage

_SMALL = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_WORDS = {word: n for n, word in enumerate(_SMALL)} | {word: 10 * n for n, word in enumerate(_TENS, 2)}
_WORDS |= {sign: n for n, sign in enumerate("一二三四五六七八九十", 1)} | {"两": 2}
_SCALES = SCALES | {"k": 10**3, "mn": 10**6, "bn": 10**9, "mil": 10**6, "grand": 10**3, "lakh": 10**5, "crore": 10**7}
_SCALES |= {"百": 100, "千": 10**3, "万": 10**4, "亿": 10**8}
# Each unit's spellings. Two quantities differ if both have one of these and it is not the same.
_UNITS = {
    "%": r"%|per\s?cent",
    "degree": r"°[CF]?|deg(?:ree)?s?",
    "radian": r"rad(?:ian)?s?",
    **{
        f"{short}m": rf"{short}m|{long}met(?:er|re)s?"
        for short, long in (("k", "kilo"), ("c", "centi"), ("m", "milli"))
    },
    "m": r"m|met(?:er|re)s?",
    **{"ft": r"ft|f(?:oo|ee)t", "inch": r"inch(?:es)?", "mile": r"mi(?:les?)?", "pixel": r"px|pixels?"},
    **{"kg": r"kg|kilograms?", "mg": r"mg|milligrams?", "g": r"g|grams?", "pound": r"lbs?|pounds?"},
    **{"ml": r"ml|millilit(?:er|re)s?", "litre": r"l|lit(?:er|re)s?"},
    **{"hour": r"h|hrs?|hours?", "minute": r"min(?:ute)?s?", "second": r"s|sec(?:ond)?s?"},
}

_UNDER_100 = rf"(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_SMALL[1:10])}))?|{'|'.join(_SMALL)})\b"
_IN_WORDS = rf"\b{_UNDER_100}(?:[ -](?:{'|'.join(SCALES)})\b(?:\s(?:and\s)?{_UNDER_100})?)*"
_NUMERAL = r"(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_MENTION = regex.compile(
    rf"""(?(DEFINE)
        (?<group>\{{(?:[^{{}}]++|(?&group))*+\}})
        (?<command>\\(?:[dt]?frac|sqrt|pi|log|ln|sin|cos|tan|exp|binom|infty)(?![a-z])
            (?:\[[0-9]\]|_)?(?:\ ?(?&group))*+)
        (?<factor>(?:{_NUMERAL}|(?&command)|\((?&term)\)(?=[\^/]))(?:\^(?:(?&group)|-?[0-9]+))?)
        (?<term>(?&factor)(?:\ ?(?:[-+*/\u00d7÷]|\\times|\\cdot|\\div|x(?=\ ?[0-9]))\ ?-?(?&factor)
            |\ ?(?=\\)(?&factor)|(?<=[a-z])\ ?(?&factor)|\ (?=[0-9]+/[0-9])(?&factor))*+)
    )
    (?<![\w.^])(?<sign>-[$€£]?|[$€£]-|(?:minus|negative)\ [$€£]?|(?<=^|[:=(]\ ?)-\ (?=[0-9.]+\W*$))?
    (?:(?<digits>(?&term))|(?<words>{_IN_WORDS}
        |(?<=[有共])[一二两三四五六七八九十](?=[艘辆架个只座台条栋])))
    (?:[ -]?(?<scale>(?:{"|".join(_SCALES)})(?![a-z]))|(?<capital>(?-i:[MBT])(?![a-z])))*
    (?:\ ?(?:square\ |sq\.?\ ?|cubic\ )?(?<unit>{"|".join(_UNITS.values())})(?![a-z'])
        (?:\^\{{?[23]\}}?|[23]\b|\ squared|\ cubed)?(?:/[a-z]+)?)?""",
    regex.VERBOSE | regex.IGNORECASE | regex.ASCII,
)
_PLAIN = pattern(rf"(?:([0-9]+) (?=.*/))?({_NUMERAL})(?: ?/ ?({_NUMERAL}))?")
_UNWORKED = pattern(r"(?!.*(?:\\(?!times|cdot)|10\^)).*[0-9] ?(?:[-+*\u00d7x÷]|\\times|\\cdot)")  # Also a range.
_CHANGED_BY_BEFORE = pattern(cues.CHANGES_NEXT)
_CHANGED_BY_AFTER = pattern(
    r"\+(?! ?[0-9])|\.[0-9]|\^|[a-z]\b|-?ish\b|[多余]|\s*(?:±|\\pm|\+/-)|\s+(?:\w+\s+)?at (?:least|most)\W*$"
    r"|:[0-9]| ?[-+*/] ?(?-i:[b-z])\b(?!-)|\s+(?:\w+\s+)?(?:minimum|maximum)\W*$"
    rf"|[ -](?:and (?:an?|one) (?:half|third|quarter)|(?:{'|'.join(_SCALES)})(?:s|ths?)|(?:third|quarter|fourth|fifth"
    r"|tenth)s?|half|halves|squared|cubed|factorial|pairs?|tens|score\W*$|BCE?|pi|e)\b"
)
# Numbers that are no quantity: coordinates, ordinals, labels, the pronoun "one", parts, and a list's numbering.
_NO_QUANTITY = pattern(
    r"\[[-0-9.\s]++(?:,[-0-9.\s]++)++\]|\([-0-9.\s]++(?:,[-0-9.\s]++)++\)|\b[0-9]+(?:st|nd|rd|th|d)\b|\bone of\b"
    r"|\bone (?:by one|hand|moment)\b|(?:\bangle |∠)[0-9](?= ?(?:is|=))|\b\w+ (?:decimal places?|significant \w+)"
    r"|\b(?:image|picture|photo|figure|step|option) [0-9]\b"
    r"|\b(?:the|this|that|each|every|no|which|an?) (?:(?!is )\w+ )?one\b(?! by one)"
    r"|\b\w+ of (?:which|them are|them is)\b[^.]*"
    r"|(?m:^[0-9]+[.)] (?=.*\n+[0-9]+[.)] [a-z]))|(?<=\n)[0-9]+[.)] (?=[a-z])"
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_RESPELLED = (
    (r"\{,\}|(?<=[0-9])(?:\\[,!]|[\u2009\u202f])(?=[0-9]{3})", ","),
    (r"\\[,;: !]|\\q?quad|\\displaystyle|\\left|\\right|\\[()\[\]]|\*\*|[`\"]|(?<!\w)[*_]|[*_](?![\w (])", " "),
    (r"\^\{?\\circ\}?|\\degree", "°"),
    (r"\\%", "%"),
    (r"\\approx", "≈"),
    (r"(?i)\b(?:a|one) single\b", "1"),
    (r"(?i)(?<!and )\bone[ -]half\b(?! of)", "1/2"),
    (r"\\?\$", ""),
    (r"[\u2212\u2013](?=[0-9\\])|\u2212", "-"),
    (r"√ ?([0-9.]+)", r"\\sqrt{\1}"),
    ("π", r"\\pi "),
    (r"(\\[dt]?frac) ?([0-9])([0-9])", r"\1{\2}{\3}"),
    (r" +", " "),
)
_LONGEST_NUMERAL = 100
_COUNTED = pattern(r"how many ((?:[a-z-]+ ){0,2}?[a-z-]+?)s?(?= (?:are|is|were|can|do|does|in|on|at|appear)\b|\?|$)")
_NAMES_UNIT = pattern(rf"%|percent|\b(?:{'|'.join(_UNITS.values())})\b")
_GROUPS = pattern(r" (row|group|cluster|set|type|kind)s of\b")


class Quantity(NamedTuple):
    value: int | Fraction | float  # A float if it is irrational.
    unit: str = ""

    def equals(self, other: "Quantity") -> bool:
        """Whole numbers must be the same, and others may be a millionth apart. A unit may be left out."""
        if self.unit and other.unit and self.unit != other.unit:
            return False
        are_whole = isinstance(self.value, int) and isinstance(other.value, int)
        return self.value == other.value if are_whole else math.isclose(self.value, other.value, rel_tol=1e-6)

    def agrees(self, other: "Quantity") -> bool:
        """As `equals`, and a half agrees with 50%."""
        return self.equals(other) or self.share.equals(other.share)

    @property
    def share(self) -> "Quantity":
        """50% as a half. Any other quantity stays as it is."""
        return Quantity(_simplest(self.value / Fraction(100))) if self.unit == "%" else self


def read_number(reply: str, question: str = "") -> Quantity | None:
    """A reply that says there is none gives 0. A measure does not answer a question about how many things there are."""
    counts = bool(_COUNTED.search(question)) and not _NAMES_UNIT.search(question)
    return marks.read_agreed(reply, lambda passage: _read(passage, question, counts=counts))


def read_count(reply: str, question: str = "") -> int | None:
    """As `read_number`, for a whole number that is not negative. Measures in the reply are passed over."""
    found = marks.read_agreed(reply, lambda passage: _read(passage, question, counts=True))
    return found.value if found and isinstance(found.value, int) and found.value >= 0 else None


def is_quantity(text: str) -> bool:
    """Whether the text is one number in digits or LaTeX, with at most a sign, a scale and a unit."""
    plain = _respelled(text).lstrip("€£+").removesuffix(".")
    match = None if formulas.is_too_nested(plain) else _MENTION.fullmatch(plain)
    return bool(match and match["digits"] and _quantity(match))


def is_resized(text: str, start: int, end: int) -> bool:
    """Whether the words around the digits in this span make them another number, as in "3 million" and "over 3"."""
    after = text[end : end + 40]
    is_scaled = pattern(rf"\s?(?:%|/ ?[0-9]|(?:{'|'.join(_SCALES)})\b)").match(after)
    return bool(is_scaled or _CHANGED_BY_AFTER.match(after) or _CHANGED_BY_BEFORE.search(text[:start][-40:]))


def _read(passage: Passage, question: str, *, counts: bool) -> Quantity | None:
    if formulas.is_too_nested(text := _respelled(passage.text)):
        return None
    if re.fullmatch(r"-?[0-9]+,(?:[0-9]{1,2}|[0-9]{4,})\.?", text):  # A decimal comma.
        text = text.replace(",", ".")
    text = _without_labels(text, question)
    mentions = [one for one in _mentions(text, question) if not (counts and one.value and one.value.unit)]
    if not mentions and marks.denies(text) and not passage.is_opening:
        return Quantity(0)
    mentions = sorted([*mentions, *_absences(text, question)], key=lambda mention: mention.start)
    found = settle(passage._replace(text=text), mentions, question)
    return _with_tail(found, passage.tail, question) if found and passage.tail.strip() else found


def _with_tail(found: Quantity, tail: str, question: str) -> Quantity | None:
    """The marked quantity with the unit that follows it. None if what follows changes its size or offers another."""
    text = "1" + _without_labels(_respelled("1" + tail)[1:], question)  # The 1 stands for the mark.
    if formulas.is_too_nested(text):
        return None
    mark, *later = _mentions(text, question)
    if not mark.value or mark.value.value != 1:
        return None
    found = found._replace(unit=found.unit or mark.value.unit)
    return None if is_rivalled(text, [mark._replace(value=found), *later], question) else found


def _without_labels(text: str, question: str) -> str:
    """Also without the numbers that name the things to be counted, as in "Ship 2 is red"."""
    if counted := _COUNTED.search(question):
        text = pattern(rf"\b{counted[1]} (?:number |#)?[0-9]+(?=:| is\b)").sub(" ~ ", text)
    return _NO_QUANTITY.sub(" ~ ", text)


def _absences(text: str, question: str) -> Iterator[Mention]:
    """The "no" of "no ships in the image" is a mention of 0, if the question is how many ships there are."""
    if counted := _COUNTED.search(question):
        none = r"\b(?:no|(?:do(?:es)? not|do(?:es)?n't) (?:see|show|contain)(?: any)?)"
        place = r"(?: (?:are|is|visible|present|in (?:the|this) (?:\w+ )?(?:image|picture|photo|scene)))*"
        for match in pattern(rf"{none}(?= {counted[1]}s?{place}(?:[.;]|,(?! except)|$))").finditer(text):
            yield Mention(Quantity(0), *match.span())


def _respelled(text: str) -> str:
    text = re.sub(r"[⁰¹²³⁴-⁹⁻]+", lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(r"[¼-¾⅐-⅞]", lambda match: " " + unicodedata.normalize("NFKC", match[0]), text).replace("\u2044", "/")
    for old, new in _RESPELLED:
        text = re.sub(old, new, text)
    return text.strip()


def _mentions(text: str, question: str) -> Iterator[Mention]:
    for match in _MENTION.finditer(text):
        before, after = text[max(match.start() - 40, 0) : match.start()], text[match.end() : match.end() + 40]
        is_changed = _CHANGED_BY_BEFORE.search(before) or (not match["unit"] and _CHANGED_BY_AFTER.match(after))
        counts_groups = (groups := _GROUPS.match(after)) and _COUNTED.search(question) and groups[1] not in question
        yield Mention(None if is_changed or counts_groups else _quantity(match), *match.span())


def _quantity(match: regex.Match[str]) -> Quantity | None:
    value = _of_words(match["words"]) if match["words"] else _of_digits(match["digits"], negative=bool(match["sign"]))
    if value is None:
        return None
    value *= -1 if match["words"] and match["sign"] else 1
    value *= math.prod(_SCALES[scale.lower()] for scale in match.captures("scale"))
    value *= math.prod(1000 ** (2 + "MBT".index(letter)) for letter in match.captures("capital"))
    units = (name for name, spellings in _UNITS.items() if re.fullmatch(spellings, match["unit"] or "", re.IGNORECASE))
    return Quantity(_simplest(value), next(units, "")) if abs(value) < 1e300 else None


def _of_digits(text: str, *, negative: bool) -> Fraction | float | None:
    if plain := _PLAIN.fullmatch(text):
        if len(text) > _LONGEST_NUMERAL or re.search(r"e[-+]?[0-9]{3}", text, re.IGNORECASE):
            return None
        whole, above, below = (Fraction(part.replace(",", "")) if part else None for part in plain.groups())
        return None if below == 0 else ((whole or 0) + Fraction(above or 0, below or 1)) * (-1 if negative else 1)
    if _UNWORKED.match(text):
        return None
    return formulas.evaluate("-" * negative + re.sub(r"(?<=[0-9 ])[x\u00d7]", r"\\times ", text))


def _of_words(text: str) -> Fraction:
    total = group = 0
    for word in re.split("[ -]", text.lower()):
        if word in ("hundred", "dozen"):
            group *= SCALES[word]
        elif word in SCALES:
            total, group = total + group * SCALES[word], 0
        else:
            group += _WORDS.get(word, 0)
    return Fraction(total + group)


def _simplest(value: Fraction | float) -> int | Fraction | float:
    return int(value) if isinstance(value, Fraction) and value.denominator == 1 else value
