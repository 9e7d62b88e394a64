"""Options that a table keeps apart from the question, and answers that name one of them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.reading import LETTERS, read_options
from oddgrid.vqa.tables import as_list, is_blank

_MARK = re.compile(r"\(?([A-Za-z])[.):]\s+")
_INTEGER = re.compile(r"(-?[0-9]{1,9})(?:\.0)?")
_LETTERS = re.compile(r"(?:[A-Z]|and|[\s,;&.()'\"\[\]])+")
_COLUMN = re.compile(r"(?:(?:option|opt|choice|answer|ans)[\s_-]*)?\(?([a-z])\)?|(?:option|opt|choice)[\s_-]*([0-9]+)")


class Choice(NamedTuple):
    """A row's options, and its answer as the table has it."""

    place: str
    options: Sequence[str]
    answer: Any


def option_columns(rows: Sequence[Json], answer_key: str) -> list[str]:
    """The columns that hold one option each, such as A, a, option_a or choice1, in order."""
    found = [(match, key) for key in rows[0] if (match := _COLUMN.fullmatch(key.strip().lower()))]
    lettered = {match[1].upper(): key for match, key in found if match[1]}
    numbered = {int(match[2]): key for match, key in found if match[2]}
    count = next((n for n, letter in enumerate(LETTERS) if letter not in lettered), len(LETTERS))
    keys = [lettered[letter] for letter in LETTERS[:count]] or [numbered[number] for number in sorted(numbered)]
    if keys[:1] == ["a"] and answer_key:  # Columns a and b may be a problem's quantities.
        names = ({*keys, *(str(row[key]).lower() for key in keys)} for row in rows)
        are_words = any(isinstance(row["a"], str) and not re.match(r"[-0-9.]+$", row["a"]) for row in rows)
        is_named = any(str(row.get(answer_key)).strip().lower() in own for row, own in zip(rows, names, strict=True))
        keys = keys if are_words or is_named else []
    return keys if len(keys) > 1 else []


def options_of(cell: Any, separate: Sequence[Any]) -> list[str]:
    """From a column of options, or if `cell` is None, from the cells of `option_columns`."""
    if cell is None:
        options = list(separate)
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
    marks = "".join(mark[1].upper() for text in texts if (mark := _MARK.match(text)))
    return [_MARK.sub("", text, count=1) for text in texts] if marks == LETTERS[: len(texts)] else texts


def first_index(choices: Sequence[Choice], stated: str) -> int | None:
    """What the answers count the options from, or None if they are not indices. Refuses a table that leaves doubt."""
    if stated:
        return int(stated)
    choices = [choice for choice in choices if choice.options and choice.answer is not None]
    numbers = [(int(match[1]), one) for one in choices for match in _integers(one.answer)]
    if not (misfits := [(number, one) for number, one in numbers if str(number) not in one.options]):
        return None
    number, odd = misfits[0]
    advice = "Write the answers as letters, or say what they count from with task.first_index or --first_index."
    require(
        2 * len(misfits) >= len(choices),
        f"{odd.place}: the answer {number} is none of its options, though most answers are an option's letter or "
        f"words. If they are all indices: {advice}",
    )
    zero = next((one for number, one in numbers if number == 0), None)
    past_end = next((one for number, one in numbers if number == len(one.options)), None)
    if zero or past_end:
        return 0 if zero else 1
    raise UserError(f"{odd.place}: no answer is 0 or names a last option, so they may count from 0 or from 1. {advice}")


def _integers(answer: Any) -> list[re.Match[str]]:
    return [match for one in as_list(answer) if (match := _INTEGER.fullmatch(str(one).strip()))]


def lettered(answer: Any, options: Sequence[str], first: int | None) -> Any:
    """An answer that is an option's words, or its index from `first`, becomes its letter."""
    text, letters, words = str(answer).strip(), LETTERS[: len(options)], [option.casefold() for option in options]
    if isinstance(listed := answer if text.casefold() in words else as_list(answer), list) and listed != [answer]:
        return [lettered(one, options, first) for one in listed]
    if index := _INTEGER.fullmatch(text):
        if first is not None:
            require(
                0 <= int(index[1]) - first < len(options),
                f"the answer {text} is no index of the {len(options)} options, which are counted from {first}.",
            )
            return letters[int(index[1]) - first]
        text = text if text in words else index[1]
    if text not in set(letters) and words.count(text.casefold()) == 1:
        return letters[words.index(text.casefold())]
    text = text.upper() if len(text.strip("().")) == 1 else mark[1].upper() if (mark := _MARK.match(text)) else text
    named = set(re.findall("[A-Z]", text))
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
