"""The model under training: which weights learn, and where they live."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from oddgrid.distributed.placement import Placement, Program, Spread
from oddgrid.rollout import JaxModel
from oddgrid.rollout.features import FeatureStore
from oddgrid.train.env import most_turns
from oddgrid.train.settings import ModelSettings, Settings
from oddgrid.vlm import VLM, Bucket, ModelConfig, Pretrained, Processor, Prompt, PromptBatch, collate
from oddgrid.vlm.lora import is_adapter, new_adapters
from oddgrid.vlm.model import Weights, part_of
from oddgrid.vlm.prompts import bucket_for

# Of a device's memory, what may be held while sampling. The rest is for the prompts' activations.
_ROOM_FOR_SAMPLING = 0.85
# Episodes diverge and end at different turns, so their batches come in every size. On an accelerator, or with fewer
# weights than this, padding them all to one size takes less time than compiling for each.
_SMALL_MODEL = 5_000_000


class Policy:
    """The parts of the model that are fixed for a run: its config, processor, frozen weights and placement.

    Updates span all devices. Episodes run on each host's own, so hosts need not make the same calls.
    """

    def __init__(
        self,
        config: ModelConfig,
        processor: Processor,
        frozen: Weights,
        placement: Placement,
        settings: Settings,
        buckets: Sequence[Bucket],
    ) -> None:
        self.config, self.processor, self.frozen, self.placement = config, processor, frozen, placement
        self._settings, self._buckets = settings, buckets
        self._gathers = placement.strategy == "fsdp" and has_room_for_a_copy(
            config, settings, len(placement.devices), placement.memory_limit()
        )
        self.on_host = placement.on_host("pmap" if self._gathers else placement.strategy)
        self._cast = cast_program(placement, config.compute.dtype, Spread.WHOLE if self._gathers else Spread.SHARED)
        is_small = sum(weight.size for weight in VLM(config).weights().values()) < _SMALL_MODEL
        self._pads_batches = most_turns(settings.task) > 1 and (is_small or placement.devices[0].platform != "cpu")
        self._features: FeatureStore | None = None
        if settings.model.training("encoder") == "frozen":
            limit, connected = int(settings.parallel.feature_gb * 1e9), settings.model.training("connector") == "frozen"
            self._features = FeatureStore(
                config, processor.image_rules, self.on_host, limit, connected=connected, buckets=buckets
            )
            self._features.weights = self._on_host({name: frozen[name] for name in self._features.names})

    def bucket(self, size: Bucket) -> Bucket:
        return bucket_for(size, self._buckets, self.processor.image_rules.padded)

    def collate(self, prompts: Sequence[Prompt], bucket: Bucket) -> PromptBatch:
        """Pads prompts into a batch. If the vision encoder is frozen, image features replace the pixels."""
        return self._features.collate(prompts, bucket) if self._features else collate(prompts, self.config, bucket)

    def model(self, batch_size: int, buckets: Sequence[Bucket] = ()) -> JaxModel:
        """The policy as a `Model`, which has weights only while it is `serving`."""
        return JaxModel(
            self.config,
            {},
            self.processor,
            self.on_host,
            batch_size=batch_size,
            max_tokens=self._settings.grpo.max_reply_tokens,
            buckets=buckets or self._buckets,
            collate=self.collate,
            padded_group=self._settings.grpo.replies if self._pads_batches else 0,
            prefix_bytes=self._room_for_prefixes(),
        )

    @contextlib.contextmanager
    def serving(self, model: JaxModel, trainable: Weights) -> Iterator[None]:
        """Every host must take part. The copy of the weights is freed afterwards."""
        there = dict(self._features.weights if self._features else {})
        model.replace_weights(
            there | self._on_host({k: v for k, v in (self.frozen | trainable).items() if k not in there})
        )
        try:
            yield
        finally:
            model.replace_weights({})

    def _room_for_prefixes(self) -> int | None:
        """Bytes for the prefix cache: half of what sampling leaves free. None (the default) if memory is unknown."""
        if self.on_host.strategy == "fsdp":
            return 0  # Every piece of a prompt would gather all the weights.
        if not (memory := self.placement.memory_limit()):
            return None
        needed = _sampling_bytes(self.config, self._settings, len(self.placement.devices), self.placement.strategy)
        return max(int(_ROOM_FOR_SAMPLING * memory - needed) // 2, 0)

    def _on_host(self, weights: Weights) -> Weights:
        """In the compute dtype. Only those that must change are copied."""
        if self._gathers:
            # One at a time: in a single program XLA holds every gathered array twice.
            weights = {name: self._cast({name: x})[name] for name, x in weights.items()}
        elif unfit := {name: x for name, x in weights.items() if x.dtype != self.config.compute.dtype}:
            weights = weights | self._cast(unfit)
        return self.on_host.adopt(weights, self.placement)


def cast_program(placement: Placement, dtype: str, spread: Spread) -> Program:
    def copy_weights(weights: Weights) -> Weights:
        return {name: jax.numpy.array(weight, dtype, copy=True) for name, weight in weights.items()}

    return placement.program(copy_weights, [Spread.SHARED], spread)


def is_trainable(name: str, config: ModelConfig, settings: ModelSettings) -> bool:
    training = settings.training(part_of(name, config))
    return training == "whole" or (training == "lora" and is_adapter(name))


def weight_shapes(config: ModelConfig, settings: ModelSettings) -> Weights:
    return VLM(dataclasses.replace(config, lora=settings.lora)).weights()


def state_bytes(config: ModelConfig, settings: Settings) -> int:
    """The memory that weights, gradients, two moments and the reference take, from shapes alone."""
    compute = np.dtype(settings.model.dtype).itemsize
    trained = 4 * 4 + (compute if settings.objective.kl_weight else 0)
    weights = weight_shapes(config, settings.model)
    return sum(
        x.size * (trained if is_trainable(name, config, settings.model) else compute) for name, x in weights.items()
    )


def has_room_for_a_copy(config: ModelConfig, settings: Settings, devices: int, memory: int | None) -> bool:
    """Whether all the weights fit each device, beside its part of the state and the longest caches."""
    return _sampling_bytes(config, settings, devices, "fsdp") <= _ROOM_FOR_SAMPLING * (memory or math.inf)


def _sampling_bytes(config: ModelConfig, settings: Settings, devices: int, strategy: str) -> float:
    """On a device that samples from whole weights. Under pmap only those that are trained need a copy."""
    grpo, is_sharded = settings.grpo, strategy == "fsdp"
    prompts = min(max(settings.parallel.sample_batch, settings.parallel.micro_batch), grpo.prompts // devices)
    cached = prompts * (grpo.max_prompt_tokens + grpo.replies * grpo.max_reply_tokens)
    weights = weight_shapes(config, settings.model)
    values = sum(x.size for name, x in weights.items() if is_sharded or is_trainable(name, config, settings.model))
    values += cached * config.decoder.cached_values
    held = state_bytes(config, settings) / (devices if is_sharded else 1)
    return held + values * np.dtype(settings.model.dtype).itemsize


def load_weights(base: Pretrained, settings: Settings, placement: Placement) -> tuple[ModelConfig, Weights, Weights]:
    """The model's config with its adapters, its frozen weights, and the first values of its trainable ones."""
    model = settings.model
    config = dataclasses.replace(base.config, lora=model.lora)

    def place(name: str, weight: np.ndarray) -> jax.Array:
        # Under bfloat16 compute a frozen weight stays as stored, which neither wastes memory nor rounds it.
        widen = is_trainable(name, config, model) or model.dtype == "float32"
        return placement.put({name: np.asarray(weight, np.float32) if widen else weight})[name]

    weights = base.weights(place) | placement.put(new_adapters(config, settings.seed))
    trainable = {name: weights.pop(name) for name in list(weights) if is_trainable(name, config, model)}
    return config, weights, trainable
