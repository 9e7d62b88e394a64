"""RLOO's advantages with CISPO's loss and an entropy bonus. Copy this file anywhere, and change it.

python train.py --config=configs/grpo_curriculum.py:cpu --config.objective.name=examples/own_algorithm.py:RLOO_CISPO

A keyword-only parameter is a config key, as in --config.objective.bonus=0.05.
"""

import jax
import jax.numpy as jnp

from oddgrid.train import Algorithm, Scores


def leave_one_out(rewards: jax.Array) -> jax.Array:
    """Each reward less the mean of the other replies to its prompt. A row holds one prompt's rewards."""
    others = (rewards.sum(axis=1, keepdims=True) - rewards) / (rewards.shape[1] - 1)
    return rewards - others


def cispo(scores: Scores, *, max_ratio: float = 5.0, bonus: float = 0.01) -> jax.Array:
    """Each token's loss. The ratio is clipped and held constant, so no token loses its gradient."""
    ratio = jax.lax.stop_gradient(jnp.minimum(scores.ratio, max_ratio))
    return -ratio * scores.advantages * scores.logp - bonus * scores.entropy


RLOO_CISPO = Algorithm("RLOO with CISPO", advantages=leave_one_out, loss=cispo)
