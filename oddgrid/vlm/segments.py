"""Attention within each segment of a row, from a kernel that knows only how long each row is."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Heads = Float[Array, "batch length heads width"]
Segments = Int[Array, "batch length"]
# Of queries, keys, values and each row's length. Past that length, its results and gradients may be anything.
Kernel = Callable[[Array, Array, Array, Array], Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def segment_by_segment(kernel: Kernel, q: Heads, k: Heads, v: Heads, segments: Segments) -> Heads:
    """A segment is a run of equal numbers. Their count is known only on the device, hence the custom gradient."""
    ranked = ranks(segments)
    return jax.lax.fori_loop(
        0, ranked.max() + 1, lambda rank, out: out + _attend_one(kernel, ranked, rank, q, k, v), jnp.zeros_like(q)
    )


def ranks(segments: Segments) -> Segments:
    """Numbers each row's segments from 0."""
    return jnp.cumsum(jnp.diff(segments, axis=1, prepend=segments[:, :1]) != 0, axis=1)


def _attend_one(kernel: Kernel, ranked: Segments, rank: Array, *qkv: Heads) -> Heads:
    """Moves each row's segment to its front and back again. The result is zero outside the segment."""
    inside = ranked == rank
    starts, lengths = inside.argmax(axis=1), jnp.maximum(inside.sum(axis=1, dtype=jnp.int32), 1)
    roll = jax.vmap(functools.partial(jnp.roll, axis=0))
    fronted = (roll(jnp.where(inside[..., None, None], x, 0), -starts) for x in qkv)
    return jnp.where(inside[..., None, None], roll(kernel(*fronted, lengths), starts), 0)  # type: ignore[call-arg]


def _forward(kernel: Kernel, *inputs: Array) -> tuple[Heads, tuple[Array, ...]]:
    return segment_by_segment(kernel, *inputs), inputs


def _backward(kernel: Kernel, inputs: tuple[Array, ...], cotangent: Heads) -> tuple[Array | None, ...]:
    qkv, ranked = inputs[:3], ranks(inputs[3])

    def add(rank: Array, gradients: tuple[Array, ...]) -> tuple[Array, ...]:
        own = jax.vjp(functools.partial(_attend_one, kernel, ranked, rank), *qkv)[1](cotangent)
        return jax.tree.map(jnp.add, gradients, own)

    return *jax.lax.fori_loop(0, ranked.max() + 1, add, jax.tree.map(jnp.zeros_like, qkv)), None


segment_by_segment.defvjp(_forward, _backward)
