"""From token trees to padded micro-batches, in shapes on which all hosts agree."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from oddgrid.distributed import hosts
from oddgrid.train.batching.buckets import check_length, node_bucket, partition
from oddgrid.train.batching.trees import BatchSplit, Tree, with_histories
from oddgrid.train.policy.policy import Policy
from oddgrid.train.settings import GrpoSettings
from oddgrid.vlm import Bucket, Prompt, PromptBatch, TokenTree
from oddgrid.vlm.prompts import round_up
from oddgrid.vlm.turns import tree_of_turns

Flops = Callable[[Bucket, int, float], float]  # Of a step's passes over a prompt, its nodes and their mean depth.


_PADDING = Tree("", Prompt(np.zeros(2, np.int32), (), Bucket(0, 2)), [])


class BatchShape(NamedTuple):
    """The padded sizes of a micro-batch. Each distinct shape is compiled once."""

    bucket: Bucket
    nodes: int
    replies: int
    tokens: int
    scored: int = 0  # Above 0 if the trees hold later turns. Every tree must then have histories.
    depth: int = 0  # In such trees, the most nodes in a branch.


@struct.dataclass
class TrainingBatch:
    prompts: PromptBatch
    tree: TokenTree
    lengths: Int[Array, "prompts replies"]  # 0 for padding.
    advantages: Float[Array, "prompts replies"]
    accuracies: Float[Array, "prompts replies"]
    sampler_logp: Float[Array, "prompts replies tokens"]
    teacher_logp: Float[Array, "prompts replies tokens"]

    @property
    def mask(self) -> Bool[Array, "prompts replies tokens"]:
        return jnp.arange(self.sampler_logp.shape[-1]) < self.lengths[..., None]

    @classmethod
    def of(
        cls, trees: Sequence[Tree], shape: BatchShape, collate: Callable[[Sequence[Prompt], Bucket], PromptBatch]
    ) -> "TrainingBatch":
        lengths = np.zeros((len(trees), shape.replies), np.int32)
        advantages, accuracies = np.zeros((2, *lengths.shape), np.float32)
        logp, teacher_logp = np.zeros((2, *lengths.shape, shape.tokens), np.float32)
        for row, tree in enumerate(trees):
            for column, branch in enumerate(tree.branches):
                at = row, column
                lengths[at], advantages[at], accuracies[at] = len(branch.tokens), branch.advantage, branch.accuracy
                logp[at][: len(branch.logp)] = branch.logp
                teacher_logp[at][: len(branch.teacher_logp)] = branch.teacher_logp
        if shape.scored:
            turns = [[(one.history, one.tokens) for one in tree.branches if one.history] for tree in trees]
            nodes = tree_of_turns(turns, *shape[1:])
        else:
            nodes = TokenTree.of([[branch.tokens for branch in tree.branches] for tree in trees], *shape[1:4])
        arrays: Any = lengths, advantages, accuracies, logp, teacher_logp
        return cls(collate([tree.shown for tree in trees], shape.bucket), nodes, *arrays)


def plan_micro_batches(
    trees: Sequence[Tree], split: BatchSplit, policy: Policy, settings: GrpoSettings, flops: Flops
) -> list[tuple[list[Tree], BatchShape]]:
    """This host's rows of each micro-batch of an update. Sorting them by size saves padding and changes no sum.

    Hosts must run the same programs, though their episodes may have made more or longer trees than the others'.
    """
    for tree in trees:
        check_length(tree.example, tree.prompt.size, settings.max_prompt_tokens)
    rows = split.micro_batch * len(policy.placement.own_devices)
    needs = [[_Needs(*one) for one in own] for own in hosts.gather(list(map(_Needs.of, trees)))]
    shape_for = functools.cache(functools.partial(_shape, policy=policy, settings=settings, flops=flops))

    def costs(one: _Needs) -> tuple[float, float]:
        shape = shape_for(one)
        return flops(shape.bucket, 0, 0), shape.nodes * _node_flops(flops)

    planned = []
    for taken in partition([np.reshape(list(map(costs, own)), (-1, 2)) for own in needs], rows):
        everyones = [own[index] for own, indices in zip(needs, taken, strict=True) for index in indices]
        shape = shape_for(_Needs(*np.max(everyones, axis=0).tolist()))
        own = [trees[index] for index in taken[hosts.index()]]
        if shape.scored:
            own = [
                one if one.joined else with_histories(one, [one.prompt] * len(one.branches), policy.config)
                for one in own
            ]
        planned.append(([*own, *[_PADDING] * (rows - len(own))], shape))
    return planned


def largest_shape(tree: Tree, policy: Policy, settings: GrpoSettings, flops: Flops) -> BatchShape:
    """What the tree's own nodes are padded to, in a micro-batch with the largest prompt."""
    shape = _shape(_Needs.of(tree), policy, settings, flops)
    return shape._replace(bucket=Bucket.around([shape.bucket, *policy.buckets]))


class _Needs(NamedTuple):
    """The sizes of a tree, or the largest of several."""

    image_tokens: int
    tokens: int
    nodes: int
    replies: int
    later_image_tokens: int
    scored: int
    depth: int
    has_turns: bool

    @classmethod
    def of(cls, tree: Tree) -> "_Needs":
        size, depth = tree.prompt.size, max(map(len, tree.sequences), default=0)
        later = tree.shown.size.image_tokens - size.image_tokens
        return cls(*size, tree.nodes, len(tree.branches), later, tree.scored or tree.nodes, depth, bool(tree.joined))


def _shape(needs: _Needs, policy: Policy, settings: GrpoSettings, flops: Flops) -> BatchShape:
    bucket, limit = policy.bucket(Bucket(needs.image_tokens, needs.tokens)), settings.max_reply_tokens
    replies = round_up(needs.replies, settings.replies) if needs.replies > 1 else 1
    if not needs.has_turns:
        nodes = node_bucket(needs.nodes, flops(bucket, 0, 0) / _node_flops(flops), policy.placement.devices[0].platform)
        return BatchShape(bucket, min(nodes, replies * limit), replies, limit)
    # These trees are large on any device. Their other sizes follow from their nodes, to keep the shapes few.
    nodes, tile = round_up(needs.nodes, 64), policy.config.vision.tile_tokens or 1
    shown = (bucket.image_tokens + _halved(nodes, needs.later_image_tokens)) // tile * tile
    scored, depth = _halved(nodes, needs.scored), _halved(nodes, needs.depth)
    replies = 2 * 4 ** ((replies - 1).bit_length() // 2)  # 2, 8, 32 and so on: a padded reply adds no node.
    return BatchShape(Bucket(shown, bucket.tokens), nodes, replies, limit, scored, depth)


def _node_flops(flops: Flops) -> float:
    return flops(Bucket(0, 0), 1, 0)


def _halved(size: int, needed: int) -> int:
    """The size, halved for as long as it holds what is needed."""
    return size >> ((size // needed).bit_length() - 1) if needed else 0
