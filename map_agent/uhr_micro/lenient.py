"""A lenient parser, tried where the official one fails. The difference in score is what format errors cost."""

from map_agent.agent.replies import UNANSWERED
from map_agent.uhr_micro.parser import Parsed
from map_agent.uhr_micro.tasks import Kind
from oddgrid.reading import on_own_lines, read_choice, read_count, read_options, read_shapes


def parse_leniently(reply: str, kind: Kind, question: str) -> Parsed | None:
    if reply.startswith(UNANSWERED):
        return None
    if kind is Kind.COUNT:
        return read_count(reply)
    if kind is Kind.CHOICE:
        return read_choice(reply, read_options(on_own_lines(question)) or dict.fromkeys("ABCD", ""))
    return (read_shapes(reply) or ())[: None if kind is Kind.BOXES else 1] or None
