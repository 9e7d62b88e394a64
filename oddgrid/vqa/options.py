"""Options that a table keeps apart from the question, and answers that name one of them."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.reading import LETTERS, read_options
from oddgrid.reading.words import plain
from oddgrid.vqa.tables import as_list, is_blank

_MARK = re.compile(r"\(?([A-Za-z])[.):]\s+")
_INTEGER = re.compile(r"(-?[0-9]{1,9})(?:\.0)?")
_LETTERS = re.compile(r"(?:[A-Z]|and|[\s,;&.()'\"\[\]])+")
_COLUMN = re.compile(
    r"(?:(?:option|opt?|choice|candidate|answer|ans)[\s_-]*)?\(?([a-z])\)?(?:[\s_-]+(?:option|choice|text))?"
    r"|(?:option|opt?|choice|candidate)[\s_-]*([0-9]+)"
)
_SPECIES = re.compile(r"[A-Z]\. [a-z]{2,}(?:[aeiu]s|um|ae?|i|[ae]ns|er)")
_USUAL_LETTERS = LETTERS[:8]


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
    usual = {letter: lettered[letter] for letter in _USUAL_LETTERS if letter in lettered}
    is_alike = len({(len(key), key.islower()) for key in usual.values()}) == 1
    if len(usual) > 1 and is_alike and any(str(row.get(answer_key)).strip().upper() in set(LETTERS) for row in rows):
        _require_no_gap(usual, "the columns of options")
    require(
        not numbered or max(numbered) - min(numbered) < len(numbered),
        f"the columns of options, {', '.join(numbered.values())}, skip a number.",
    )
    count = next((n for n, letter in enumerate(LETTERS) if letter not in lettered), len(LETTERS))
    keys = [lettered[letter] for letter in LETTERS[:count]] or [numbered[number] for number in sorted(numbered)]
    if keys[:1] == ["a"] and answer_key:  # Columns a and b may be a problem's quantities.
        names = ({*keys, *(str(row[key]).lower() for key in keys)} for row in rows)
        are_words = any(isinstance(row["a"], str) and not re.match(r"[-0-9.]+$", row["a"]) for row in rows)
        is_named = any(str(row.get(answer_key)).strip().lower() in own for row, own in zip(rows, names, strict=True))
        keys = keys if are_words or is_named else []
    return keys if len(keys) > 1 else []


def _require_no_gap(letters: Collection[str], what: str) -> None:
    missing = [letter for letter in LETTERS[: len(letters)] if letter not in letters]
    require(not missing, f"{what} are lettered {', '.join(letters)}, without {', '.join(missing)}.")


def _labelled(cell: Any) -> dict[str, Any]:
    """Options by the labels that the cell gives them, in capitals. Empty if it gives none."""
    cell = as_list(f"[{cell}]")[0] if isinstance(cell, str) and cell.startswith("{") else cell
    if isinstance(cell, dict) and isinstance(texts := cell.get("text"), list):
        labels = cell.get("label") or LETTERS[: len(texts)]
        require(len(labels) == len(texts), f"there are {len(texts)} options, but {len(labels)} labels.")
        pairs = list(zip(labels, texts, strict=True))
    elif isinstance(cell, dict):
        pairs = [(label, text) for label, text in cell.items() if text is not None]
    elif all(isinstance(one, dict) and {"label", "text"} <= one.keys() for one in as_list(cell)):
        pairs = [(one["label"], one["text"]) for one in as_list(cell)]
    else:
        return {}
    options = {_label(label): text for label, text in pairs}
    require(len(options) == len(pairs), "two options have the same label.")
    if options.keys() <= set(LETTERS):
        _require_no_gap(options, "the options")
        return dict(sorted(options.items()))
    return options


def _label(value: Any) -> str:
    return str(value).strip("(). ").upper()


def by_label(answer: Any, cell: Any) -> Any:
    """An answer that is a label such as 2 or "ii" becomes the letter of its option."""
    labels = list(_labelled(cell))
    if isinstance(answer, list):
        return [by_label(one, cell) for one in answer]
    return LETTERS[labels.index(_label(answer))] if _label(answer) in labels else answer


def options_of(cell: Any, separate: Sequence[Any]) -> list[str]:
    """From a column of options, or if `cell` is None, from the cells of `option_columns`."""
    if cell is None:
        options = [None if option == "nan" else option for option in separate]
    elif (labelled := _labelled(cell)) or isinstance(cell, dict):
        options = list(labelled.values())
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
    return [str(option).strip() for option in options]


def without_marks(choices: Sequence[Choice]) -> list[Choice]:
    """Takes "A." or "(A)" off options that letter themselves, but not the initial off "A. niger".

    Names like that stay whole if the answer has the initial too, or if other rows do not letter their options.
    """
    bare = [_unmarked(choice.options) for choice in choices]

    def has_initials(choice: Choice) -> bool:
        is_quoted = str(choice.answer).strip(". ") in choice.options
        return all(map(_SPECIES.fullmatch, choice.options)) and (is_quoted or not are_marked)

    are_marked = all(own or not choice.options for choice, own in zip(choices, bare, strict=True))
    return [
        choice._replace(options=own) if own and not has_initials(choice) else choice
        for choice, own in zip(choices, bare, strict=True)
    ]


def _unmarked(options: Sequence[str]) -> list[str]:
    """In the order of their letters. Empty unless each has its own."""
    words = {mark[1].upper(): text[mark.end() :] for text in options if (mark := _MARK.match(text))}
    letters = list(LETTERS[: len(options)])
    may_be_initials = list(words) != letters and all(text[1:2] == "." for text in options)
    return [words[letter] for letter in letters] if sorted(words) == letters and not may_be_initials else []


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
    if text not in set(letters):
        for spell in (str.casefold, plain):
            if (spelled := list(map(spell, options))).count(spell(text)) == 1 and len(text.strip("().")) > 1:
                return letters[spelled.index(spell(text))]
        if words.count(text.casefold()) == 1:
            return letters[words.index(text.casefold())]
    if mark := _MARK.match(text):
        text = _marked_letter(mark, options)
    text = text.upper() if len(text.strip("().")) == 1 else text
    named = set(re.findall("[A-Z]", text))
    is_marked = "<answer>" in text or "\\boxed" in text
    require(
        is_marked or (_LETTERS.fullmatch(text) and named and named <= set(letters)),
        f"the answer {text[:60]!r} is neither the letter nor the words of one of the {len(options)} options.",
    )
    return answer if is_marked or len(named) > 1 else named.pop()


def _marked_letter(mark: re.Match[str], options: Sequence[str]) -> str:
    """Of an answer such as "B. blue", whose words must not be another option's."""
    letter, whole, rest = mark[1].upper(), plain(mark.string), plain(mark.string[mark.end() :])
    words = dict(zip(LETTERS, map(plain, options), strict=False))
    others = [
        other
        for other, own in words.items()
        if own == rest or (_MARK.match(own) and whole.startswith(own))  # The mark may be an option's initial.
    ]
    require(
        letter in others or not others,
        f"the answer {mark.string[:60]!r} has the letter of option {letter} and the words of {', '.join(others)}.",
    )
    return letter


def option_lines(question: str, options: Sequence[str]) -> str:
    """What to add to the question, which is nothing if it lists them already."""
    pairs = list(zip(LETTERS, options, strict=False))
    if all(re.search(rf"\b{letter}[.):]\s*{re.escape(words)}", question) for letter, words in pairs):
        return ""
    lines = [f"{letter}. {words}" for letter, words in pairs]
    return "\n".join(["", *lines, "Answer with the letter of each right option, and nothing else."])
