"""Reads which option a reply chooses."""

import re
from collections.abc import Iterator, Mapping

from oddgrid.reading import marks
from oddgrid.reading.claims import Mention, is_rivalled, settle
from oddgrid.reading.marks import Passage
from oddgrid.reading.numbers import is_resized

# A capital, but not the article of "A ship" or the pronoun of "I see". Some small letters count too.
_LETTER = re.compile(
    r"\(([A-Za-z])\)|(?<=[Oo]ption )([a-z])\b"
    r"|(?<![\w'])((?![AI] +(?!(?:is|because|or|and|since|fits|has|would|could|seems)\b)[a-z])[A-Z])(?![\w'])"
    r"|(?<=[Oo]ption )([AI])\b|^([a-z])(?=[.)] )",
    re.ASCII,
)
_JOINS_WORDS = re.compile(r"[.:),]?[ \t]*(?:[-\u2013\u2014(][ \t]*)?")
_LIST = re.compile(r"\(?[A-Z]\)?(?:(?:[\s,;&]|and)*+\(?[A-Z]\)?)*+\.?")


def read_choice(reply: str, options: Mapping[str, str]) -> str | None:
    """The letter of the one option that the reply chooses, by its letter or its words."""
    return marks.read_agreed(reply, lambda passage: _choice(passage, options))


def read_choices(reply: str, options: Mapping[str, str]) -> frozenset[str] | None:
    """As `read_choice`, for a question that may have several right options. Those must be given as a plain list."""

    def letters(passage: Passage) -> frozenset[str] | None:
        if letter := _choice(passage, options):
            return frozenset(letter)
        text = re.sub(r"^[\w ]+ (?:are|is):? | are (?:both |all )?(?:correct|right)\.?$", "", _bare(passage.text))
        listed = frozenset(re.findall("[A-Z]", text))
        is_list = len(listed) > 1 and _LIST.fullmatch(text) and listed <= options.keys()
        return listed if is_list and not passage.is_opening else None

    return marks.read_agreed(reply, letters)


def _bare(text: str) -> str:
    return re.sub(r"[*_`$\"\[\]]|(?<!\w)'|'(?!\w)", "", text).strip()


def _choice(passage: Passage, options: Mapping[str, str]) -> str | None:
    text = _bare(passage.text)
    if (letter := text.strip("(). \n").upper()) not in options:
        letter = settle(passage._replace(text=text), _mentions(text, options))
    if letter and passage.tail.strip():
        text = _bare(f"({letter}){passage.tail}")
        return None if is_rivalled(text, _mentions(text, options)) else letter
    return letter


def _mentions(text: str, options: Mapping[str, str]) -> Iterator[Mention]:
    """A letter and its own words after it are one mention."""
    by_words, position = dict(_by_words(text, options)), 0
    letters = {match.start(): match for match in _LETTER.finditer(text)}
    for start in sorted(by_words.keys() | letters.keys()):
        if start < position:
            continue
        mention = by_words.get(start)
        if not mention and (letter := next(filter(None, letters[start].groups())).upper()) in options:
            mention = Mention(letter, *letters[start].span())
            joint = _JOINS_WORDS.match(text, mention.end)
            if joint and (words := by_words.get(joint.end())) and words.value == letter:
                mention = mention._replace(end=words.end + ("(" in joint[0] and text[words.end :].startswith(")")))
        if mention:
            position = mention.end
            yield mention


def _by_words(text: str, options: Mapping[str, str]) -> Iterator[tuple[int, Mention]]:
    """Of two options that begin at one place, the longer comes last. Options with the same words have no value."""
    spellings: dict[str, str | None] = {}
    for letter, words in sorted(options.items(), key=lambda option: len(option[1])):
        stem = re.sub(r"^(?:an?|the) (?=\w)", "", _bare(words).lower()).rstrip(".")
        if spelling := r"\s+".join(map(re.escape, stem.split())):
            spellings[spelling] = None if spelling in spellings else letter
    for spelling, named in spellings.items():
        whole = rf"(?<![\w.-])(?:(?:an?|the) )?{spelling}(?!\w|[.,][0-9])"
        for match in re.finditer(whole, text, re.IGNORECASE | re.ASCII):
            is_other = match[0][-1].isdigit() and is_resized(text, *match.span())
            yield match.start(), Mention(None if is_other else named, *match.span(), is_indirect=True)
