"""What the runner asks of a model. A request holds pixels and a prompt, and nothing else of its sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL import Image

from oddgrid.runtime.files import Json


@dataclass(frozen=True)
class Request:
    prompt: str
    images: tuple[Image.Image, ...]
    max_tokens: int


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int = 0
    reply_tokens: int = 0
    error: str | None = None  # Why the call failed. A failed call is no wrong answer, and is tried again.


class Model(Protocol):
    @property
    def batch_size(self) -> int:
        """How many requests keep it busy."""

    @property
    def settings(self) -> Json:
        """Its `name`, and everything else that decides its replies."""

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        """The greedy reply to each request."""
