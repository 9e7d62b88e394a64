"""What a dataset's answers say, as a whole, about how to read each of them. The reward `auto` goes by that."""

import collections
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from oddgrid.io.errors import UserError
from oddgrid.reading import answer_text, on_own_lines, read_options, read_shapes
from oddgrid.reading.letters import read_choices
from oddgrid.reading.numbers import is_quantity
from oddgrid.vqa.records import Record
from oddgrid.vqa.shipped import as_json, as_text, is_formula
from oddgrid.vqa.tables import as_list

_CODE = re.compile(r"0[0-9]+")
_LETTERS = re.compile(r"\(?[A-J]\)?\.?(?:, ?[A-J])*")
_YES_OR_NO = re.compile(r"(?:yes|no|true|false)(?:[.!]?$|[,.] )", re.IGNORECASE)
_NUMBERS = re.compile(r"[\[(][-0-9.\s]+(?:,[-0-9.\s]+)+[\])]")
_DECIMAL_COMMA, _THOUSANDS = re.compile(r"-?[0-9]+,[0-9]{1,2}"), re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")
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
            answer_text(as_text(one)): record for record in answered for one in _members(record) or [record.answer]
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
        if (comma := next(filter(_DECIMAL_COMMA.fullmatch, texts), None)) is not None:
            doubts += [
                f"{texts[text].place}: the answer {text} may have a decimal comma, as {comma} does. Use points."
                for text in filter(_THOUSANDS.fullmatch, texts)
            ]
        return cls(
            frozenset(map(len, filter(_CODE.fullmatch, texts))),
            all(map(_LETTERS.fullmatch, texts)),
            bool(shapes),
            has_other_lists,
            any(len(set(own)) < len(own) for own in lists) or all(len(own) == 1 for own in lists),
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
        if text.isdecimal() and (len(text) in self.code_lengths or _CODE.fullmatch(text)):
            return "exact"
        if is_quantity(text) or _DECIMAL_COMMA.fullmatch(text):
            return "number"
        is_empty = read_shapes(text) == () and (self.has_boxes or as_json(text) == [])
        if (_boxes(text) or is_empty) and not (self.has_other_lists and (_NUMBERS.fullmatch(text) or is_empty)):
            return "iou"
        return "number" if is_formula(text) and not isinstance(as_json(text), list | dict) else "exact"


def accepted_answers(record: Record) -> list[Any]:
    """The members of a list of texts, the commonest first, or else the one answer."""
    members = _members(record)
    return [one for one, _ in collections.Counter(members).most_common()] if members else [record.answer]


def _members(record: Record) -> list[Any]:
    """Empty unless the answer is a list of texts or of one number. Several letters of options are one answer."""
    listed = as_list(record.answer)
    if listed == [record.answer] or not listed:
        return []
    if len(listed) == 1 and isinstance(listed[0], str | int | float):
        return listed
    if not all(isinstance(one, str) for one in listed):
        return []
    are_options = len(set(listed)) == len(listed) and set(listed) <= read_options(on_own_lines(record.question)).keys()
    return [] if are_options else listed


def _boxes(text: str) -> tuple[tuple[float, ...], ...]:
    """Those of an answer that is little else."""
    if not re.search(r"[0-9][\])\s,]", text) or not (shapes := read_shapes(text)):
        return ()
    return shapes if text[0] in "[{(`<" or len(re.findall(r"[^\W\d]+", text)) <= _MOST_WORDS_BESIDE_BOXES else ()
