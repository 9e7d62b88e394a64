"""Forgiving readers, for replies as models really give them: with reasoning, prose, markup and number words.

Each takes a whole reply, and gives None unless one answer stands out in it. None of them guesses.
"""

from oddgrid.reading.boxes import read_shapes
from oddgrid.reading.counts import read_count
from oddgrid.reading.letters import read_choice
from oddgrid.reading.marks import CutOff, after_thinking, answer_text, declines
from oddgrid.reading.options import LETTERS, on_own_lines, read_options

__all__ = [
    "LETTERS",
    "CutOff",
    "after_thinking",
    "answer_text",
    "declines",
    "on_own_lines",
    "read_choice",
    "read_count",
    "read_options",
    "read_shapes",
]
