"""Forgiving readers, for replies as models really give them: with reasoning, prose, markup and number words.

Each takes a whole reply, and gives None unless one answer stands out in it. None of them guesses.
"""

import re
from collections.abc import Mapping

from map_agent.imagery.geometry import Rect, Shape, is_proper
from oddgrid.rollout.reading import CutOff, after_thinking, answer_text, declines

_NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_VALUES = {word: n for n, word in enumerate(_NUMBER_WORDS)} | {word: 10 * n for n, word in enumerate(_TENS, 2)}
_LONGEST = 20_000  # Characters of prose, beyond which a reply is a runaway and not an answer.


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.ASCII)  # So that a digit between Chinese characters is a word.


_COUNT = _pattern(
    r"(?<![\w.-])(?:[0-9]{1,3}(?:,[0-9]{3}){1,2}|[0-9]{1,9})(?:\.0+)?(?!\w|\.[0-9])"
    rf"|\b(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_NUMBER_WORDS[1:10])}))?|{'|'.join(_NUMBER_WORDS)})\b"
)
_HEDGE = r"(?:(?:about|around|approximately|roughly|only|just|exactly|a total of)\s+)?"
_LEADS_TO_COUNT = _pattern(
    rf"(?:\b(?:are|is|be|see|count(?:ed)?|shows?|contains?|has|found|find|total|number)\b[\s:]*|[有共是为=]\s*){_HEDGE}$"
)
_FOLLOWS_COUNT = _pattern(r"(?:\s+[a-z-]+){0,3}?\s+(?:are|is|can|were|in|visible)\b|(?:\s*[^\s{}\\]+){0,2}\s*$|[.,!]\s")
_LEADS_TO_TOTAL = _pattern(
    rf"(?:\btotal(?:\s+(?:count|number))?(?:\s+(?:of|is))?|\bcount\s+is|[共=]有?)[\s:]*{_HEDGE}$"
)
_FOLLOWS_TOTAL = _pattern(r"(?:\s+[a-z-]+){0,2}\s+(?:in\s+total|in\s+all|altogether)\b")
_NO_COUNT = _pattern(r"\b(?:(?:more|less|fewer) than|at (?:least|most)|hundreds?|thousands?|dozens?)\b|[0-9] ?- ?[0-9]")
_SUBSET = _pattern(r"\b\w+ of (?:which|them are|them is)\b.*")
_NOTHING = _pattern(
    r"^(?:none|null|nothing)\b|^no\W*$|^no,? (?:[a-z-]+ ){0,3}[a-z-]+(?:\.|$| (?:are|is|can|were|in|visible|found)\b)"
    r"|\b(?:there (?:are|is|appears? to be)|I (?:can )?see|(?:shows|contains)) (?:no|none)\b"
    r"|\b(?:do(?:es)? not|don.t|doesn.t|cannot|can.t) (?:see|find|show|contain) any\b|\bnot (?:found|visible"
    r"|present)\b|没有"
)

_LETTER = r"(?<![\w'])([B-H]|A(?! +(?!is\b)[a-z]))(?![\w'])"  # A capital on its own, but not the article of "A ship".
_NAMED_LETTER = re.compile(
    rf"(?:^\(?|(?i:option|choice|letter|choose|select|pick|is|be)[\s:(]+|\(|[选是为项]){_LETTER}(?=\s*(?:$"
    rf"|[^\w\s{{}}\\])|\s+is\b)",
    re.ASCII,
)

_NUMBER = r"-?[0-9]{1,12}(?:\.[0-9]{1,20})?"
_ITEM = rf"(?:[\"']?[xy]_?(?:[1-4]|min|max)[\"']?\s?[=:]\s?)?[\"']?{_NUMBER}[\"']?"
# Numbers with only commas and spaces between them, or the brackets around a point.
_RUN = _pattern(rf"(?<![\w.]){_ITEM}(?:(?:\s*+,\s*+|[ ]++){_ITEM})*+(?![\w])")
_POINTS = _pattern(rf"(?:[\[(]\s*+{_NUMBER}\s*+,\s*+{_NUMBER}\s*+[\])](?:\s*+(?:,|to|and)\s*+(?=[\[(]))?){{2,4}}")
_OBJECT = _pattern(r"\{[^{}\[\]]*+\}")
_FIELD = _pattern(rf"\b([a-z]\w{{0,8}})[\"']?\s*+[=:]\s*+[\"']?({_NUMBER})")
_CORNER_KEYS = (("x1", "y1", "x2", "y2"), ("xmin", "ymin", "xmax", "ymax"), ("left", "top", "right", "bottom"))
_Y_FIRST = _pattern(r"(?<![a-z])box_2d[\"']?\s*+[=:]\s*+\[[^\]]*+\]")  # Gemini's key. Qwen's bbox_2d is x first.
_OVERSHOOT = 50  # Of 1000. A box that reaches farther past the picture is in some other unit.


