"""The model under training: which weights learn, and where they live."""

import dataclasses
from dataclasses import dataclass

import jax
import numpy as np

from oddgrid.grpo.settings import ModelSettings, Settings
from oddgrid.runtime.placement import DataParallel
from oddgrid.vlm import VLM, ModelConfig, Pretrained, Processor
from oddgrid.vlm.lora import is_adapter, new_adapters
from oddgrid.vlm.model import Weights


@dataclass(frozen=True)
class Policy:
    """All of the model that stays the same throughout a run."""

    config: ModelConfig
    processor: Processor
    frozen: Weights
    placement: DataParallel


def is_trainable(name: str, settings: ModelSettings) -> bool:
    if settings.lora_rank:
        return is_adapter(name)
    return settings.train_vision or not name.startswith("tower.")


def state_bytes(config: ModelConfig, settings: Settings) -> int:
    """The memory that weights, gradients, two moments and the reference take, from shapes alone."""
    compute = np.dtype(settings.model.dtype).itemsize
    trained = 4 * 4 + (compute if settings.objective.kl_weight else 0)
    weights = VLM(dataclasses.replace(config, lora=settings.model.lora)).weights()
    return sum(x.size * (trained if is_trainable(name, settings.model) else compute) for name, x in weights.items())


def load_policy(
    base: Pretrained, settings: ModelSettings, seed: int, placement: DataParallel
) -> tuple[Policy, Weights]:
    """The policy, and the first values of its trainable weights."""
    config = dataclasses.replace(base.config, lora=settings.lora)

    def place(name: str, weight: np.ndarray) -> jax.Array:
        # Under bfloat16 compute a frozen weight stays as stored, which neither wastes memory nor rounds it.
        widen = is_trainable(name, settings) or settings.dtype == "float32"
        return placement.put(np.asarray(weight, np.float32) if widen else weight)

    weights = base.weights(place) | placement.put(new_adapters(config, seed))
    trainable = {name: weights.pop(name) for name in list(weights) if is_trainable(name, settings)}
    return Policy(config, base.processor, weights, placement), trainable
