"""A tool call in a reply's text. Most models write JSON inside `<tool_call>`, and Qwen3.5 writes further tags."""

import json
import re
from typing import Any

FUNCTION = "<function="

_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_NAMED = re.compile(rf"\s*{FUNCTION}([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?((?:(?!<parameter=).)*?)\n?</parameter>", re.DOTALL)


def tool_call(name: str, arguments: object) -> str:
    """In JSON. A processor rewrites it for a model that has the other form."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def read_tool_call(reply: str) -> tuple[str, dict[str, Any]] | None:
    """The name and the arguments of the first call, in either form. Raises `ValueError` if it is malformed.

    Tags carry no types, so a value between them is read as JSON where it is that, and is otherwise text.
    """
    if not (call := _CALL.search(reply)):
        return None
    if named := _NAMED.fullmatch(call[1]):
        return named[1], {key: _value(text) for key, text in _PARAMETER.findall(named[2])}
    given = _value(call[1])
    arguments = given.get("arguments") if isinstance(given, dict) and "name" in given else None
    if not isinstance(arguments := _value(arguments) if isinstance(arguments, str) else arguments, dict):
        raise ValueError("A tool call needs a name and arguments.")
    return given["name"], arguments


def in_tags(reply: str) -> str:
    """With each call that is well-formed JSON in Qwen3.5's form."""

    def rewritten(match: re.Match[str]) -> str:
        try:
            call = None if FUNCTION in match[0] else read_tool_call(match[0])
        except ValueError:
            call = None
        if not call:
            return match[0]
        parameters = "".join(f"<parameter={key}>\n{_text(value)}\n</parameter>\n" for key, value in call[1].items())
        return f"<tool_call>\n{FUNCTION}{call[0]}>\n{parameters}</function>\n</tool_call>"

    return _CALL.sub(rewritten, reply)


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
