"""The distance-aware reward."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

_SIGMA_PER_DIAGONAL = 0.25
_FLOOR = 0.3
_FORMAT_WEIGHT = 0.2


@jax.jit
def distance_reward(
    predicted: Float[Array, "*batch 2"], answer: Float[Array, "*batch 2"], grid: Float[Array, "*batch 2"]
) -> Float[Array, "*batch"]:
    """1 for the right cell, and a Gaussian of the distance for a near miss. NaN means no prediction."""
    squared = jnp.sum(jnp.square(predicted - answer), axis=-1)
    variance = _SIGMA_PER_DIAGONAL**2 * jnp.sum(jnp.square(grid), axis=-1)
    near = jnp.maximum(jnp.exp(-squared / (2 * variance)) - _FLOOR, 0)
    return jnp.where(squared == 0, 1, jnp.nan_to_num(near))


@functools.partial(jax.jit, static_argnames="binary")
def total_reward(
    predicted: Float[Array, "*batch 2"],
    answer: Float[Array, "*batch 2"],
    grid: Float[Array, "*batch 2"],
    formatted: Bool[Array, "*batch"],
    *,
    binary: bool = False,
) -> Float[Array, "*batch"]:
    """With `binary`, plain GRPO's: a near miss earns nothing."""
    placed = (predicted == answer).all(axis=-1) if binary else distance_reward(predicted, answer, grid)
    return (1 - _FORMAT_WEIGHT) * placed + _FORMAT_WEIGHT * formatted
