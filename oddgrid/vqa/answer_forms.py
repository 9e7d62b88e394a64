"""What a dataset's answers say, as a whole, about how to read each of them. The reward `auto` goes by that."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oddgrid.io.errors import UserError
from oddgrid.io.records import COMMA_DECIMAL
from oddgrid.reading import answer_text, on_own_lines, read_options, read_shapes
from oddgrid.reading.letters import read_choices
from oddgrid.reading.numbers import is_quantity, read_number
from oddgrid.vqa.records import Record
from oddgrid.vqa.shipped import as_json, as_text, is_formula
from oddgrid.vqa.tables import as_list

_CODE = re.compile(r"0[0-9]+")
_LETTERS = re.compile(r"\(?[A-J]\)?\.?(?:, ?[A-J])*")
_YES_OR_NO = re.compile(r"(?:yes|no|true|false)(?:[.!]?$|, |\. (?!\S*[0-9]))", re.IGNORECASE)
_NUMBERS = re.compile(r"[\[(][-0-9.\s]+(?:,[-0-9.\s]+)+[\])]")
_NUMERAL = re.compile(r"-?[0-9]{1,12}(?:\.[0-9]+)?")
_DATE = re.compile(r"[0-9]{1,4}([-/.])[0-9]{1,2}\1[0-9]{1,4}|0[0-9]/[0-9]+|[0-9]+/0[0-9]")
# A number between its sign and its unit, as in "-1 234,5 m".
_MEASURE = re.compile(r"([-+\u2212$€£]{0,2} ?)([0-9]+(?:[.,\s][0-9]+)*)((?:[^0-9,]+[23]?)?)")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_SPACED = re.compile(r"[1-9][0-9]{0,2}(?:(?:\s[0-9]{3})+[.,][0-9]+|(?:[\u00a0\u2009\u202f][0-9]{3})+)")
_VOTE_KEYS = {"answer", "answer_id", "answer_confidence", "raw_answer"}  # VQAv2's, for one person's answer.
_MOST_WORDS_BESIDE_BOXES = 12


@dataclass(frozen=True)
class AnswerForms:
    """A numeral may be a code, a letter an option, and four numbers a box. The other answers decide."""

    code_lengths: frozenset[int] = frozenset()  # Of the numerals that have a leading zero.
    are_letters: bool = False
    has_boxes: bool = False
    has_other_lists: bool = False  # Lists of numbers that cannot be boxes.
    has_alternatives: bool = False  # Its lists of texts repeat a member or have just one, so they are not answers.
    doubt: str = ""  # Why `auto` cannot be sure.

    @classmethod
    def of(cls, records: Iterable[Record]) -> "AnswerForms":
        answered = {record.target: record for record in records if record.answer is not None}.values()
        texts = {
            answer_text(as_text(one)): record for record in answered for one in _members(record) or [_whole(record)]
        }
        lists = [members for record in answered if (members := _members(record))]
        shapes = {text: own for text in texts if (own := _boxes(text))}
        has_other_lists = any(_NUMBERS.fullmatch(text) and text.count(",") not in (3, 7) for text in texts)
        doubts = [
            f"{texts[text].place}: in the answer {text[:60]} a box ends before it begins, so the answers may be x, y, "
            "width and height. Store boxes as x1, y1, x2, y2, or if they are no boxes, name the reward exact."
            for text, own in shapes.items()
            if not has_other_lists and any(len(box) == 4 and (box[2] < box[0] or box[3] < box[1]) for box in own)
        ]
        doubts += [*_doubts_of_marks(texts), *_doubts_of_angles(texts)]
        return cls(
            frozenset(map(len, filter(_CODE.fullmatch, texts))),
            all(map(_LETTERS.fullmatch, texts)),
            bool(shapes),
            has_other_lists,
            any(len(set(own)) < len(own) for own in lists) or set(map(len, lists)) == {1},
            next(iter(doubts), ""),
        )

    def require_certain(self) -> None:
        if self.doubt:
            raise UserError(self.doubt)

    def reward_for(self, answer: Any, question: str) -> str:
        """The name of the shipped reward for one answer. Of the question, only its options count."""
        text = answer_text(as_text(answer))
        options = read_options(on_own_lines(question))
        if self.are_letters or (options and read_choices(text, options)):
            return "choice"
        if _YES_OR_NO.match(text) and not (self.has_boxes and read_shapes(text) == () and " " in text):
            return "yes_no"
        if _DATE.fullmatch(text) or _CODE.fullmatch(text) or (text.isdecimal() and len(text) in self.code_lengths):
            return "exact"
        if is_quantity(text):
            return "number"
        is_empty = read_shapes(text) == () and (self.has_boxes or as_json(text) == [])
        if (_boxes(text) or is_empty) and not (self.has_other_lists and (_NUMBERS.fullmatch(text) or is_empty)):
            return "iou"
        return "number" if is_formula(text) and not isinstance(as_json(text), list | dict) else "exact"


def accepted_answers(record: Record) -> list[Any]:
    """The members of a list of texts, the commonest first, or else the one answer. Numbers get decimal points.

    A list that repeats no member may be one answer, so it is accepted whole too.
    """
    members = _members(record)
    answers = [one for one, _ in collections.Counter(members).most_common()] or [_whole(record)]
    is_set = len(members) == len(answers) > 1 and members == as_list(record.answer)
    return [spelling for one in answers for spelling in _spellings(one)] + [members] * is_set


def has_alternatives(record: Record) -> bool:
    return len(_members(record)) > 1


def _members(record: Record) -> list[Any]:
    """Empty unless the answer is a list of alternatives. Several letters of options are one answer, as a box is."""
    listed = as_list(record.answer)
    if listed == [record.answer] or not listed or _is_quoted_shape(listed):
        return []
    is_votes = all(isinstance(one, dict) and {"answer"} <= one.keys() <= _VOTE_KEYS for one in listed)
    listed = [one["answer"] for one in listed] if is_votes else listed
    if not all(isinstance(one, str | int | float) for one in listed):
        return []
    if is_votes or len(listed) == 1:
        return listed
    if len(texts := [one for one in listed if isinstance(one, str)]) < len(listed):
        return listed if texts and all(read_number(one) is not None for one in texts) else []
    are_options = len(set(listed)) == len(listed) and set(listed) <= read_options(on_own_lines(record.question)).keys()
    return [] if are_options else listed


def _is_quoted_shape(listed: Sequence[Any]) -> bool:
    """Whether they are a box's numbers, some as text. Among several people's counts, one would have a majority."""
    texts = [str(one).strip() for one in listed]
    is_shape = len(texts) in (4, 5, 8) and all(map(_NUMERAL.fullmatch, texts))
    return is_shape and any(isinstance(one, str) for one in listed) and 2 * max(map(texts.count, texts)) <= len(texts)


def _whole(record: Record) -> Any:
    """The answer, with a box's numbers as numbers."""
    listed = as_list(record.answer)
    return (
        [float(one) if "." in str(one) else int(one) for one in listed] if _is_quoted_shape(listed) else record.answer
    )


