"""The few sizes that prompts and token trees are padded to. Each pair of them that occurs is one compilation."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from oddgrid.envs.examples import Example
from oddgrid.io.errors import UserError, require
from oddgrid.vlm import Bucket, Processor
from oddgrid.vlm.prompts import round_up

_CANDIDATES = 512  # Quantiles at which a bucket may end.
_FEW_NODES = 64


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


def node_bucket(nodes: int, prompt_cost: float, platform: str) -> int:
    """Rounds up by at most a quarter of the tree's work, where its prompt costs as much as `prompt_cost` nodes.

    Beside a costly prompt that would be too much for short replies, so they have a size of their own.
    A CPU pays more for padding, but its step has so few trees that finer sizes would be compiled in most steps.
    """
    if platform == "cpu":
        return -(-nodes // 8) * 8 if nodes <= 64 else round_up(nodes, least=8)
    step = 1 << (max(int(prompt_cost + nodes) // 4, _FEW_NODES).bit_length() - 1)
    return _FEW_NODES if nodes <= _FEW_NODES else -(-nodes // step) * step


def partition(costs: Sequence[Float[np.ndarray, "trees 2"]], rows: int) -> list[list[list[int]]]:
    """Deals each host's trees into micro-batches of `rows`, and gives their indices by micro-batch and by host.

    A tree's two costs are those of its padded prompt and of its padded nodes, and a micro-batch pays the largest of
    each on any host. The costliest tree that is left goes next, with those beside which least is lost to padding.
    """
    left = [np.argsort(-own.sum(axis=1), kind="stable") for own in costs]
    batches = []
    while len(remaining := np.concatenate([own[order] for own, order in zip(costs, left, strict=True)])):
        first = remaining[remaining.sum(axis=1).argmax()]
        options = []
        for shape in itertools.product(
            *(np.unique(own[own >= least]) for own, least in zip(remaining.T, first, strict=True))
        ):
            taken = [order[(own[order] <= shape).all(axis=1)][:rows] for own, order in zip(costs, left, strict=True)]
            if all(len(some) == min(rows, len(order)) for some, order in zip(taken, left, strict=True)):
                used = sum(own[some].sum() for own, some in zip(costs, taken, strict=True))
                options.append((sum(shape) * rows * len(costs) - used, taken))
        taken = min(options, key=lambda option: option[0])[1]
        batches.append([some.tolist() for some in taken])
        left = [order[~np.isin(order, some)] for order, some in zip(left, taken, strict=True)]
    return batches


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
