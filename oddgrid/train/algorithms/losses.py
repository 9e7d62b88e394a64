"""Losses of each token, and normalisers, which say how those are averaged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

PerToken = Float[Array, "prompts replies tokens"]
# Each metric's total and divisor, which meet only once every micro-batch and device has added its own.
Sums = dict[str, tuple[ArrayLike, ArrayLike]]

_MAX_LOG_RATIO = 20.0  # Beyond this an exponential could make a gradient 0 x inf.
_MAX_KL = 10.0


class Scores(NamedTuple):
    """What a loss is given about a micro-batch's tokens. Padding is 0, and only `logp` and `entropy` have gradients."""

    logp: PerToken
    old_logp: PerToken  # Under the weights that sampled the token.
    reference_logp: PerToken  # Under the weights that the phase began with. With no KL term, it is `logp`.
    entropy: PerToken
    advantages: Float[Array, "prompts replies 1"]
    mask: Bool[Array, "prompts replies tokens"]  # False for padding.
    accuracies: Float[Array, "prompts replies"]
    teacher_logp: PerToken  # 0 unless the algorithm `has_teacher`.

    @property
    def lengths(self) -> Int[Array, "prompts replies"]:
        return self.mask.sum(axis=-1)

    @property
    def ratio(self) -> PerToken:
        """The importance ratio of each token."""
        return _exp(self.logp - self.old_logp)

    @property
    def kl(self) -> PerToken:
        """Schulman's k3 estimate of the divergence from the reference."""
        log_ratio = jnp.clip(self.reference_logp - self.logp, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        return jnp.minimum(jnp.expm1(log_ratio) - log_ratio, _MAX_KL)


def clipped_loss(
    scores: Scores, *, clip_low: float = 0.8, clip_high: float = 1.3, dual_clip: float = 3.0
) -> dict[str, PerToken]:
    """PPO's, with a ratio for each token."""
    return _clipped(scores.ratio, scores.advantages, clip_low, clip_high, dual_clip)


def sequence_loss(
    scores: Scores, *, clip_low: float = 0.8, clip_high: float = 1.3, dual_clip: float = 3.0
) -> dict[str, PerToken]:
    """GSPO's, with one ratio for a whole reply: the geometric mean of its tokens'."""
    log_ratio = (scores.logp - scores.old_logp).sum(axis=-1) / jnp.maximum(scores.lengths, 1)
    ratio = jnp.broadcast_to(_exp(log_ratio)[..., None], scores.logp.shape)
    return _clipped(ratio, scores.advantages, clip_low, clip_high, dual_clip)


def distillation_loss(
    scores: Scores, *, clip_low: float = 0.8, clip_high: float = 1.3, dual_clip: float = 3.0
) -> dict[str, PerToken]:
    """PPO's, where a token's advantage is how much likelier the teacher finds it, as log q - log p.

    In expectation, its gradient is that of KL(student || teacher) at each place in the reply.
    """
    advantages = scores.teacher_logp - scores.old_logp
    return _clipped(scores.ratio, advantages, clip_low, clip_high, dual_clip) | {"teacher_kl": -advantages}


def likelihood_loss(scores: Scores) -> PerToken:
    return -scores.logp


def is_policy_gradient(loss: Callable[..., Any]) -> bool:
    """Whether the loss is known to vanish with the advantages. A user's may hold a bonus, which does not."""
    return getattr(loss, "func", loss) in (clipped_loss, sequence_loss)


def _clipped(ratio: PerToken, advantages: Array, low: float, high: float, dual: float) -> dict[str, PerToken]:
    unclipped = -advantages * ratio
    loss = jnp.maximum(unclipped, -advantages * jnp.clip(ratio, low, high))
    loss = jnp.where(advantages < 0, jnp.minimum(loss, -advantages * dual), loss)
    return {"loss": loss, "clipped": loss != unclipped}


def _exp(log_ratio: Array) -> Array:
    return jnp.exp(jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))


# The normalisers take NumPy's arrays and JAX's alike. A reply of length 0 is padding.


def per_token(lengths: Any, limit: int) -> tuple[Any, Any]:
    """Every token of an update weighs the same."""
    return lengths > 0, lengths


def per_reply(lengths: Any, limit: int) -> tuple[Any, Any]:
    """Every reply weighs the same."""
    return 1 / lengths.clip(min=1), lengths > 0


def per_limit(lengths: Any, limit: int) -> tuple[Any, Any]:
    """Dr. GRPO's: it divides by the tokens that the replies could have had, so length does not dilute a loss."""
    return lengths > 0, (lengths > 0) * limit
