"""A task's examples."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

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
    source: str = ""  # The dataset that it comes from, if there are several. Validation is reported by source too.

    def episode(self, max_tokens: int = sys.maxsize) -> Episode:
        """The shortest episode: one call, whose reply is the answer. By default, the model's own limit applies."""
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
    weights: Mapping[str, float] = field(default_factory=dict)  # Each source's share of the prompts, if not by size.
    test: Sequence[Example] = ()  # For eval.py, which otherwise takes the validation examples.
