"""The distance-aware reward."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# The paper's.
SIGMA, BETA, FORMAT_WEIGHT = 0.25, 0.3, 0.2


@functools.partial(jax.jit, static_argnames=("sigma", "beta"))
def distance_reward(
    predicted: Float[Array, "*batch 2"],
    answer: Float[Array, "*batch 2"],
    grid: Float[Array, "*batch 2"],
    *,
    sigma: float = SIGMA,
    beta: float = BETA,
) -> Float[Array, "*batch"]:
    """1 for the right cell, and for a near miss a Gaussian of the distance, less `beta`. NaN means no prediction.

    `sigma` is a share of the grid's diagonal.
    """
    squared = jnp.sum(jnp.square(predicted - answer), axis=-1)
    variance = sigma**2 * jnp.sum(jnp.square(grid), axis=-1)
    near = jnp.maximum(jnp.exp(-squared / (2 * variance)) - beta, 0)
    return jnp.where(squared == 0, 1, jnp.nan_to_num(near))


@functools.partial(jax.jit, static_argnames=("binary", "sigma", "beta", "format_weight"))
def total_reward(
    predicted: Float[Array, "*batch 2"],
    answer: Float[Array, "*batch 2"],
    grid: Float[Array, "*batch 2"],
    formatted: Bool[Array, "*batch"],
    *,
    binary: bool = False,
    sigma: float = SIGMA,
    beta: float = BETA,
    format_weight: float = FORMAT_WEIGHT,
) -> Float[Array, "*batch"]:
    """The weighted sum of the distance and format rewards. With `binary` (plain GRPO), a near miss is a miss."""
    near = distance_reward(predicted, answer, grid, sigma=sigma, beta=beta)
    placed = (predicted == answer).all(axis=-1) if binary else near
    return (1 - format_weight) * placed + format_weight * formatted
