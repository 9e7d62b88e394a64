"""Conversations. A message says where its images stand, and the pixels travel beside it, in the same order."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from oddgrid.io.errors import require, unknown

_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class ImageSlot:
    type: str = "image"  # How it reads in a stored trace.


IMAGE = ImageSlot()


@dataclass(frozen=True)
class Message:
    """As in `Message("user", ("Is ", IMAGE, " the same as ", IMAGE, "?"))`."""

    role: str
    content: str | tuple[str | ImageSlot, ...]
    tokens: tuple[int, ...] = ()  # An assistant's, as sampled. The model is shown these, not the text tokenised anew.
    tools: tuple[str, ...] = ()  # What the model may call from here on, each as the JSON of an OpenAI function.

    def __post_init__(self) -> None:
        if self.role not in _ROLES:
            raise unknown("role", self.role, _ROLES)
        if not isinstance(self.content, str):
            parts = tuple(self.content) or ("",)
            object.__setattr__(self, "content", parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts)
        require(
            all(isinstance(part, str | ImageSlot) for part in self.parts),
            "A message holds text and IMAGE. Give the images themselves beside the messages, in the same order.",
        )

    @property
    def parts(self) -> tuple[str | ImageSlot, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


Conversation = str | Sequence[Message]  # Bare text is one user message: the images, and then the text.


def as_messages(conversation: Conversation, images: int) -> tuple[Message, ...]:
    if isinstance(conversation, str):
        return (Message("user", (*[IMAGE] * images, conversation)),)
    require(conversation, "A conversation needs at least one message.")
    slots = sum(message.parts.count(IMAGE) for message in conversation)
    require(slots == images, f"The messages have places for {slots} image(s), but {images} were given.")
    return tuple(conversation)


def offered_tools(conversation: Conversation) -> list[object]:
    return [] if isinstance(conversation, str) else [json.loads(tool) for one in conversation for tool in one.tools]


def transcript(conversation: Conversation) -> str:
    """The conversation as text, for people to read."""
    if isinstance(conversation, str):
        return conversation
    return "\n".join(
        f"{message.role}: {''.join(part if isinstance(part, str) else '<image>' for part in message.parts)}"
        for message in conversation
    )
