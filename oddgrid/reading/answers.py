"""The types of answer, and the reader of each."""

import enum

from oddgrid.reading.boxes import Shape, read_shapes
from oddgrid.reading.letters import read_choice
from oddgrid.reading.marks import answer_text
from oddgrid.reading.numbers import Quantity, read_count, read_number
from oddgrid.reading.options import options_or_letters
from oddgrid.reading.words import read_yes_no

VERSION = 3  # Raised when some reply is read as another answer.

Value = int | Quantity | bool | str | tuple[Shape, ...]


class AnswerType(enum.StrEnum):
    CHOICE = "choice"
    BOXES = "box set"
    COUNT = "count"
    BOX = "box"
    NUMBER = "number"
    YES_NO = "yes or no"
    TEXT = "text"


def read_answer(reply: str, answer_type: AnswerType, question: str = "") -> Value | None:
    """A letter, boxes in the reply's own units, a count, a `Quantity`, a truth value or text.

    The question gives the options, and tells the number that was asked for from others in the reply.
    """
    match answer_type:
        case AnswerType.CHOICE:
            return read_choice(reply, options_or_letters(question))
        case AnswerType.BOX | AnswerType.BOXES:
            return read_shapes(reply)
        case AnswerType.COUNT:
            return read_count(reply, question)
        case AnswerType.NUMBER:
            return read_number(reply, question)
        case AnswerType.YES_NO:
            return read_yes_no(reply, question)
        case AnswerType.TEXT:
            return answer_text(reply) or None
