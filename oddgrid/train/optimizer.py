"""The optimiser, with each phase's learning rate. Gradients reach it clipped."""

import optax

from oddgrid.train.settings import GrpoSettings, OptimizerSettings, Settings
from oddgrid.vlm.lora import is_adapter
from oddgrid.vlm.model import Weights

_RAMP_UPDATES = 20


def warmup_optimizer(settings: Settings) -> optax.GradientTransformation:
    # No decay: the warm-up stops at an accuracy, so its length is not known.
    rate, ramp = settings.warmup.learning_rate, min(_RAMP_UPDATES, settings.warmup.steps // 4 + 1)
    return _optimizer(optax.linear_schedule(rate / ramp, rate, ramp), settings.optimizer)


def main_optimizer(grpo: GrpoSettings, settings: OptimizerSettings) -> optax.GradientTransformation:
    rate, updates = grpo.learning_rate, grpo.steps * grpo.updates
    if grpo.schedule == "constant":
        return _optimizer(optax.constant_schedule(rate), settings)
    ramp = min(_RAMP_UPDATES, updates // 4 + 1)
    schedule = optax.warmup_cosine_decay_schedule(rate / ramp, rate, ramp, max(updates, ramp + 1), rate / 10)
    return _optimizer(schedule, settings)


def _optimizer(rate: optax.Schedule, settings: OptimizerSettings) -> optax.GradientTransformation:
    beta1, beta2, decay = settings.beta1, settings.beta2, settings.weight_decay
    if settings.name == "adamw":
        return optax.adamw(rate, beta1, beta2, weight_decay=decay)
    return optax.contrib.muon(
        rate,
        beta=beta1,
        weight_decay=decay,
        adam_b1=beta1,
        adam_b2=beta2,
        adam_weight_decay=decay,
        consistent_rms=0.2,  # Steps of AdamW's size, so that one learning rate serves both.
        muon_weight_dimension_numbers=_matrix_axes,
    )


def _matrix_axes(weights: Weights) -> dict[str, optax.contrib.MuonDimensionNumbers | None]:
    """A stacked kernel is one matrix per layer. Embeddings, norms and biases are left to AdamW."""
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return {name: matrix if name.endswith(".kernel") or is_adapter(name) else None for name in weights}
