"""Forgiving readers, for replies as models really give them: with prose, markup and number words."""

import re

from map_agent.agent.wording import OPTION
from map_agent.imagery.geometry import Shape

_NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)
_COUNT = re.compile(
    rf"(?<![\w.])([0-9]{{1,3}}(?:,[0-9]{{3}}){{1,2}}|[0-9]{{1,9}})(?:\.0+)?(?!\w|\.[0-9])|\b({'|'.join(_NUMBER_WORDS)}|no|none)\b",
    re.IGNORECASE,
)
# A capital on its own, unless it is the article of "A ship".
_LETTER = re.compile(r"(?<![\w'])(?:[B-D]|A(?! +(?!is\b)[a-z]))(?![\w'])")
_MARKER = re.compile(r"answer(?:\s++is)?[\s*]*+[:=]|answer\s++is\b|<answer>|</think>", re.IGNORECASE)
_GROUP = re.compile(r"[\[(]([^\[\]()]*+)[\])]")
_NUMBER = re.compile(r"(?<![\w.])-?[0-9]{1,12}(?:\.[0-9]{1,20})?")


def after_marker(reply: str) -> str:
    """What follows the last mention of an answer; the whole reply if there is none."""
    return _MARKER.split(reply)[-1]


def read_count(text: str) -> int | None:
    """The first number, in digits or words, that is not a coordinate."""
    if not (match := _COUNT.search(_GROUP.sub(" ", text)) or _COUNT.search(text)):
        return None
    if match[1]:
        return int(match[1].replace(",", ""))
    return _NUMBER_WORDS.index(match[2].lower()) if match[2].lower() in _NUMBER_WORDS else 0


def read_choice(text: str, question: str) -> str | None:
    """The only letter that is named, or else the only option whose words are."""
    if len(letters := set(_LETTER.findall(text))) == 1:
        return letters.pop()
    plain = _plain(text)
    named = {match[1]: _plain(match[2]) for match in OPTION.finditer(question) if _plain(match[2]) in plain}
    longest = [letter for letter, words in named.items() if sum(words in other for other in named.values()) == 1]
    return longest[0] if len(longest) == 1 else None


def _plain(text: str) -> str:
    return f" {' '.join(re.findall(r'[a-z0-9]+', text.lower()))} "


def read_shapes(text: str) -> tuple[Shape, ...]:
    """Every bracketed group of four or eight numbers; or two or four points; or just that many numbers."""
    groups = [tuple(map(float, _NUMBER.findall(group))) for group in _GROUP.findall(text)]
    if shapes := tuple(group for group in groups if len(group) in (4, 8)):
        return shapes
    numbers = tuple(map(float, _NUMBER.findall(text)))
    return (numbers,) if len(numbers) in (4, 8) else ()
