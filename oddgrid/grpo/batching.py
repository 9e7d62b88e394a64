"""From examples to padded micro-batches, in a few sizes that are fixed before training starts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oddgrid.grpo.task import Example
from oddgrid.runtime.errors import require
from oddgrid.vlm import Bucket, ModelConfig, Processor, PromptBatch, collate

_REPLY_BUCKETS = (16, 64, 256)


@dataclass(frozen=True)
class Split:
    """How a step's prompts divide into updates, and each update into micro-batches across the devices."""

    prompts: int
    updates: int
    rows: int  # Prompts in one micro-batch, over all devices.

    @classmethod
    def of(cls, key: str, prompts: int, updates: int, devices: int, micro_batch: int) -> "Split":
        share, left = divmod(prompts, updates * devices)
        require(
            not left,
            f"{key} ({prompts}) cannot be split evenly into {updates} update(s) on {devices} device(s). "
            f"Make it a multiple of {updates * devices}.",
        )
        require(
            share <= micro_batch or share % micro_batch == 0,
            f"{key} ({prompts}) gives each device {share} prompts an update, which parallel.micro_batch "
            f"({micro_batch}) does not divide.",
        )
        return cls(prompts, updates, min(share, micro_batch) * devices)


@dataclass(frozen=True)
class MicroBatch:
    examples: Sequence[Example]
    places: np.ndarray  # Of each prompt in its step's batch. It seeds the replies, whatever the split.
    prompts: PromptBatch


def choose_buckets(sizes: Sequence[Bucket], count: int) -> list[Bucket]:
    """At most `count` nested buckets, smallest first, each the first to hold an equal share of the prompts."""
    reach = np.maximum.accumulate(np.array(sorted(sizes)), axis=0)
    ends = [-(-len(reach) * share // count) - 1 for share in range(1, count + 1)]
    return list(dict.fromkeys(Bucket(*reach[end].tolist()) for end in ends))


def reply_bucket(longest: int, limit: int) -> int:
    """Replies are scored at about their real length, not at the limit."""
    return next((size for size in _REPLY_BUCKETS if longest <= size < limit), limit)


def measure(examples: Sequence[Example], processor: Processor, limit: int) -> list[Bucket]:
    """Each prompt's size. One that is too long is refused, because cutting it would cut its image."""
    sizes = [processor.measure(example.prompt, example.image_sizes) for example in examples]
    for example, size in zip(examples, sizes, strict=True):
        require(
            size.tokens <= limit,
            f"Example {example.id!r} has {size.tokens} prompt tokens, more than grpo.max_prompt_tokens ({limit}). "
            "Raise that, or lower model.max_pixels.",
        )
    return sizes


class Batcher:
    def __init__(
        self,
        examples: Sequence[Example],
        sizes: Sequence[Bucket],
        buckets: int,
        processor: Processor,
        config: ModelConfig,
    ) -> None:
        self.examples = examples
        self.buckets = choose_buckets(sizes, buckets)
        self._sizes, self._processor, self._config = sizes, processor, config

    def updates(self, indices: Sequence[int], split: Split) -> list[list[MicroBatch]]:
        """The micro-batches of each update. Sorting by size within an update saves padding and changes no sum."""
        updates = []
        for places in np.arange(split.prompts).reshape(split.updates, -1):
            by_size = np.array(sorted(places, key=lambda place: self._sizes[indices[place]]), np.int32)
            updates.append([self._collate(indices, rows) for rows in by_size.reshape(-1, split.rows)])
        return updates

    def _collate(self, indices: Sequence[int], places: np.ndarray) -> MicroBatch:
        chosen = [indices[place] for place in places]
        needed = Bucket.around(self._sizes[index] for index in chosen)
        bucket = next(bucket for bucket in self.buckets if bucket.holds(needed))
        examples, prompts = [self.examples[index] for index in chosen], []
        for example in examples:
            images = [load() for load in example.images]
            found = tuple(image.size for image in images)
            require(
                found == example.image_sizes,
                f"Example {example.id!r} declares sizes {example.image_sizes}, but its images have {found}.",
            )
            prompts.append(self._processor.encode(example.prompt, images))
        return MicroBatch(examples, places, collate(prompts, self._config, bucket))
