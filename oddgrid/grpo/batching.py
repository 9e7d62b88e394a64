"""From examples to padded micro-batches, in a few sizes that are fixed before training starts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oddgrid.grpo.task import Example
from oddgrid.runtime.errors import require
from oddgrid.runtime.threads import cores, in_groups, map_ahead
from oddgrid.vlm import Bucket, ModelConfig, Processor, PromptBatch, collate

_REPLY_BUCKETS = (16, 64, 256)
_CANDIDATES = 512  # Quantiles at which a bucket may end.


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


def decoded_together(micro_batches: int, micro_batch: int, sample_batch: int) -> int:
    """How many of a step's micro-batches share one decoding loop. All loops are alike, so that is one program."""
    return max(count for count in range(1, max(sample_batch // micro_batch, 1) + 1) if micro_batches % count == 0)


@dataclass(frozen=True)
class MicroBatch:
    """This host's rows. The bucket is the same on all hosts, since each plans the whole batch."""

    examples: Sequence[Example]
    places: np.ndarray  # Of each prompt in its step's batch. It seeds the replies, whatever the split.
    prompts: PromptBatch
    sizes: Sequence[Bucket]  # Before padding.
    bucket: Bucket


def choose_buckets(sizes: Sequence[Bucket], count: int) -> list[Bucket]:
    """At most `count` nested buckets, smallest first, placed to leave the fewest tokens of padding."""
    reach = np.maximum.accumulate(np.array(sorted(sizes)), axis=0)
    ends = np.unique(np.linspace(0, len(reach), _CANDIDATES + 1).round().astype(int))
    # cost[i, j] is the tokens of prompts ends[i] to ends[j], padded to the last of them.
    cost = np.where(ends[:, None] <= ends, (ends - ends[:, None]) * reach[ends - 1, 1], np.inf)
    least, choices = cost[0], []
    for _ in range(count - 1):
        choices.append((least[:, None] + cost).argmin(axis=0))
        least = (least[:, None] + cost).min(axis=0)
    cuts = [len(ends) - 1]
    for choice in reversed(choices):
        cuts.insert(0, choice[cuts[0]])
    return list(dict.fromkeys(Bucket(*reach[ends[cut] - 1].tolist()) for cut in cuts if cut))


def plan_batches(sizes: Sequence[Bucket], split: Split, buckets: Sequence[Bucket]) -> list[tuple[np.ndarray, Bucket]]:
    """Each micro-batch's places and bucket. Sorting by size within an update saves padding and changes no sum."""
    planned = []
    for update in np.arange(split.prompts).reshape(split.updates, -1):
        for places in np.array(sorted(update, key=sizes.__getitem__), np.int32).reshape(-1, split.rows):
            needed = Bucket.around(sizes[place] for place in places)
            planned.append((places, next(bucket for bucket in buckets if bucket.holds(needed))))
    return planned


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

    def updates(self, indices: Sequence[int], split: Split, own_rows: slice = slice(None)) -> list[list[MicroBatch]]:
        """The micro-batches of each update. Only the images of `own_rows` are read."""

        def load(planned: tuple[np.ndarray, Bucket]) -> MicroBatch:
            return self._collate(indices, planned[0][own_rows], planned[1])

        plan = plan_batches([self._sizes[index] for index in indices], split, self.buckets)
        batches = list(map_ahead(load, plan, workers=cores(), ahead=cores()))
        return in_groups(batches, len(batches) // split.updates)

    def _collate(self, indices: Sequence[int], places: np.ndarray, bucket: Bucket) -> MicroBatch:
        examples, prompts = [self.examples[indices[place]] for place in places], []
        for example in examples:
            images = [load() for load in example.images]
            found = tuple(image.size for image in images)
            require(
                found == example.image_sizes,
                f"Example {example.id!r} declares sizes {example.image_sizes}, but its images have {found}.",
            )
            prompts.append(self._processor.encode(example.prompt, images))
        return MicroBatch(examples, places, collate(prompts, self._config, bucket), [p.size for p in prompts], bucket)
