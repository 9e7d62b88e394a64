"""Reads the letter of an option."""

import re
from collections.abc import Mapping

from oddgrid.reading import marks

_LETTER = r"(?<![\w'])([B-H]|A(?! +(?!is\b|because\b)[a-z]))(?![\w'])"  # A capital, but not the article of "A ship".
_PUT_FORWARD = re.compile(
    rf"(?:^\(?|(?i:option|choice|letter|choose|select|pick|is|be)[\s:(]+|\(|[选是为项]){_LETTER}"
    r"(?=\s*(?:$|[^\w\s{}\\])|\s+(?:is|because)\b)",
    re.ASCII,
)
_SEVERAL = re.compile(r"\W*[A-H]\W*(?:,|or|and) \W?[A-H]\b")
_LINE_OF_LIST = re.compile(rf"^\(?{_LETTER}[.):]", re.MULTILINE)
_CLAUSE_END = re.compile(r"(?<=\w\w)[.;!]\s+|(?<=\))[.;]\s+|\n|,? \bbut\b ")
_REJECTS = marks.pattern(r"\b(?:not|neither|wrong|incorrect|unlikely)\b|n't\b|不")


def read_choice(reply: str, options: Mapping[str, str]) -> str | None:
    """The chosen letter: the one that opens the reply, the only one proposed, or that of the only option quoted."""
    text = re.sub(r"[*_`$\"\[\]]", "", marks.answer_text(reply)).strip()
    if (bare := text.strip("().").upper()) in options:
        return bare
    if len(text) > marks.LONGEST_PROSE or _SEVERAL.match(text):
        return None
    if exact := [letter for letter, words in options.items() if words and _plain(words) == _plain(text)]:
        return exact[0] if len(exact) == 1 else None
    first = text.partition("\n")[0]
    is_listing = len(set(_LINE_OF_LIST.findall(text))) > 1 and bool(_LINE_OF_LIST.match(first)) and len(first) > 3
    opening = _PUT_FORWARD.match(first)
    if opening and not is_listing and not re.match(r"\)?\s+is\b", first[opening.end() :]):
        letters = {opening[1]}
    elif is_listing or marks.declines(text) or text.lower().startswith("none of"):
        return None
    else:
        clauses = [clause.strip() for clause in _CLAUSE_END.split(text) if not _REJECTS.search(clause)]
        letters = {letter for clause in clauses for letter in _PUT_FORWARD.findall(clause)} or _named(clauses, options)
    return letters.pop() if len(letters) == 1 and letters <= options.keys() else None


def _named(clauses: list[str], options: Mapping[str, str]) -> set[str]:
    """The options whose words appear, other than after "no" or only as part of a longer option's."""
    plain = _plain(" ".join(clauses))
    named = {letter: _plain(words) for letter, words in options.items() if words and _plain(words) in plain}
    return {
        letter
        for letter, words in named.items()
        if sum(words in other for other in named.values()) == 1 and f" no{words}" not in plain
    }


def _plain(text: str) -> str:
    words = re.findall(r"[a-z0-9]+|[^\W_a-z0-9]", text.lower())
    return f" {' '.join(words)} "
