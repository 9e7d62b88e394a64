"""The expected reward over all of a prompt's legal replies: what GRPO tends to as its group grows."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from oddgrid.envs import Env, Example
from oddgrid.io.errors import UserError
from oddgrid.train.algorithms.advantages import EPSILON
from oddgrid.train.algorithms.losses import Scores, Sums

# All other text has probability 1 minus that of the legal replies. Below this floor, that is float32 rounding error.
_LEAST_OTHER = 1e-6


def legal_replies(env: Env, example: Example) -> list[Sequence[str]]:
    if (listing := getattr(env, "legal_replies", None)) is None:
        raise UserError(
            "The exact method needs a task with a legal_replies(example) method. Set objective.name to grpo."
        )
    return [[reply] for reply in listing(example)]


def expected_reward(scores: Scores, *, kl_weight: float = 0.0, entropy_weight: float = 0.0) -> Sums:
    """The expectation is over the legal replies, plus one outcome of reward 0 that stands for all other text."""
    legal, rewards = scores.lengths > 0, scores.advantages[..., 0]
    logp, reference_logp = scores.logp.sum(axis=-1), scores.reference_logp.sum(axis=-1)
    p, reference_p = jnp.where(legal, jnp.exp(logp), 0), jnp.where(legal, jnp.exp(reference_logp), 0)
    other = jnp.maximum(1 - p.sum(axis=1), _LEAST_OTHER)
    reference_other = jnp.maximum(1 - reference_p.sum(axis=1), _LEAST_OTHER)

    mean = jnp.sum(p * rewards, axis=1)
    variance = jnp.sum(p * (rewards - mean[:, None]) ** 2, axis=1) + other * mean**2
    kl = jnp.sum(p * (logp - reference_logp), axis=1) + other * jnp.log(other / reference_other)
    entropy = jnp.sum(jax.lax.stop_gradient(p) * scores.entropy.sum(axis=-1))
    loss = jnp.sum(-mean / (jnp.sqrt(jax.lax.stop_gradient(variance)) + EPSILON) + kl_weight * kl)
    if entropy_weight:
        loss -= entropy_weight * entropy

    # Per token, as GRPO's loss is, so that the two take the same learning rate and KL weight.
    tokens = jnp.sum(scores.lengths.sum(axis=1) / jnp.maximum(legal.sum(axis=1), 1))
    prompts = legal.any(axis=1).sum()
    return {
        "reward": (mean.sum(), prompts),
        "accuracy": (jnp.sum(p * scores.accuracies), prompts),
        "legal_share": (p.sum(), prompts),
        "loss": (loss, tokens),
        "kl": (kl.sum(), tokens),
        "entropy": (entropy, jnp.sum(p * scores.lengths)),
    }
