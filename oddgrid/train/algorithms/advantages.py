"""Advantages: how much better each reply is than the other replies to the same prompt."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

EPSILON = 1e-6


@jax.jit
def centred_rewards(rewards: Float[Array, "prompts replies"]) -> Float[Array, "prompts replies"]:
    """Each reward less its group's mean; a group whose replies all tie gets zeros."""
    # In float32 the mean of equal rewards can miss them by an ulp, which an optimiser would take for a signal.
    return jnp.where(jnp.ptp(rewards, axis=1, keepdims=True) == 0, 0.0, rewards - rewards.mean(axis=1, keepdims=True))


@jax.jit
def group_advantages(rewards: Float[Array, "prompts replies"]) -> Float[Array, "prompts replies"]:
    """Standardises each prompt's rewards; a group whose replies all tie gets zeros."""
    return centred_rewards(rewards) / (rewards.std(axis=1, ddof=1, keepdims=True) + EPSILON)


def plain_rewards(rewards: Float[Array, "prompts replies"]) -> Float[Array, "prompts replies"]:
    """For a loss that has a baseline of its own."""
    return rewards
