"""From graded groups to token trees, in which replies share their prompt and their first tokens."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oddgrid.envs import Group
from oddgrid.io.errors import require
from oddgrid.io.threads import in_groups
from oddgrid.rollout import Outcome
from oddgrid.vlm import Bucket, ModelConfig, Prompt
from oddgrid.vlm.trees import Tokens, count_nodes
from oddgrid.vlm.turns import History, count_scored, extends, join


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

    def deal(self, sizes: Sequence[Bucket], host: int, count: int) -> list[int]:
        """The places in the batch that this host takes. In each update, all `count` hosts get prompts of like sizes."""
        updates = in_groups(range(self.prompts), self.prompts // self.updates)
        return [place for places in updates for place in sorted(places, key=sizes.__getitem__)[host::count]]


class Branch(NamedTuple):
    """One reply of a tree."""

    tokens: Tokens
    advantage: float = 1.0
    accuracy: float = 0.0
    logp: Sequence[float] = ()  # Each token's log-probability when it was sampled.
    history: History | None = None  # In a tree with later turns, what lies between the prompt and this reply.
    teacher_logp: Sequence[float] = ()


@dataclass(frozen=True)
class Tree:
    """Replies to one prompt, or to conversations that go on from it."""

    example: str  # Its id.
    prompt: Prompt
    branches: list[Branch]
    joined: Prompt | None = None  # In a tree with later turns, the prompt with their images too.
    asked: Sequence[Prompt] = ()  # In such a tree, each branch's whole prompt.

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
        """The nodes that need logits. 0 stands for all of them, in a tree with no later turn."""
        return count_scored([(one.history, one.tokens) for one in self.branches if one.history])

    @property
    def tokens(self) -> int:
        return self.prompt.size.tokens + sum(len(branch.tokens) for branch in self.branches)


def trees_of(group: Group, advantages: np.ndarray, mask: Callable[[Outcome], bool], config: ModelConfig) -> list[Tree]:
    """Every reply of an episode has the episode's advantage. A call for the probabilities of choices has no reply."""
    turns = [
        (reply.prompt, Branch(reply.tokens, advantage, accuracy, reply.logp, teacher_logp=turn.teacher_logp))
        for outcome, advantage, accuracy in zip(
            group.outcomes, advantages.tolist(), group.accuracies.tolist(), strict=True
        )
        if not mask(outcome)
        for turn in outcome.turns
        if (reply := turn.reply).prompt
    ]
    return join_turns(group.example.id, turns, config)


def join_turns(example: str, turns: Sequence[tuple[Prompt, Branch]], config: ModelConfig) -> list[Tree]:
    """A reply whose prompt goes on from an earlier one in the list joins that one's tree."""
    families: list[list[tuple[Prompt, Branch]]] = []
    for prompt, branch in turns:
        if not (family := next((family for family in families if extends(prompt, family[0][0])), [])):
            families.append(family)
        family.append((prompt, branch))
    trees = []
    for family in families:
        prompts, branches = zip(*family, strict=True)
        tree = Tree(example, prompts[0], list(branches))
        has_later_turns = any(prompt.size != tree.prompt.size for prompt in prompts)
        trees.append(with_histories(tree, prompts, config) if has_later_turns else tree)
    return trees


def with_histories(tree: Tree, prompts: Sequence[Prompt], config: ModelConfig) -> Tree:
    distinct = {id(prompt): prompt for prompt in prompts}
    joined, histories = join(tree.prompt, list(distinct.values()), config)
    own = dict(zip(distinct, histories, strict=True))
    branches = [one._replace(history=own[id(prompt)]) for one, prompt in zip(tree.branches, prompts, strict=True)]
    return Tree(tree.example, tree.prompt, branches, joined, prompts)


def split_to_fit(tree: Tree, holds: Callable[[Tree], bool], config: ModelConfig) -> list[Tree]:
    """Halves a tree's replies until a device `holds` each part. Each has the prompt again."""
    if len(tree.branches) < 2 or holds(tree):
        return [tree]
    prompts = tree.asked or [tree.prompt] * len(tree.branches)
    # In the tree's order, so that the replies which share most stay together.
    order = sorted(range(len(prompts)), key=tree.sequences.__getitem__)
    halves = []
    for half in in_groups(order, -(-len(order) // 2)):
        own = Tree(tree.example, tree.prompt, [tree.branches[index] for index in half])
        halves.append(with_histories(own, [prompts[index] for index in half], config) if tree.joined else own)
    return [part for half in halves for part in split_to_fit(half, holds, config)]