def read_count(reply: str) -> int | None:
    """The count that the reply marks, calls the total, ends on, or is alone in stating."""
    text = answer_text(reply)
    if isinstance(reply, CutOff) and not text:  # A reply that began with its answer lost only its explanation.
        first, ended, _ = after_thinking(reply).strip().replace("\n", ". ").partition(". ")
        text = first if ended and re.match(r"[0-9]+$|There (?:are|is) ", first) else ""
    if len(text) > _LONGEST:
        return None
    text = re.sub(r"[*_`$\"]", "", text).strip()
    text = text.strip("[](){} .") if _COUNT.fullmatch(text.strip("[](){} .")) else text
    text = _SUBSET.sub("", re.sub(r"[\[(][-0-9.,\s]*+[\])]", " ", text)).strip()
    found = [
        (_count(m[0]), text[max(m.start() - 40, 0) : m.start()], text[m.end() :][:80]) for m in _COUNT.finditer(text)
    ]
    totals = [n for n, before, after in found if _LEADS_TO_TOTAL.search(before) or _FOLLOWS_TOTAL.match(after)]
    lines = [line.strip(" .") for line in text.splitlines()] or [""]
    if alone := [line for line in (lines[-1], lines[0]) if _COUNT.fullmatch(line)]:
        return _count(alone[0])
    if totals:
        return totals[-1]
    if declines(text) or _NO_COUNT.search(text):
        return None
    if not found:
        return 0 if _NOTHING.search(text) else None
    is_stated = any(
        _LEADS_TO_COUNT.search(before) or (_opens(before) and _FOLLOWS_COUNT.match(after)) for _, before, after in found
    )
    return found[0][0] if is_stated and len({count for count, _, _ in found}) == 1 else None


def _opens(before: str) -> bool:
    return bool(re.fullmatch(_HEDGE, before, re.IGNORECASE))


def _count(text: str) -> int:
    if text[0].isdigit():
        return int(text.replace(",", "").partition(".")[0])
    return sum(_VALUES[word] for word in re.split("[ -]", text.lower()))


def read_choice(reply: str, options: Mapping[str, str]) -> str | None:
    """The only letter that is put forward, or else the only option whose words are."""
    text = re.sub(r"[*_`$\"\[\]]", "", answer_text(reply)).strip()
    if len(text) > _LONGEST:
        return None
    if (bare := text.strip("().").upper()) in options:
        return bare
    plain = _plain(text)
    if exact := [letter for letter, words in options.items() if words and _plain(words) == plain]:
        return exact[0] if len(exact) == 1 else None
    opening = _NAMED_LETTER.match(text)
    letters = set(_NAMED_LETTER.findall(text))
    is_listing = len(set(re.findall(rf"(?m)^\(?{_LETTER}[.):]", text))) > 1 or re.match(
        r"\W*\w\W*(?:,|or|and) \W?[A-H]\b", text
    )
    if is_listing or (declines(text) and not opening):
        return None
    if letters:
        letter = opening[1] if opening else letters.pop() if len(letters) == 1 else ""
        return letter if letter in options else None
    named = {letter: _plain(words) for letter, words in options.items() if words and _plain(words) in plain}
    longest = [letter for letter, words in named.items() if sum(words in other for other in named.values()) == 1]
    if len(longest) != 1 or re.search(r" (?:not|no|t|neither) ", plain.partition(named[longest[0]])[0] + " "):
        return None
    return longest[0]


def _plain(text: str) -> str:
    words = re.findall(r"[a-z0-9]+|[^\W_a-z0-9]", text.lower())
    return f" {' '.join(words)} "


def read_shapes(reply: str) -> tuple[Shape, ...] | None:
    """Every box or quad, x first, in the reply's own units. Empty if the reply says that there is none."""
    text = answer_text(reply)
    text = _Y_FIRST.sub(_x_first, _OBJECT.sub(_from_keys, text))
    text = _POINTS.sub(lambda match: f"[{', '.join(re.findall(_NUMBER, match[0]))}]", text)
    runs = (
        re.findall(rf"(?<![\w.]){_NUMBER}", run) for run in _RUN.findall(text) if "," in run or run == text.strip("[]")
    )
    if shapes := tuple(tuple(map(float, run)) for run in runs if len(run) in (4, 8)):
        return shapes
    is_empty = re.search(r"\[\s*+\]", text) or (_NOTHING.search(text.strip("`*")) and not declines(text))
    return () if is_empty else None


def _x_first(match: re.Match[str]) -> str:
    values = re.findall(_NUMBER, match[0].partition("[")[2])
    return "[{1}, {0}, {3}, {2}]".format(*values) if len(values) == 4 else ""


def _from_keys(match: re.Match[str]) -> str:
    """An object that names a box's edges, or its corner and size, as a list."""
    fields = {key.lower().replace("_", ""): float(value) for key, value in _FIELD.findall(match[0])}
    if {"x", "y", "width", "height"} <= fields.keys():
        x, y = fields["x"], fields["y"]
        fields |= {"x1": x, "y1": y, "x2": x + fields["width"], "y2": y + fields["height"]}
    keys = next((keys for keys in _CORNER_KEYS if set(keys) <= fields.keys() and "x3" not in fields), None)
    return str([fields[key] for key in keys]) if keys else match[0]


def read_units(reply: str) -> tuple[Shape, ...] | None:
    """`read_shapes` on a picture's 0 to 1000. Fractions are shares of it, and corners may come in any order."""
    if not (shapes := read_shapes(reply)):
        return shapes
    scale = 1000 if max(map(max, shapes)) <= 1 else 1
    if any(not -_OVERSHOOT <= scale * value <= 1000 + _OVERSHOOT for shape in shapes for value in shape):
        return None
    clamped = [tuple(min(max(scale * value, 0), 1000) for value in shape) for shape in shapes]
    return tuple(filter(is_proper, (one if is_proper(one) else tuple(Rect.around(one)) for one in clamped))) or None