def _spellings(answer: Any) -> list[Any]:
    """A number with a decimal point and no spaces, and then as the data has it, unless that would be misread."""
    if not isinstance(answer, str) or not (measure := _MEASURE.fullmatch(answer_text(answer).strip())):
        return [answer]
    sign, digits, unit = measure.groups()
    digits = digits.replace(" ", "\u00a0") if "\u00a0" in answer else digits  # `answer_text` makes it a plain space.
    if not (COMMA_DECIMAL.fullmatch(digits) or _SPACED.fullmatch(digits)):
        return [answer]
    digits = re.sub(r"[\s.]", "", digits).replace(",", ".") if "," in digits else re.sub(r"\s", "", digits)
    if not is_quantity(pointed := " ".join(f"{sign}{digits}{unit}".split())):
        return [answer]
    return [pointed, answer] if read_number(answer) in (None, read_number(pointed)) else [pointed]


def _doubts_of_marks(texts: Mapping[str, Record]) -> list[str]:
    """Beside a decimal comma, 1,250 and 1.250 could each be either of two numbers."""
    digits = {text: measure[2] for text in texts if (measure := _MEASURE.fullmatch(text))}
    commas = (text for text, own in digits.items() if "," in own and _spellings(text) != [text])
    if (comma := next(commas, None)) is None:
        return []
    return [
        f"{texts[text].place}: the answer {text} may have a decimal mark or a thousands separator, as {comma} has a "
        "decimal comma. Write decimal points, and no separators."
        for text, own in digits.items()
        if _THOUSANDS.fullmatch(own)
    ]


def _doubts_of_angles(texts: Mapping[str, Record]) -> list[str]:
    """Five numbers do not say whether the last is in degrees or in radians, nor which way it turns."""
    lengths = {text: {own.count(",") + 1 for own in _NUMBERS.findall(text)} for text in texts}
    if not set().union(*lengths.values()) <= {4, 5, 8}:
        return []
    return [
        f"{texts[text].place}: the answer {text[:60]} may be an oriented box as centre, size and angle, whose unit "
        "and direction are unknown. Store its four corners, or if it is no box, name the reward exact."
        for text, own in lengths.items()
        if 5 in own
    ]


def _boxes(text: str) -> tuple[tuple[float, ...], ...]:
    """Those of an answer that is little else."""
    if not re.search(r"[0-9][\])\s,]", text) or not (shapes := read_shapes(text)):
        return ()
    return shapes if text[0] in "[{(`<" or len(re.findall(r"[^\W\d]+", text)) <= _MOST_WORDS_BESIDE_BOXES else ()
