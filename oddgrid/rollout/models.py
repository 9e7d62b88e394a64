"""What the runner asks of a model. A request holds pixels and a prompt, and nothing else of its sample."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from PIL import Image

from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.vlm import Prompt
from oddgrid.vlm.messages import Conversation

TOP_TOKENS = 20  # The most that OpenAI and vLLM return.
CUT_SHORT = ("length", "content_filter")  # The finish reasons of a reply that the model did not end itself.


@dataclass(frozen=True)
class Sampling:
    """Temperature and nucleus (`top_p`) sampling. A local model's reply depends on its seed, not on its batch."""

    temperature: float = 1.0
    seed: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        require(
            0 < self.temperature < math.inf, "A temperature must be above 0. Without `Sampling`, a reply is greedy."
        )
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}.")


@dataclass(frozen=True)
class Request:
    prompt: Conversation  # Text, which follows the images, or messages, which place them.
    images: tuple[Image.Image, ...]
    max_tokens: int
    first_token: bool = False  # Asks for `Reply.first_token`. The text may then end after that token.
    sampling: Sampling | None = None  # None is greedy.
    choices: tuple[str, ...] = ()  # With `first_token`: the words that matter, which may be several tokens long.
    recurs: bool = field(default=False, compare=False)  # Other requests will show this very first image, unchanged.


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int = 0
    reply_tokens: int = 0
    error: str | None = None  # Why the call failed. This is not a wrong answer: the call is tried again.
    first_token: Mapping[str, float] = field(default_factory=dict)  # The likeliest, with their log-probabilities.
    tokens: tuple[int, ...] = field(default=(), compare=False)  # The stop token included. Endpoints give none.
    logp: tuple[float, ...] = field(default=(), compare=False)  # Of each token, at the temperature of its draw.
    finish_reason: str = field(default="", compare=False)  # "stop", "length", "content_filter", or empty if unknown.
    prompt: Prompt | None = field(default=None, compare=False, repr=False)  # Encoded; only if sampled locally.
    refused: tuple[str, ...] = field(default=(), compare=False)  # Fields that an endpoint would not take.
    prefill: str = field(default="", compare=False)  # What the chat template wrote of it, such as `<think>`.

    @property
    def is_cut_off(self) -> bool:
        return self.finish_reason in CUT_SHORT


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
        """The reply to each request."""
