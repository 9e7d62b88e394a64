"""Counts the replies that the model did not end itself. They say little of what it can do."""

from collections.abc import Sequence

from oddgrid.io.files import Json

COLUMNS = ("cut off", "filtered")
LEGEND = "Cut off counts the replies that hit a token limit, and filtered those that a server's content filter ended."

_REASONS = {"cut_off": "length", "filtered": "content_filter"}


def count(rows: Sequence[Json]) -> Json:
    """`cut_off` and `filtered`. Both are None if no trace says why its reply ended."""
    # The reply to a choice is meant to end once it has named one.
    turns = [turn for row in rows for turn in row.get("trace", ()) if "finish_reason" in turn]
    reasons = [turn["finish_reason"] for turn in turns if not turn.get("odds")]
    return {key: reasons.count(reason) if turns else None for key, reason in _REASONS.items()}


def refused_fields(rows: Sequence[Json]) -> list[str]:
    return sorted({field for row in rows for turn in row.get("trace", ()) for field in turn.get("refused", ())})


def cells(counts: Json) -> list[str]:
    """For `COLUMNS`."""
    return ["" if counts.get(key) is None else str(counts[key]) for key in _REASONS]


def notes(results: Json) -> list[str]:
    found = {
        "cut_off": "{} of the replies hit their token limit. If the model reasons first, raise --max_tokens.",
        "filtered": "{} of the replies were ended by the server's content filter.",
    }
    lines = [text.format(results[key]) for key, text in found.items() if results.get(key)]
    if fields := results.get("refused_fields"):
        lines.append(f"The server refused {' and '.join(fields)}, which the calls therefore left out.")
    return lines


def tokens(row: Json) -> int:
    """What all of a sample's calls read and wrote, images included, as far as the model counted them."""
    return sum(turn.get("prompt_tokens", 0) + turn.get("reply_tokens", 0) for turn in row.get("trace", ()))
