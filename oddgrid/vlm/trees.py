"""A prompt's replies as a prefix tree, so that the tokens which they share are computed once."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

Tokens = tuple[int, ...]


@struct.dataclass
class Interleaved:
    """What a tree needs besides, if its branches hold later turns with their images."""

    positions: Int[Array, "prompts nodes 3"]
    slots: Int[Array, "prompts nodes"]  # The image feature that is a node's input, or -1.
    scored: Int[Array, "prompts scored"]  # The nodes that predict a reply's token. `paths` then counts among these.
    depth: int = struct.field(pytree_node=False)  # No branch has more nodes.


@struct.dataclass
class TokenTree:
    """A node is a prefix of some reply, and its hidden state predicts the token after that prefix.

    Nodes are in depth-first order. A root is the empty prefix, whose input is the prompt's last token.
    """

    inputs: Int[Array, "prompts nodes"]  # The prefix's last token.
    depths: Int[Array, "prompts nodes"]  # The prefix's length.
    ends: Int[Array, "prompts nodes"]  # One past the node's last descendant.
    replies: Int[Array, "prompts replies tokens"]  # Zeros after the end.
    paths: Int[Array, "prompts replies tokens"]  # The node that predicts each of those tokens.
    interleaved: Interleaved | None = None

    @property
    def depth(self) -> int:
        """No branch has more nodes."""
        return self.interleaved.depth if self.interleaved else self.replies.shape[-1]

    @classmethod
    def of(cls, groups: Sequence[Sequence[Tokens]], nodes: int, replies: int, tokens: int) -> "TokenTree":
        """One tree for each group of replies, on the host, padded to the given sizes."""
        inputs, depths = np.zeros((2, len(groups), nodes), np.int32)
        ends = np.tile(np.arange(1, nodes + 1, dtype=np.int32), (len(groups), 1))
        padded, paths = np.zeros((2, len(groups), replies, tokens), np.int32)
        for row, group in enumerate(groups):
            count, path = 0, paths[row, 0]
            for index, shared in _depth_first(group):
                reply = group[index]
                new = slice(count, count + len(reply) - shared)
                inputs[row, new], depths[row, new] = (0, *reply)[shared:-1], range(shared, len(reply))
                path = np.concatenate([path[:shared], np.arange(new.start, new.stop)])
                ends[row, path] = count = new.stop
                padded[row, index, : len(reply)], paths[row, index, : len(reply)] = reply, path
        arrays: Any = inputs, depths, ends, padded, paths
        return cls(*arrays)

    @classmethod
    def unshared(cls, replies: Int[Array, "prompts replies tokens"]) -> "TokenTree":
        """Each reply as a branch of its own, for tokens that are known only on the device."""
        count, _, tokens = replies.shape
        inputs = jnp.roll(replies, 1, axis=-1).reshape(count, -1)
        nodes = jnp.broadcast_to(jnp.arange(inputs.shape[1]), inputs.shape)
        return cls(inputs, nodes % tokens, (nodes // tokens + 1) * tokens, replies, nodes.reshape(replies.shape))


def sees(
    node: Int[Array, "*#batch"], other: Int[Array, "*#batch"], ends: Int[Array, " nodes"]
) -> Bool[Array, "*batch"]:
    """A node sees itself and its ancestors. A number past the last node neither sees nor is seen."""
    return (other <= node) & (node < ends[other])


def ancestors(node: Int[Array, ""], ends: Int[Array, " nodes"], most: int) -> Int[Array, " most"]:
    """Padded with a number past the last node."""
    others = jnp.arange(len(ends))
    return jnp.flatnonzero(sees(node, others, ends) & (others < node), size=most, fill_value=len(ends))


def count_nodes(group: Sequence[Tokens]) -> int:
    return sum(len(group[index]) - shared for index, shared in _depth_first(group))


def _depth_first(group: Sequence[Tokens]) -> list[tuple[int, int]]:
    """Each reply's index, and how many of its nodes are also those of the reply before it in this order."""
    order, before = [], None
    for index in sorted(range(len(group)), key=lambda index: group[index][:-1]):
        inputs, shared = group[index][:-1], 0
        if before is not None:
            unlike = (place for place, (a, b) in enumerate(zip(before, inputs, strict=False)) if a != b)
            shared = 1 + next(unlike, len(before))
        order.append((index, shared))
        before = inputs
    return order
