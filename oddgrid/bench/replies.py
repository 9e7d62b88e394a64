"""The official rules for reading a reply. Evaluation, the distance reward and the format reward each have one."""

import re

from oddgrid.bench.records import Record

_ANSWER = re.compile(r"\\boxed\{\s*Row\s+(\d+)\s*,\s*Column\s+(\d+)\s*\}", re.IGNORECASE)
_PREDICTION = re.compile(r"\\boxed\{\s*Row\s*(\d+)\s*,\s*Column\s*(\d+)\s*\}[.\s]*\Z", re.IGNORECASE)
_FORMAT = re.compile(r"\\boxed\{Row\s+\d+,\s*Column\s+\d+\}\.?\Z")
_NUMBER = re.compile(r"\\boxed\{\s*(?:Image\s*)?(\d+)\s*\}", re.IGNORECASE)


def as_for_a_grid(reply: str, record: Record) -> str:
    """A sequence is answered by an image's number. Written as a cell of the first row, the same rules apply to it."""
    return _NUMBER.sub(r"\\boxed{Row 1, Column \1}", reply) if record.is_sequence else reply


def stated_answer(reply: str) -> tuple[str, str] | None:
    """The row and column as written, if the reply boxes exactly one answer."""
    found = _ANSWER.findall(reply)
    return found[0] if len(found) == 1 else None


def extracted_answer(reply: str) -> str:
    """The `extract_answer` field of a prediction, which is all that the authors' scorer reads."""
    if answer := stated_answer(reply):
        return "Row {}, Column {}".format(*answer)
    return "Many answers found" if _ANSWER.search(reply) else "No answer found"


def is_correct(reply: str, answer: tuple[int, int]) -> bool:
    """Whether the reply is right by the official evaluation rule. That compares text, so 05 is not 5."""
    return stated_answer(reply) == (str(answer[0]), str(answer[1]))


def predicted_cell(reply: str) -> tuple[float, float] | None:
    """The cell that the reply ends on, which may lie outside the grid."""
    match = _PREDICTION.search(reply)
    # A model can write any number of digits; a million is as far from the truth as infinity, and stays finite.
    return (min(float(match[1]), 1e6), min(float(match[2]), 1e6)) if match else None


def keeps_format(reply: str) -> bool:
    return _FORMAT.search(reply.strip()) is not None
