"""How much better each reply is than the others to its prompt."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_EPSILON = 1e-6


@jax.jit
def group_advantages(rewards: Float[Array, "prompts replies"]) -> Float[Array, "prompts replies"]:
    """Each reward's standard score within its group; exactly zero throughout a flat group."""
    deviation = rewards.std(axis=1, ddof=1, keepdims=True)
    scores = (rewards - rewards.mean(axis=1, keepdims=True)) / (deviation + _EPSILON)
    # In float32 the mean of equal rewards can miss them by an ulp, which epsilon would magnify.
    return jnp.where((rewards == rewards[:, :1]).all(axis=1, keepdims=True), 0.0, scores)
