"""Runs the frozen part of the vision tower once for each image, however many prompts show it."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import cachetools
import jax
import numpy as np

from oddgrid.distributed.placement import Placement, Spread
from oddgrid.io.threads import in_groups
from oddgrid.vlm import VLM, Bucket, ModelConfig, Prompt, PromptBatch, collate
from oddgrid.vlm.family import ImageRules
from oddgrid.vlm.model import part_of
from oddgrid.vlm.prompts import Encoded, Features, Patches, collate_patches

# Patches on each device in one call, or one tile's if that is more. A CPU is busy with few, and pays for padding.
_CPU_PATCHES, _ACCELERATOR_PATCHES = 256, 4096


class FeatureStore:
    """Keeps each tile's features in this host's memory, by its pixels. When it is full, the least recently used go."""

    def __init__(
        self,
        config: ModelConfig,
        rules: ImageRules,
        placement: Placement,
        limit: int,
        *,
        connected: bool = True,
        buckets: Sequence[Bucket] = (),
    ) -> None:
        """`limit` is in bytes. Unless `connected`, it keeps the encoder's output, for a connector that is learning."""
        shapes = VLM(config).weights()

        def encode_images(weights: Mapping[str, Any], patches: Patches) -> jax.Array:
            model = VLM.with_weights(config, {**shapes, **weights})
            return model.encode_images(patches).levels if connected else model.tower.encode(patches)

        parts = ("encoder", "connector") if connected else ("encoder",)
        self.names = [name for name in shapes if part_of(name, config) in parts]  # Of the weights that it needs.
        self.weights: Mapping[str, Any] = {}
        self._config, self._rules, self._placement, self._buckets = config, rules, placement, buckets
        self._stage = Features if connected else Encoded
        self._like = lambda tokens: jax.eval_shape(
            lambda *inputs: encode_images(*inputs)[0], shapes, collate_patches([[]], config, tokens)
        )
        self._program = placement.program(encode_images, (Spread.SHARED, Spread.BATCH), Spread.BATCH)
        self._known: cachetools.LRUCache[bytes, np.ndarray] = cachetools.LRUCache(limit, lambda x: x.nbytes)

    def clear(self) -> None:
        self._known.clear()

    def collate(self, prompts: Sequence[Prompt], bucket: Bucket) -> PromptBatch:
        """As `vlm.collate`, with features in place of pixels."""
        tiles = {key: tile for prompt in prompts for key, tile in zip(prompt.tile_keys, prompt.tiles, strict=True)}
        if not bucket.image_tokens:
            return collate(prompts, self._config, bucket)
        found = {key: self._known[key] for key in tiles if key in self._known}
        found |= self._encode({key: tile for key, tile in tiles.items() if key not in found})
        # Features even for prompts without images, since other hosts run the same program on prompts with some.
        any_tile = next(iter(found.values())) if found else self._like(bucket.image_tokens)
        levels = np.zeros((len(prompts), any_tile.shape[0], bucket.image_tokens, any_tile.shape[-1]), any_tile.dtype)
        for row, prompt in zip(levels, prompts, strict=True):
            if prompt.tiles:
                row[:, : prompt.size.image_tokens] = np.concatenate([found[key] for key in prompt.tile_keys], axis=1)
        return collate(prompts, self._config, bucket, self._stage(levels))  # type: ignore[arg-type]

    def _encode(self, tiles: Mapping[bytes, np.ndarray]) -> dict[bytes, np.ndarray]:
        """A tile's call has one shape whatever else is new, so its features do not depend on what was stored."""
        vision, placement = self._config.vision, self._placement
        tokens = {key: vision.tokens(tile.shape) for key, tile in tiles.items()}
        by_size, encoded = collections.defaultdict(list), {}
        for key, count in tokens.items():
            fitting = (bucket.image_tokens for bucket in self._buckets if bucket.image_tokens >= count)
            by_size[min([self._rules.padded(count), *fitting])].append(key)
        patches = _CPU_PATCHES if placement.devices[0].platform == "cpu" else _ACCELERATOR_PATCHES
        for size, waiting in by_size.items():
            rows = len(placement.devices) * max(patches // (size * vision.merge**2), 1)
            for keys in in_groups(waiting, rows):
                batch = collate_patches([[tiles[key]] for key in keys] + [[]] * (rows - len(keys)), self._config, size)
                results = placement.join(self._program(self.weights, placement.split(batch)))
                for key, levels in zip(keys, results, strict=False):
                    encoded[key] = levels[:, : tokens[key]].copy()
                    if encoded[key].nbytes <= self._known.maxsize:
                        self._known[key] = encoded[key]
        return encoded
