"""The model under training: which weights learn, and where they live."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import jax
import numpy as np

from oddgrid.grpo.settings import ModelSettings, Settings
from oddgrid.runtime.placement import Kind, Placement, Program
from oddgrid.vlm import VLM, ModelConfig, Pretrained, Processor
from oddgrid.vlm.lora import is_adapter, new_adapters
from oddgrid.vlm.model import Weights

# Of a device's memory, what may be held while sampling. The rest is for the prompts' activations.
_ROOM_FOR_SAMPLING = 0.85


@dataclass(frozen=True)
class Policy:
    """All of the model that stays the same throughout a run."""

    config: ModelConfig
    processor: Processor
    frozen: Weights
    placement: Placement
    sampler_kind: Kind = Kind.SHARED  # `WHOLE` if FSDP gathers the weights once a step, and not at every token.

    def sampler_weights(self, trainable: Weights) -> Weights:
        """All the weights, in the compute dtype. Only those that must change are copied."""
        weights, dtype = self.frozen | trainable, self.config.compute.dtype
        if self.sampler_kind is Kind.WHOLE:
            # One at a time: in a single program XLA holds every gathered array twice.
            return {name: self._cast({name: x})[name] for name, x in weights.items()}
        unfit = {name: x for name, x in weights.items() if x.dtype != dtype}
        return weights | (self._cast(unfit) if unfit else {})

    @functools.cached_property
    def _cast(self) -> Program:
        return cast_program(self.placement, self.config.compute.dtype, self.sampler_kind)


def cast_program(placement: Placement, dtype: str, kind: Kind) -> Program:
    def cast(weights: Weights) -> Weights:
        return {name: jax.numpy.array(weight, dtype, copy=True) for name, weight in weights.items()}

    return placement.program(cast, [Kind.SHARED], kind)


def is_trainable(name: str, settings: ModelSettings) -> bool:
    if settings.lora_rank:
        return is_adapter(name)
    return settings.train_vision or not name.startswith("tower.")


def weight_shapes(config: ModelConfig, settings: ModelSettings) -> Weights:
    return VLM(dataclasses.replace(config, lora=settings.lora)).weights()


def state_bytes(config: ModelConfig, settings: Settings) -> int:
    """The memory that weights, gradients, two moments and the reference take, from shapes alone."""
    compute = np.dtype(settings.model.dtype).itemsize
    trained = 4 * 4 + (compute if settings.objective.kl_weight else 0)
    weights = weight_shapes(config, settings.model)
    return sum(x.size * (trained if is_trainable(name, settings.model) else compute) for name, x in weights.items())


def sampler_kind(config: ModelConfig, settings: Settings, placement: Placement, limit: int | None) -> Kind:
    """`WHOLE` if the weights are sharded and a copy fits `limit` bytes, beside the state and the longest caches."""
    if placement.strategy == "pmap":
        return Kind.SHARED
    decoder, grpo, devices = config.decoder, settings.grpo, len(placement.devices)
    prompts = min(max(settings.parallel.sample_batch, settings.parallel.micro_batch), grpo.prompts // devices)
    cached = prompts * (grpo.max_prompt_tokens + grpo.replies * grpo.max_reply_tokens)
    values = sum(x.size for x in weight_shapes(config, settings.model).values())
    values += cached * 2 * decoder.layers * decoder.key_heads * decoder.head_width
    needed = state_bytes(config, settings) / devices + values * np.dtype(settings.model.dtype).itemsize
    return Kind.WHOLE if needed <= _ROOM_FOR_SAMPLING * (limit or math.inf) else Kind.SHARED


def load_policy(base: Pretrained, settings: Settings, placement: Placement) -> tuple[Policy, Weights]:
    """The policy, and the first values of its trainable weights."""
    model = settings.model
    config = dataclasses.replace(base.config, lora=model.lora)

    def place(name: str, weight: np.ndarray) -> jax.Array:
        # Under bfloat16 compute a frozen weight stays as stored, which neither wastes memory nor rounds it.
        widen = is_trainable(name, model) or model.dtype == "float32"
        return placement.put({name: np.asarray(weight, np.float32) if widen else weight})[name]

    weights = base.weights(place) | placement.put(new_adapters(config, settings.seed))
    trainable = {name: weights.pop(name) for name in list(weights) if is_trainable(name, model)}
    kind = sampler_kind(config, settings, placement, placement.memory_limit())
    return Policy(config, base.processor, weights, placement, kind), trainable
