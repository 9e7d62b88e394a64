"""Options that a table keeps apart from the question, and answers that name one of them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.reading import LETTERS, read_options
from oddgrid.vqa.tables import as_list, is_blank

_MARK = re.compile(r"\(?[A-H][.):]\s+")
_INTEGER = re.compile(r"-?[0-9]{1,9}")
_LETTERS = re.compile(r"(?:[A-H]|and|[\s,;&.()'\[\]])+")


def options_of(cell: Any, fields: Json) -> list[str]:
    """From a column of options, or if `cell` is None, from the columns A, B and so on."""
    if cell is None:
        options = [fields.get(letter) for letter in LETTERS]
    elif isinstance(cell, dict):
        options = cell["text"] if isinstance(cell.get("text"), list) else list(cell.values())
    else:
        options = as_list(cell)
        if options == [cell] and isinstance(cell, str):
            options = list(read_options(cell).values()) or options
    while options and is_blank(options[-1]):
        options = options[:-1]
    if not options or (cell is None and len(options) == 1):
        return []
    require(len(options) > 1, f"the options must be a list of two or more, not {str(cell)[:60]}")
    require(len(options) <= len(LETTERS), f"there are {len(options)} options, and at most {len(LETTERS)} can be read.")
    for letter, option in zip(LETTERS, options, strict=False):
        require(
            not is_blank(option) and isinstance(option, str | int | float), f"option {letter} is blank or not text."
        )
    texts = [str(option).strip() for option in options]
    return [_MARK.sub("", text, count=1) for text in texts] if all(map(_MARK.match, texts)) else texts


def are_indexed(questions: Iterable[tuple[Sequence[str], Any]]) -> bool:
    """Whether integer answers are option indices, from 0. They are not if each equals the text of an option."""
    return any(
        options and _INTEGER.fullmatch(text := str(answer).strip()) and text not in options
        for options, answer in questions
    )


def lettered(answer: Any, options: Sequence[str], *, is_indexed: bool) -> Any:
    """An answer that is an option's index or words becomes its letter."""
    if isinstance(answer, list):
        return [lettered(one, options, is_indexed=is_indexed) for one in answer]
    text, letters, words = str(answer).strip(), LETTERS[: len(options)], [option.casefold() for option in options]
    if is_indexed and _INTEGER.fullmatch(text):
        require(
            0 <= int(text) < len(options),
            f"the answer {text} is no index of the {len(options)} options, which are counted from 0.",
        )
        return letters[int(text)]
    if text not in set(letters) and words.count(text.casefold()) == 1:
        return letters[words.index(text.casefold())]
    text = text.upper() if len(text) == 1 else text[: mark.end()] if (mark := _MARK.match(text)) else text
    named = set(re.findall("[A-H]", text))
    is_marked = "<answer>" in text or "\\boxed" in text
    require(
        is_marked or (_LETTERS.fullmatch(text) and named and named <= set(letters)),
        f"the answer {text[:60]!r} is neither the letter nor the words of one of the {len(options)} options.",
    )
    return answer if is_marked or len(named) > 1 else named.pop()


def option_lines(question: str, options: Sequence[str]) -> str:
    """What to add to the question, which is nothing if it lists them already."""
    pairs = list(zip(LETTERS, options, strict=False))
    if all(re.search(rf"\b{letter}[.):]\s*{re.escape(words)}", question) for letter, words in pairs):
        return ""
    lines = [f"{letter}. {words}" for letter, words in pairs]
    return "\n".join(["", *lines, "Answer with the letter of each right option, and nothing else."])
