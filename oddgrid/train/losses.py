"""The objective's settings, and the clipped policy loss and KL penalty of the methods that sample."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from oddgrid.io.errors import require

_MAX_LOG_RATIO = 20.0
_MAX_KL = 10.0
_TITLES = {"grpo": "GRPO", "gspo": "GSPO", "dapo": "DAPO", "dr_grpo": "Dr. GRPO", "exact": "exact RL", "sft": "SFT"}
_CLIP_HIGH, _DAPO_CLIP_HIGH = 1.3, 1.28


@dataclass(frozen=True)
class Objective:
    name: str = "grpo"
    clip_low: float = 0.8  # These two are the ratio's bounds, not epsilons.
    clip_high: float | None = None  # By default 1.3, and under dapo 1.28.
    dual_clip: float = 3.0  # Caps the loss of a token with a negative advantage A at this times -A.
    kl_weight: float = 0.01  # Under dapo and sft it is always 0.
    max_resamples: int = 3  # Under dapo, how often a zero-variance group may be replaced by a new prompt's.
    skip_zero_variance: bool = False  # Saves the passes over zero-variance groups, and so drops their KL term.

    def __post_init__(self) -> None:
        require(self.name in _TITLES, f"objective.name must be one of {', '.join(_TITLES)}, not {self.name!r}.")
        require(
            0 <= self.clip_low <= 1 <= self.upper_bound,
            "objective.clip_low and clip_high are the ratio's bounds, and must enclose 1. For epsilons of 0.2 and "
            "0.28, as TRL and verl have them, give 0.8 and 1.28.",
        )
        require(self.dual_clip > 1, "objective.dual_clip must be above 1.")
        require(self.kl_weight >= 0, "objective.kl_weight cannot be negative.")
        require(self.max_resamples >= 0, "objective.max_resamples cannot be negative.")
        if self.name in ("dapo", "sft"):
            object.__setattr__(self, "kl_weight", 0.0)

    @property
    def upper_bound(self) -> float:
        default = _DAPO_CLIP_HIGH if self.name == "dapo" else _CLIP_HIGH
        return default if self.clip_high is None else self.clip_high

    @property
    def resolved(self) -> dict[str, Any]:
        """Its keys as a run stores them, with the values that apply."""
        return asdict(self) | {"clip_high": self.upper_bound}

    @property
    def title(self) -> str:
        return _TITLES[self.name]

    @property
    def doubt(self) -> str:
        """A warning if `clip_low` looks like an epsilon rather than a bound on the ratio; otherwise empty."""
        if not 0 < self.clip_low < 0.5:
            return ""
        return (
            f"objective.clip_low is the ratio's lower bound, not an epsilon as in TRL and verl. For an epsilon of "
            f"{self.clip_low:g}, give {1 - self.clip_low:g}; for no lower bound, give 0."
        )


class LossSums(NamedTuple):
    """The loss terms as sums. Add them up over all micro-batches and devices, and only then divide by `weight`."""

    policy: Float[Array, ""]
    kl: Float[Array, ""]
    clipped: Float[Array, ""]
    weight: Float[Array, ""]


def token_mask(lengths: Int[Array, "prompts replies"], tokens: int) -> Bool[Array, "prompts replies tokens"]:
    return jnp.arange(tokens) < lengths[..., None]


def loss_weight(lengths: Any, limit: int, objective: Objective) -> Any:
    """What the summed loss of replies of these lengths is divided by. It takes NumPy's arrays and JAX's alike."""
    # Dr. GRPO divides by the tokens that the replies could have had, so a reply's length does not dilute its loss.
    each = {"gspo": lengths > 0, "dr_grpo": (lengths > 0) * limit}.get(objective.name, lengths.clip(max=limit))
    return each.sum(dtype="float32")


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
    if objective.name == "gspo":  # One ratio for the whole reply, and every reply weighs the same.
        weights /= jnp.maximum(lengths, 1)[..., None]
        log_ratio = jnp.sum(weights * log_ratio, axis=-1, keepdims=True)
    ratio = jnp.exp(jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))

    advantage = advantages[..., None]
    plain = -advantage * ratio
    policy = jnp.maximum(plain, -advantage * jnp.clip(ratio, objective.clip_low, objective.upper_bound))
    policy = jnp.where(advantage < 0, jnp.minimum(policy, -advantage * objective.dual_clip), policy)
    kl = jnp.minimum(jnp.expm1(to_reference) - to_reference, _MAX_KL)
    weight = loss_weight(lengths, logp.shape[-1], objective)
    return LossSums(jnp.sum(weights * policy), jnp.sum(weights * kl), jnp.sum(weights * (policy != plain)), weight)
