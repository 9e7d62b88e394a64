"""The few sizes that prompts and token trees are padded to. Each pair of them that occurs is one compilation."""

from collections.abc import Sequence

import numpy as np

from oddgrid.io.errors import UserError, require
from oddgrid.train.task import Example
from oddgrid.vlm import Bucket, Processor
from oddgrid.vlm.prompts import round_up

_CANDIDATES = 512  # Quantiles at which a bucket may end.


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


def node_bucket(nodes: int, platform: str) -> int:
    """A CPU pays in full for padding and compiles in seconds. An accelerator is the other way round."""
    if platform == "cpu":
        return -(-nodes // 8) * 8 if nodes <= 64 else round_up(nodes, least=8)
    return next(size for power in range(2, 16) if (size := 4**power) >= nodes)


def check_length(example: str, size: Bucket, limit: int) -> None:
    """A prompt that is too long is refused, because cutting it would cut its image."""
    require(
        size.tokens <= limit,
        f"Example {example!r} has {size.tokens} prompt tokens, more than grpo.max_prompt_tokens ({limit}). "
        "Raise that, or lower model.max_pixels.",
    )


def measure(examples: Sequence[Example], processor: Processor, limit: int) -> list[Bucket]:
    """Each prompt's size, with no pixel read."""
    sizes = []
    for example in examples:
        try:
            sizes.append(processor.measure(example.prompt, example.image_sizes))
        except UserError as error:
            raise UserError(f"Example {example.id!r}: {error}") from error
        check_length(example.id, sizes[-1], limit)
    return sizes
