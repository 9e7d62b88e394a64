"""A lenient parser, tried where the official one fails. The difference in score is what format errors cost."""

from typing import cast

from map_agent.questions.parser import Parsed
from map_agent.questions.tasks import ANSWER_TYPES, Kind
from oddgrid.reading import read_answer


def parse_leniently(reply: str, kind: Kind, question: str) -> Parsed | None:
    found = cast("Parsed | None", read_answer(reply, ANSWER_TYPES[kind], question))
    return (found[: None if kind is Kind.BOXES else 1] or None) if isinstance(found, tuple) else found
