"""Examples, and the simplest kind of task: one reply to each, with a reward that runs under `jit`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from jaxtyping import Array, Float
from PIL import Image

from oddgrid.rollout import Call, Episode, Message, single_call


@dataclass(frozen=True)
class Example:
    """The model is shown `images` and `prompt`. The rest is for the curriculum, SFT and the reward."""

    id: str
    prompt: str | tuple[Message, ...]  # Messages say where the images stand. Bare text follows them.
    images: tuple[Callable[[], Image.Image], ...]  # Loaders, called when a batch needs the pixels.
    image_sizes: tuple[tuple[int, int], ...]  # Width and height, to plan batches without reading images.
    target: str  # The reply that SFT teaches.
    answer: Any = None
    difficulty: float = 0.0
    group: str = ""  # Validation accuracy is also reported by group.
    image_digests: tuple[str, ...] = ()  # Of the images' contents. A run is not resumed on other pixels.
    taught_messages: tuple[int, ...] = ()  # The places in `prompt` of earlier replies that SFT teaches too.

    def episode(self, max_tokens: int) -> Episode:
        """The shortest episode: one call, whose reply is the answer."""
        views = tuple(f"{self.id}/{number}" if number else self.id for number in range(len(self.images)))
        loaders = dict(zip(views, self.images, strict=True))
        return Episode(
            self.id, Call("answer", self.prompt, views, max_tokens), single_call, lambda view: loaders[view]()
        )


@dataclass(frozen=True)
class TaskData:
    train: Sequence[Example]
    validation: Sequence[Example]
    description: str  # Says what data this is, wherever its figures appear.
    identity: Any = None  # JSON that changes with the data. A run is not resumed on other data.
    texts: Sequence[str] = ()  # Text of later turns. A new tiny model's tokenizer is also fitted to it.
    contents: Mapping[str, str] = field(default_factory=dict)  # Digests of other code and data that decide the rewards.
    as_first_split: "Callable[[], TaskData] | None" = None  # As it was split for workdirs of versions 1 and 2.


class Task(Protocol):
    """A training task with one reply to each example, and a reward that runs under `jit`.

    Its constructor gets the keys of `config.task` other than `name`, and should only check them, quickly.
    """

    def load(self) -> TaskData:
        """Builds or reads the examples, which may take long."""

    def parse(self, example: Example, reply: str) -> Sequence[float]:
        """Turns a reply into the numbers that `reward` needs, always equally many. It runs outside `jit`."""

    def reward(self, parsed: Float[Array, "prompts replies numbers"]) -> Float[Array, "prompts replies"]:
        """Runs under `jit`."""

    def score(self, example: Example, reply: str) -> float:
        """From 0 to 1. Its mean is reported as accuracy."""
