"""From groups of replies to padded micro-batches, in shapes on which all hosts agree."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from oddgrid.distributed import hosts
from oddgrid.io.errors import require
from oddgrid.io.threads import in_groups
from oddgrid.train.buckets import check_length, node_bucket, partition
from oddgrid.train.losses import token_mask
from oddgrid.train.policy import Policy
from oddgrid.train.settings import GrpoSettings
from oddgrid.vlm import Bucket, ModelConfig, Prompt, PromptBatch, TokenTree
from oddgrid.vlm.prompts import round_up
from oddgrid.vlm.trees import Tokens, count_nodes
from oddgrid.vlm.turns import History, count_scored, extends, join, tree_of_turns

Flops = Callable[[Bucket, int, float], float]  # Of a step's passes over a prompt, its nodes and their mean depth.


@dataclass(frozen=True)
class BatchSplit:
    """How a step's prompts divide into updates, and each update into micro-batches."""

    prompts: int
    updates: int
    micro_batch: int  # Prompts on each device at a time.

    @classmethod
    def of(cls, key: str, prompts: int, updates: int, devices: int, micro_batch: int) -> "BatchSplit":
        share, left = divmod(prompts, updates * devices)
        require(
            not left,
            f"{key} ({prompts}) cannot be split evenly into {updates} update(s) on {devices} device(s). "
            f"Make it a multiple of {updates * devices}.",
        )
        require(
            share <= micro_batch or share % micro_batch == 0,
            f"{key} ({prompts}) gives each device {share} prompts per update, which parallel.micro_batch "
            f"({micro_batch}) does not divide.",
        )
        return cls(prompts, updates, min(share, micro_batch))

    def deal(self, sizes: Sequence[Bucket], host: int, count: int) -> list[list[int]]:
        """For each update, the batch indices that this host takes. All `count` hosts get prompts of similar sizes."""
        updates = in_groups(range(self.prompts), self.prompts // self.updates)
        return [sorted(places, key=sizes.__getitem__)[host::count] for places in updates]


class Branch(NamedTuple):
    """One reply of a group."""

    tokens: Tokens
    weight: float = 1.0  # Its advantage or its reward, as the method has it.
    accuracy: float = 0.0
    logp: Sequence[float] = ()  # Each token's log-probability when it was sampled.
    history: History | None = None  # In a group with later turns, what lies between the prompt and this reply.


@dataclass(frozen=True)
class Group:
    """Replies to one prompt, which become one token tree."""

    example: str  # Its id.
    prompt: Prompt
    branches: list[Branch]
    joined: Prompt | None = None  # In a group with later turns, the prompt with their images too.
    asked: Sequence[Prompt] = ()  # In such a group, each branch's whole prompt.

    @property
    def shown(self) -> Prompt:
        return self.joined or self.prompt

    @property
    def sequences(self) -> list[Tokens]:
        """What follows the prompt in each branch."""
        return [(one.history.tokens if one.history else ()) + one.tokens for one in self.branches]

    @functools.cached_property
    def nodes(self) -> int:
        return count_nodes(self.sequences)

    @functools.cached_property
    def scored(self) -> int:
        """The nodes that need logits. 0 stands for all of them, in a group with no later turn."""
        return count_scored([(one.history, one.tokens) for one in self.branches if one.history])

    @property
    def tokens(self) -> int:
        return self.prompt.size.tokens + sum(len(branch.tokens) for branch in self.branches)


def group_turns(example: str, turns: Sequence[tuple[Prompt, Branch]], config: ModelConfig) -> list[Group]:
    """A reply whose prompt goes on from an earlier one in the list joins that one's tree."""
    trees: list[list[tuple[Prompt, Branch]]] = []
    for prompt, branch in turns:
        if not (tree := next((tree for tree in trees if extends(prompt, tree[0][0])), [])):
            trees.append(tree)
        tree.append((prompt, branch))
    groups = [Group(example, tree[0][0], [branch for _, branch in tree]) for tree in trees]
    return [
        _with_histories(group, [prompt for prompt, _ in tree], config)
        if any(prompt.size != group.prompt.size for prompt, _ in tree)
        else group
        for group, tree in zip(groups, trees, strict=True)
    ]


def _with_histories(group: Group, prompts: Sequence[Prompt], config: ModelConfig) -> Group:
    distinct = {id(prompt): prompt for prompt in prompts}
    joined, histories = join(group.prompt, list(distinct.values()), config)
    own = dict(zip(distinct, histories, strict=True))
    branches = [one._replace(history=own[id(prompt)]) for one, prompt in zip(group.branches, prompts, strict=True)]
    return Group(group.example, group.prompt, branches, joined, prompts)


def split_to_fit(group: Group, holds: Callable[[Group], bool], config: ModelConfig) -> list[Group]:
    """Halves a group's replies until a device `holds` each part. Each has the prompt again."""
    if len(group.branches) < 2 or holds(group):
        return [group]
    prompts = group.asked or [group.prompt] * len(group.branches)
    # In the tree's order, so that the replies which share most stay together.
    order = sorted(range(len(prompts)), key=group.sequences.__getitem__)
    halves = []
    for half in in_groups(order, -(-len(order) // 2)):
        own = Group(group.example, group.prompt, [group.branches[index] for index in half])
        halves.append(_with_histories(own, [prompts[index] for index in half], config) if group.joined else own)
    return [part for half in halves for part in split_to_fit(half, holds, config)]


_PADDING = Group("", Prompt(np.zeros(2, np.int32), (), Bucket(0, 2)), [])


class BatchShape(NamedTuple):
    """The padded sizes of a micro-batch. Each distinct shape is compiled once."""

    bucket: Bucket
    nodes: int
    replies: int
    tokens: int
    scored: int = 0  # Above 0 if the trees hold later turns. Every group must then have histories.
    depth: int = 0  # In such trees, the most nodes in a branch.


@struct.dataclass
class TrainingBatch:
    prompts: PromptBatch
    tree: TokenTree
    lengths: Int[Array, "prompts replies"]  # 0 for padding.
    weights: Float[Array, "prompts replies"]
    accuracies: Float[Array, "prompts replies"]
    sampler_logp: Float[Array, "prompts replies tokens"]

    @property
    def mask(self) -> Bool[Array, "prompts replies tokens"]:
        return token_mask(self.lengths, self.sampler_logp.shape[-1])

    @classmethod
    def of(
        cls, groups: Sequence[Group], shape: BatchShape, collate: Callable[[Sequence[Prompt], Bucket], PromptBatch]
    ) -> "TrainingBatch":
        lengths = np.zeros((len(groups), shape.replies), np.int32)
        weights, accuracies = np.zeros((2, *lengths.shape), np.float32)
        logp = np.zeros((*lengths.shape, shape.tokens), np.float32)
        for row, group in enumerate(groups):
            for column, branch in enumerate(group.branches):
                at = row, column
                lengths[at], weights[at], accuracies[at] = len(branch.tokens), branch.weight, branch.accuracy
                logp[at][: len(branch.logp)] = branch.logp
        if shape.scored:
            turns = [[(one.history, one.tokens) for one in group.branches if one.history] for group in groups]
            tree = tree_of_turns(turns, *shape[1:])
        else:
            tree = TokenTree.of([[branch.tokens for branch in group.branches] for group in groups], *shape[1:4])
        arrays: Any = lengths, weights, accuracies, logp
        return cls(collate([group.shown for group in groups], shape.bucket), tree, *arrays)


def plan_micro_batches(
    groups: Sequence[Group], split: BatchSplit, policy: Policy, settings: GrpoSettings, flops: Flops
) -> list[tuple[list[Group], BatchShape]]:
    """This host's rows of each micro-batch of an update. Grouping them by size saves padding and changes no sum.

    Hosts must run the same programs, though their episodes may have made more or longer trees than the others'.
    """
    for group in groups:
        check_length(group.example, group.prompt.size, settings.max_prompt_tokens)
    rows = split.micro_batch * len(policy.placement.own_devices)
    needs = [[_Needs(*one) for one in own] for own in hosts.gather(list(map(_Needs.of, groups)))]
    shape_for = functools.cache(functools.partial(_shape, policy=policy, settings=settings, flops=flops))

    def costs(one: _Needs) -> tuple[float, float]:
        shape = shape_for(one)
        return flops(shape.bucket, 0, 0), shape.nodes * _node_flops(flops)

    planned = []
    for taken in partition([np.reshape(list(map(costs, own)), (-1, 2)) for own in needs], rows):
        everyones = [own[index] for own, indices in zip(needs, taken, strict=True) for index in indices]
        shape = shape_for(_Needs(*np.max(everyones, axis=0).tolist()))
        own = [groups[index] for index in taken[hosts.index()]]
        if shape.scored:
            own = [g if g.joined else _with_histories(g, [g.prompt] * len(g.branches), policy.config) for g in own]
        planned.append(([*own, *[_PADDING] * (rows - len(own))], shape))
    return planned


def largest_shape(group: Group, policy: Policy, settings: GrpoSettings, flops: Flops) -> BatchShape:
    """What the group's own nodes are padded to, in a micro-batch with the largest prompt."""
    shape = _shape(_Needs.of(group), policy, settings, flops)
    return shape._replace(bucket=Bucket.around([shape.bucket, *policy.buckets]))


class _Needs(NamedTuple):
    """The sizes of a group, or the largest of several."""

    image_tokens: int
    tokens: int
    nodes: int
    replies: int
    later_image_tokens: int
    scored: int
    depth: int
    has_turns: bool

    @classmethod
    def of(cls, group: Group) -> "_Needs":
        size, depth = group.prompt.size, max(map(len, group.sequences), default=0)
        later = group.shown.size.image_tokens - size.image_tokens
        return cls(
            *size, group.nodes, len(group.branches), later, group.scored or group.nodes, depth, bool(group.joined)
        )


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
