"""The model under training: which weights learn, and where they live."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from oddgrid.distributed.inference import Replicas
from oddgrid.distributed.placement import Placement, Spread, Strategy
from oddgrid.rollout import JaxModel
from oddgrid.rollout.features import FeatureStore
from oddgrid.train.policy.budget import Budget, is_trainable
from oddgrid.train.settings import Settings
from oddgrid.vlm import Bucket, ModelConfig, Pretrained, Processor, Prompt, PromptBatch, collate
from oddgrid.vlm.lora import new_adapters
from oddgrid.vlm.model import Weights
from oddgrid.vlm.prompts import bucket_for
from oddgrid.vlm.unstacked import for_inference


class Policy:
    """The parts of the model that are fixed for a run: its config, processor, frozen weights and placement.

    Updates span all devices. Episodes run on each host's own, so hosts need not make the same calls.
    """

    def __init__(
        self,
        config: ModelConfig,
        processor: Processor,
        frozen: Weights,
        placement: Strategy,
        settings: Settings,
        buckets: Sequence[Bucket],
        turns: int = 1,
        replicas: Callable[[Sequence[jax.Device], int], Replicas] = Replicas,
    ) -> None:
        """An episode has up to `turns` calls. `replicas` makes the placement for sampling. `--plan` gives its own."""
        self.config, self.processor, self.frozen, self.placement = config, processor, frozen, placement
        self.buckets, counts = buckets, (len(placement.devices), len(placement.own_devices))
        self.budget = Budget(config, settings, *counts, placement.memory_limit(), placement.strategy)
        self.on_host = replicas(placement.own_devices, self.budget.sampling_shards)

        def weights_for_sampling(weights: Weights) -> Weights:
            return {name: for_inference(name, weight, config.compute.dtype) for name, weight in weights.items()}

        self._copy = placement.program(weights_for_sampling, [Spread.SHARDED], Spread.WHOLE)
        self._features: FeatureStore | None = None
        if settings.model.training("encoder") == "frozen":
            self._features = FeatureStore(
                config,
                processor.image_rules,
                self.on_host,
                int(settings.parallel.feature_gb * 1e9),
                connected=settings.model.training("connector") == "frozen",
                buckets=buckets,
                disk_limit=int(settings.parallel.feature_disk_gb * 1e9),
            )
            self._features.weights = self._on_host({name: frozen[name] for name in self._features.names})
        own_prompts = -(-settings.grpo.prompts * self.on_host.shards // len(placement.devices))
        longest_turn = max(bucket.tokens for bucket in buckets) + settings.grpo.max_reply_tokens
        self.model = JaxModel(  # It has weights only while the policy is `serving`.
            config,
            {},
            processor,
            self.on_host,
            batch_size=(settings.parallel.sample_batch or own_prompts) * settings.grpo.replies,
            max_tokens=settings.grpo.max_reply_tokens,
            buckets=buckets,
            images=self._features.images if self._features else None,
            held_bytes=self.budget.held_in_sampling,
            row_tokens=turns * longest_turn,
        )

    def bucket(self, size: Bucket) -> Bucket:
        return bucket_for(size, self.buckets, self.processor.image_rules.padded)

    def collate(self, prompts: Sequence[Prompt], bucket: Bucket) -> PromptBatch:
        """Pads prompts into a batch. If the vision encoder is frozen, image features replace the pixels."""
        if not (self._features and bucket.image_tokens):
            return collate(prompts, self.config, bucket)
        images = self._features.images([prompt.tiles for prompt in prompts], bucket.image_tokens)
        return collate(prompts, self.config, bucket, images)

    @contextlib.contextmanager
    def serving(self, trainable: Weights, most_rows: int) -> Iterator[None]:
        """Every host must take part. The copy of the weights and the cache are freed afterwards. 0 rows is no limit."""
        there = dict(self._features.weights if self._features else {})
        others = {name: weight for name, weight in (self.frozen | trainable).items() if name not in there}
        self.model.replace_weights(there | self._on_host(others))
        self.model.limit_rows(most_rows)
        try:
            yield
        finally:
            self.model.replace_weights({})

    def _on_host(self, weights: Weights) -> Weights:
        """As the engine takes them. Under pmap, most that are in the compute dtype already are not copied."""
        if self.placement.strategy == "fsdp":
            # One at a time: in a single program XLA holds every gathered array twice.
            return {
                name: self.on_host.adopt(self._copy({name: x}), self.placement)[name] for name, x in weights.items()
            }
        dtype = self.config.compute.dtype
        if unfit := {name: x for name, x in weights.items() if x.dtype != dtype or self.budget.unstacks(name)}:
            weights = weights | self._copy(unfit)
        return self.on_host.adopt(weights, self.placement)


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
