"""Conversations as OpenAI's API, TRL, verl, LLaVA and LLaMA-Factory write them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from oddgrid.io.errors import UserError, require
from oddgrid.vlm import IMAGE, Message
from oddgrid.vlm.messages import ImageSlot

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
}
_TAG = re.compile(r"<image>|<img>([^<>]+)</img>", re.IGNORECASE)
# HTML's and Markdown's images too. In a reply, those are text that the model is to write.
_TAG_OR_MARKUP = re.compile(
    _TAG.pattern + r"""|<img\s(?:[^<>]*?\s)?src\s*=\s*(?:"([^"<>]+)"|'([^'<>]+)'|([^\s"'<>]+?)(?=\s|/?>))[^<>]*>"""
    r"""|!\[[^\[\]]*\]\(<?((?:[^()<>"\n]|\([^()]*\))+?)>?(?: "[^"]*")?\)""",
    re.IGNORECASE,
)
_LISTED = object()  # A place for the next of the images that are given beside the conversation.


def read_chat(chat: Any, images: Sequence[Any] = (), *, tags: bool = True) -> tuple[list[Message], list[Any]]:
    """The messages, and their images in order, as the data holds them.

    An image is placed by a typed part or, with `tags`, by `<image>`, `<img>PATH</img>`, HTML or Markdown. If none is
    placed, they open the first question.
    """
    turns = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
    require(isinstance(turns, list | tuple) and turns, "the prompt must be text, or a list of messages.")
    read = [_turn(turn, number, tags) for number, turn in enumerate(turns, 1)]
    places = sum(part is _LISTED for _, parts in read for part in parts)
    own = sum(part is not _LISTED and not isinstance(part, _Text) for _, parts in read for part in parts)
    if own == len(images) and not places:  # The messages hold the very images that are listed.
        images = ()
    if images and not places:
        first = next((parts for role, parts in read if role == "user"), [])
        first[:0] = [_LISTED] * (places := len(images))
    require(places == len(images), f"the prompt has {places} place(s) for images, but there are {len(images)}.")
    listed, messages, ordered = iter(images), [], []
    for role, parts in read:
        ordered += [next(listed) if part is _LISTED else part for part in parts if not isinstance(part, _Text)]
        messages.append(Message(role, tuple(str(part) if isinstance(part, _Text) else IMAGE for part in parts)))
    return messages, ordered


class _Text(str):
    """Tells a message's words from the path of an image."""


def _turn(turn: Any, number: int, tags: bool) -> tuple[str, list[Any]]:
    if isinstance(turn, Message):
        return turn.role, [_LISTED if isinstance(part, ImageSlot) else _Text(part) for part in turn.parts]
    require(isinstance(turn, Mapping), f"message {number} must have a role and content.")
    role, content = str(turn.get("role") or turn.get("from")).lower(), turn.get("content", turn.get("value"))
    require(role in _ROLES, f"message {number} has the role {role!r}, and not system, user or assistant.")
    parts: list[Any] = []
    for part in content if isinstance(content, list | tuple) else [content]:
        kind = part.get("type") if isinstance(part, Mapping) else "text"
        text = part.get("text") if isinstance(part, Mapping) else part
        if kind in ("text", "input_text") and isinstance(text, str):
            parts += _tagged(text, _TAG if _ROLES[role] == "assistant" else _TAG_OR_MARKUP) if tags else [_Text(text)]
        elif kind in ("image", "image_url", "input_image"):
            own = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key)), _LISTED)
            parts.append(own["url"] if isinstance(own, Mapping) and "url" in own else own)
        else:
            raise UserError(f"message {number} has content that is neither text nor an image: {str(part)[:60]}")
    thought = turn.get("reasoning_content") or turn.get("thinking")
    if tags and isinstance(thought, str) and _ROLES[role] == "assistant":
        parts.insert(0, _Text(in_thought(thought)))
    return _ROLES[role], parts


def _tagged(text: str, tags: re.Pattern[str]) -> Iterator[Any]:
    position = 0
    for tag in tags.finditer(text):
        yield from map(_Text, filter(None, [text[position : tag.start()]]))
        yield next(filter(None, tag.groups()), _LISTED)
        position = tag.end()
    yield from map(_Text, filter(None, [text[position:]]))


def in_thought(reasoning: str) -> str:
    """What a reply opens with, to reason before it answers."""
    return f"<think>\n{reasoning.strip().removeprefix('<think>').removesuffix('</think>').strip()}\n</think>\n\n"


def is_for_training(turn: Any) -> bool:
    """OpenAI's and ms-swift's files can mark a reply as one not to be taught."""
    return not isinstance(turn, Mapping) or (turn.get("weight") != 0 and turn.get("loss") is not False)
