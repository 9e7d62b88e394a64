"""One lenient reader, for replies as models really give them: with reasoning, prose, markup and number words.

It gives None for a reply that hedges, gives several answers or denies its own. It never guesses.
"""

from oddgrid.reading.answers import VERSION, AnswerType, read_answer
from oddgrid.reading.boxes import read_shapes
from oddgrid.reading.letters import read_choice
from oddgrid.reading.marks import UNANSWERED, CutOff, after_thinking, answer_text, declines
from oddgrid.reading.numbers import read_count
from oddgrid.reading.options import LETTERS, on_own_lines, read_options

__all__ = [
    "LETTERS",
    "UNANSWERED",
    "VERSION",
    "AnswerType",
    "CutOff",
    "after_thinking",
    "answer_text",
    "declines",
    "on_own_lines",
    "read_answer",
    "read_choice",
    "read_count",
    "read_options",
    "read_shapes",
]
