"""All that the trainer knows of what it trains on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from jaxtyping import Array, Float
from PIL import Image


@dataclass(frozen=True)
class Example:
    """The model is shown `images` and `prompt`. The rest is for the curriculum, the warm-up and the reward."""

    id: str
    prompt: str
    images: tuple[Callable[[], Image.Image], ...]  # Loaders, called when a batch needs the pixels.
    image_sizes: tuple[tuple[int, int], ...]  # Width and height, so that batches are planned unread.
    target: str  # The reply that the supervised warm-up teaches.
    answer: Any = None
    difficulty: float = 0.0
    group: str = ""  # Validation accuracy is also reported by group.


@dataclass(frozen=True)
class TaskData:
    train: Sequence[Example]
    validation: Sequence[Example]
    description: str  # Says what data this is, wherever its figures appear.
    identity: Any = None  # JSON that changes with the data. A run is not resumed on other data.


class Task(Protocol):
    """Made from the keys of `config.task` other than `name`. The constructor only checks them, quickly."""

    def load(self) -> TaskData:
        """Builds or reads the examples, which may take long."""

    def parse(self, example: Example, reply: str) -> Sequence[float]:
        """On the host: a fixed count of numbers that hold all that the reward needs."""

    def reward(self, parsed: Float[Array, "prompts replies numbers"]) -> Float[Array, "prompts replies"]:
        """Runs under `jit`."""

    def score(self, example: Example, reply: str) -> float:
        """From 0 to 1. Its mean is reported as accuracy."""
