"""The official reply parser, quirks included, in time linear in the reply's length.

Its four stages are tried in order: the whole reply, the last answer block, the text after the last marker,
and a lone option line. docs/uhr-micro.md lists the quirks that decide scores.
"""

import ast
import math
import re
import warnings
from typing import Any

from map_agent.imagery.geometry import Shape
from map_agent.questions.tasks import Kind

Parsed = int | str | tuple[Shape, ...]

_MAX_DIGITS = 300  # A longer count has no float, and crashes the official code.


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.DOTALL)


_PREFIX = _pattern(r"(?:final\s++)?answer\s*+:")
_WRAPPED = _pattern(r"<(final|answer)>(.*)</\1>")
_BLOCK_START, _BLOCK_END = _pattern(r"<answer\b"), _pattern(r"</answer\s*+>")
_MARKER = _pattern(r"final\s++answer\s*+(?:is\s*+)?[:=]?|the\s++answer\s++is\s*+[:=]?|answer\s*+[:=]")
_KNOWN_TAG = _pattern(r"</?(?:think|final|answer)>")
_LONE_LETTER = _pattern(r"\(?\s*+([A-D])\s*+\)?\.?")
_FREE_LETTER = _pattern(r"(?<![A-Z0-9])[A-D](?![A-Z0-9])")
_LEADING_LETTER = _pattern(r"(?:option\s*+)?\(?([A-D])\)?(?:$|[\s.:-])")
_OPTION_LINE = _pattern(r"\(?([A-D])\)?\s*+[.:-]\s*+.+")
_FREE_INTEGER = _pattern(r"(?<![\w.])[0-9]++(?!\w|\.[0-9])")
_LIST_TOKEN = _pattern(r"""[\[\]]|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|["']""")
_F_STRING = _pattern(r"""[\s,:(\[{](?:f|rf|fr)["']""")


def parse(reply: str, kind: Kind) -> Parsed | None:
    """None is a syntax failure. Tasks with one box keep the first."""
    for stage in (_whole_reply, _answer_block, _after_marker):
        value = stage(reply, kind)
        if isinstance(value, tuple) and kind is not Kind.BOXES:
            return value[:1] or None
        if value is not None:
            return value
    return None


def _whole_reply(reply: str, kind: Kind) -> Any:
    text = reply.strip()
    if prefix := _PREFIX.match(text):
        text = text[prefix.end() :].strip()
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[2].strip()
    if (prefix and wrapped) or _PREFIX.search(text):
        return None
    if kind is Kind.COUNT:
        return _integer(text)
    if kind is Kind.CHOICE:
        return _letter(_LONE_LETTER.fullmatch(text))
    if not (text.startswith("[") and text.endswith("]")):
        return None
    value = _literal(f"[{text}]") if re.search(r"\]\s*+,\s*+\[", text) and not text.startswith("[[") else None
    value = _literal(text) if value is None else value
    return _boxes([value] if _is_box(value) else value)


def _answer_block(reply: str, kind: Kind) -> Any:
    content, position = None, 0
    while start := _BLOCK_START.search(reply, position):
        opened = reply.find(">", start.end()) + 1
        if not (end := opened and _BLOCK_END.search(reply, opened)):
            break
        content, position = reply[opened : end.start()], end.end()
    if content is None or re.search(r"\btool_call\b", content, re.IGNORECASE):
        return None
    # No tag starts after the last ">", and searching there would take quadratic time.
    tagged, bracket, rest = content.rpartition(">")
    content = re.sub(r"<[^>]++>", " ", tagged + bracket) + rest
    if kind is Kind.COUNT:
        found = _FREE_INTEGER.findall(content)
        return _integer(found[0]) if len(found) == 1 else None
    if kind is Kind.CHOICE:
        found = _FREE_LETTER.findall(content)
        return found[0].upper() if len(found) == 1 else None
    return _snippet(content)


def _after_marker(reply: str, kind: Kind) -> Any:
    *before, text = _MARKER.split(reply)
    if kind not in (Kind.COUNT, Kind.CHOICE):
        return _snippet(text) if before else None
    lines = [cleaned for line in text.splitlines() if (cleaned := _KNOWN_TAG.sub("", line).strip())]
    if not before:
        return _letter(_OPTION_LINE.fullmatch(lines[0])) if kind is Kind.CHOICE and len(lines) == 1 else None
    first = lines[0] if lines else ""
    if kind is Kind.CHOICE:
        return _letter(_LEADING_LETTER.match(first))
    return _integer((first[:-1] if first.endswith((".", "!")) else first).rstrip())


def _snippet(text: str) -> tuple[Shape, ...] | None:
    """Reads the first bracketed list. Later ones are not tried."""
    start, depth = text.find("["), 0
    for token in _LIST_TOKEN.finditer(text, start) if start >= 0 else ():
        if token[0] in ('"', "'"):  # A string that never closes.
            return None
        depth += (token[0] == "[") - (token[0] == "]")
        if depth == 0:
            snippet = text[start : token.end()]
            if (boxes := _whole_reply(snippet, Kind.BOXES)) is not None:
                return boxes
            value = _literal(snippet)
            labelled = isinstance(value, list) and all(isinstance(item, dict) for item in value)
            return _boxes([item.get("bbox_2d") for item in value]) if labelled else None
    return None


def _letter(match: re.Match[str] | None) -> str | None:
    return match[1].upper() if match else None


def _integer(text: str) -> int | None:
    digits = text.lstrip("0") or "0"
    return int(digits) if text.isascii() and text.isdigit() and len(digits) <= _MAX_DIGITS else None


def _literal(text: str) -> Any:
    """The value of a Python literal, as the official code reads boxes; None if it is not one. Runs nothing."""
    if len(text) > 10_000 and _F_STRING.search(text):  # Never a literal, and Python is slow to find that out.
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError):
        return None


def _is_box(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) in (4, 8) and all(type(x) in (int, float) for x in value)


def _boxes(value: Any) -> tuple[Shape, ...] | None:
    if not isinstance(value, list | tuple) or not all(map(_is_box, value)):
        return None
    return tuple(tuple(float(x) if abs(x) < 1e308 else math.inf for x in box) for box in value)


def parse_truth_boxes(answer: str) -> tuple[Shape, ...] | None:
    """Ground truth is read by the first stage alone."""
    return _whole_reply(answer, Kind.BOXES)
