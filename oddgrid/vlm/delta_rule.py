"""The gated delta rule: a matrix of associations from keys to values, which each token decays and corrects.

For one head and one token: S = exp(g) S;  u = beta (v - S'k);  S = S + k u';  out = S'q.
A token with g = beta = 0 leaves the state as it was, which is how padding is skipped. Its arrays are in float32.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_product = functools.partial(jnp.matmul, precision="high")  # A TPU would otherwise round to bfloat16.

BLOCK = 64  # Tokens that are worked on side by side.

State = Float[Array, "*batch heads key_width value_width"]


class Inputs(NamedTuple):
    q: Float[Array, "*batch length heads key_width"]
    k: Float[Array, "*batch length heads key_width"]
    v: Float[Array, "*batch length heads value_width"]
    g: Float[Array, "*batch length heads"]
    beta: Float[Array, "*batch length heads"]

    def only(self, is_real: Array) -> "Inputs":
        return self._replace(g=self.g * is_real[..., None], beta=self.beta * is_real[..., None])


class Block(NamedTuple):
    """All of a block's work that does not depend on the state that enters it."""

    fresh: Float[Array, "*batch heads block value_width"]  # The updates u, if that state were zero...
    recalled: Float[Array, "*batch heads block key_width"]  # ...and what reads the part that it takes off them.
    queries: Float[Array, "*batch heads block key_width"]  # Decayed from the block's start.
    scores: Float[Array, "*batch heads block block"]
    keys: Float[Array, "*batch heads block key_width"]  # Decayed to its end.
    decay: Float[Array, "*batch heads 1 1"]


def one_token(state: State, token: Inputs) -> tuple[State, Float[Array, "*batch heads value_width"]]:
    """`token` has no axis of length. The old state is read in one pass, and the new one is not read at all."""
    q, k, v, g, beta = token
    decay = jnp.exp(g)[..., None]
    by_query, by_key = (decay * jnp.sum(state * x[..., None], axis=-2) for x in (q, k))
    update = beta[..., None] * (v - by_key)
    out = by_query + jnp.sum(q * k, axis=-1, keepdims=True) * update
    return decay[..., None] * state + k[..., None] * update[..., None, :], out


def prepare(inputs: Inputs) -> Block:
    """The inputs' length is one block."""
    q, k, v = (x.swapaxes(-2, -3) for x in inputs[:3])
    decayed, beta = jnp.cumsum(inputs.g, axis=-2).mT[..., None], inputs.beta.mT[..., None]
    is_earlier = jnp.tri(q.shape[-2], dtype=bool)
    between = jnp.exp(jnp.where(is_earlier, decayed - decayed.mT, -jnp.inf))
    # Each update depends on those before it, which makes a triangular system.
    mixing = _inverse(jnp.tril(beta * _product(k, k.mT) * between, -1))
    solved = _product(mixing, beta * jnp.concatenate([v, jnp.exp(decayed) * k], axis=-1))
    fresh, recalled = jnp.split(solved, [v.shape[-1]], axis=-1)
    last = decayed[..., -1:, :]
    return Block(
        fresh, recalled, jnp.exp(decayed) * q, _product(q, k.mT) * between, jnp.exp(last - decayed) * k, jnp.exp(last)
    )


@jax.custom_jvp
def _inverse(lower: Float[Array, "*batch block block"]) -> Float[Array, "*batch block block"]:
    """Of the identity plus a strictly lower triangle, by joining the inverses of ever larger diagonal blocks.

    It takes only matrix products. LAPACK's solver can deadlock beside collectives on a CPU.
    """
    size = lower.shape[-1]
    parted_at = np.frexp(np.arange(size)[:, None] ^ np.arange(size))[1]  # The level at which two indices' blocks join.
    inverse = jnp.eye(size) - lower * (parted_at == 1)
    for level in range(2, parted_at.max() + 1):
        inverse -= _between(inverse, lower * (parted_at == level))
    return inverse


@_inverse.defjvp
def _inverse_and_change(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_between(inverse, *tangents)


def _between(outer: Array, inner: Array) -> Array:
    return _product(_product(outer, inner), outer)


def one_block(state: State, block: Block) -> tuple[State, Float[Array, "*batch block heads value_width"]]:
    updates = block.fresh - _product(block.recalled, state)
    out = _product(block.queries, state) + _product(block.scores, updates)
    return block.decay * state + _product(block.keys.mT, updates), out.swapaxes(-2, -3)


def in_blocks(state: State, inputs: Inputs) -> tuple[State, Float[Array, "batch length heads value_width"]]:
    """Rows of any length, each from its own state."""
    rows, length = inputs.g.shape[:2]
    count = -(-length // BLOCK)
    size = -(-length // count)

    def cut(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), (0, count * size - length), *[(0, 0)] * (x.ndim - 2)])
        return padded.reshape(rows, count, size, *x.shape[2:]).swapaxes(0, 1)

    state, out = jax.lax.scan(one_block, state, prepare(jax.tree.map(cut, inputs)))
    return state, jax.lax.collapse(out.swapaxes(0, 1), 1, 3)[:, :length]
