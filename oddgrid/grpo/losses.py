"""The clipped policy loss and its KL penalty, for GRPO and GSPO."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from oddgrid.runtime.errors import require

_MAX_LOG_RATIO = 20.0
_MAX_KL = 10.0


@dataclass(frozen=True)
class Objective:
    name: str = "grpo"  # Or "gspo": one ratio for the whole reply, and every reply weighs the same.
    clip_low: float = 0.8
    clip_high: float = 1.3
    dual_clip: float = 3.0  # Caps the loss of a token with a negative advantage A at this times -A.
    kl_weight: float = 0.01

    def __post_init__(self) -> None:
        require(self.name in ("grpo", "gspo"), f"objective.name must be grpo or gspo, not {self.name!r}.")
        require(0 <= self.clip_low <= 1 <= self.clip_high, "objective.clip_low and clip_high must enclose 1.")
        require(self.dual_clip > 1, "objective.dual_clip must be above 1.")
        require(self.kl_weight >= 0, "objective.kl_weight cannot be negative.")


class LossSums(NamedTuple):
    """Sums, to be divided by `weight` only once every micro-batch and device has added its own."""

    policy: Float[Array, ""]
    kl: Float[Array, ""]
    clipped: Float[Array, ""]
    weight: Float[Array, ""]


def token_mask(lengths: Int[Array, "prompts replies"], tokens: int) -> Bool[Array, "prompts replies tokens"]:
    return jnp.arange(tokens) < lengths[..., None]


def loss_sums(
    logp: Float[Array, "prompts replies tokens"],
    old_logp: Float[Array, "prompts replies tokens"],
    reference_logp: Float[Array, "prompts replies tokens"],
    advantages: Float[Array, "prompts replies"],
    lengths: Int[Array, "prompts replies"],
    objective: Objective,
) -> LossSums:
    real = token_mask(lengths, logp.shape[-1])
    # Masked and clamped before any exp, or padding and outliers would make the gradient 0 x inf.
    log_ratio = jnp.where(real, logp - old_logp, 0)
    to_reference = jnp.clip(jnp.where(real, reference_logp - logp, 0), -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    weights = real.astype(jnp.float32)
    if objective.name == "gspo":
        weights /= jnp.maximum(lengths, 1)[..., None]
        log_ratio = jnp.sum(weights * log_ratio, axis=-1, keepdims=True)
    ratio = jnp.exp(jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))

    advantage = advantages[..., None]
    plain = -advantage * ratio
    policy = jnp.maximum(plain, -advantage * jnp.clip(ratio, objective.clip_low, objective.clip_high))
    policy = jnp.where(advantage < 0, jnp.minimum(policy, -advantage * objective.dual_clip), policy)
    kl = jnp.minimum(jnp.expm1(to_reference) - to_reference, _MAX_KL)
    return LossSums(*(jnp.sum(weights * term) for term in (policy, kl, policy != plain, jnp.ones(()))))
