"""What the runner asks of a model. A request holds pixels and a prompt, and nothing else of its sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from PIL import Image

from oddgrid.runtime.files import Json

TOP_TOKENS = 20  # The most that OpenAI and vLLM return.


@dataclass(frozen=True)
class Request:
    prompt: str
    images: tuple[Image.Image, ...]
    max_tokens: int
    first_token: bool = False  # Asks for `Reply.first_token`. The text may then end after that token.


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int = 0
    reply_tokens: int = 0
    error: str | None = None  # Why the call failed. A failed call is no wrong answer, and is tried again.
    first_token: Mapping[str, float] = field(default_factory=dict)  # The likeliest, with their log-probabilities.


class Model(Protocol):
    @property
    def batch_size(self) -> int:
        """How many requests keep it busy."""

    @property
    def settings(self) -> Json:
        """Its `name`, and everything else that decides its replies."""

    def input_pixels(self, size: tuple[int, int]) -> int:
        """The area that a picture of this size has by the time that the model sees it, as far as is known."""

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        """The greedy reply to each request."""
