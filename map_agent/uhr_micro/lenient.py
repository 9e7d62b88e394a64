"""A forgiving reader, tried where the official one fails. The gap between their scores is lost to format."""

from map_agent.agent.loose import after_marker, read_choice, read_count, read_shapes
from map_agent.uhr_micro.parser import Parsed
from map_agent.uhr_micro.tasks import Kind


def parse_leniently(reply: str, kind: Kind, question: str) -> Parsed | None:
    """Reads what follows the last mention of an answer, or failing that the whole reply."""
    for text in (after_marker(reply), reply):
        if kind is Kind.COUNT:
            value: Parsed | None = read_count(text)
        elif kind is Kind.CHOICE:
            value = read_choice(text, question)
        else:
            value = read_shapes(text)[: None if kind is Kind.BOXES else 1] or None
        if value is not None:
            return value
    return None
