"""Runs the frozen part of the vision tower once for each image, however many prompts show it."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import cachetools
import jax
import numpy as np

from oddgrid.distributed import chips
from oddgrid.distributed.inference import Replicas
from oddgrid.distributed.placement import Spread
from oddgrid.io.threads import in_groups
from oddgrid.vlm import VLM, Bucket, ModelConfig
from oddgrid.vlm.family import ImageRules
from oddgrid.vlm.model import part_of
from oddgrid.vlm.prompts import Encoded, Features, Patches, Tile, collate_patches, tile_size


class FeatureStore:
    """Keeps each tile's features in this host's memory, by its pixels. When it is full, the least recently used go."""

    def __init__(
        self,
        config: ModelConfig,
        rules: ImageRules,
        placement: Replicas,
        limit: int,
        *,
        connected: bool = True,
        buckets: Sequence[Bucket] = (),
    ) -> None:
        """`limit` is in bytes. Unless `connected`, it keeps the encoder's output, for a connector that is learning."""
        shapes = VLM(config).weights()

        def frozen_tower(weights: Mapping[str, Any], patches: Patches) -> jax.Array:
            model = VLM.with_weights(config, {**shapes, **weights})
            return model.encode_images(patches).levels if connected else model.tower.encode(patches)

        parts = ("encoder", "connector") if connected else ("encoder",)
        self.names = [name for name in shapes if part_of(name, config) in parts]  # Of the weights that it needs.
        self.weights: Mapping[str, Any] = {}
        self._config, self._rules, self._placement, self._buckets = config, rules, placement, buckets
        self._stage = Features if connected else Encoded
        self._like = lambda tokens: jax.eval_shape(
            lambda *inputs: frozen_tower(*inputs)[0], shapes, collate_patches([[]], config, tokens)
        )
        self._program = placement.program(frozen_tower, (Spread.SHARDED, Spread.BATCH), Spread.BATCH)
        self._known: cachetools.LRUCache[bytes, np.ndarray] = cachetools.LRUCache(limit, lambda x: x.nbytes)

    def images(self, rows: Sequence[Sequence[Tile]], image_tokens: int) -> Encoded | Features:
        """As `collate_patches`, with features in place of pixels."""
        tiles = {tile.key: tile for row in rows for tile in row}
        found = {key: self._known[key] for key in tiles if key in self._known}
        found |= self._encode({key: tile for key, tile in tiles.items() if key not in found})
        # Features even for prompts without images, since other hosts run the same program on prompts with some.
        any_tile = next(iter(found.values())) if found else self._like(image_tokens)
        levels = np.zeros((len(rows), any_tile.shape[0], image_tokens, any_tile.shape[-1]), any_tile.dtype)
        for padded, row in zip(levels, rows, strict=True):
            if row:
                own = np.concatenate([found[tile.key] for tile in row], axis=1)
                padded[:, : own.shape[1]] = own
        return self._stage(levels)  # type: ignore[arg-type]

    def _encode(self, tiles: Mapping[bytes, Tile]) -> dict[bytes, np.ndarray]:
        """A tile's call has one shape whatever else is new, so its features do not depend on what was stored."""
        vision, placement = self._config.vision, self._placement
        tokens = {key: vision.tokens(tile.shape) for key, tile in tiles.items()}
        by_size, encoded = collections.defaultdict(list), {}
        for key, count in tokens.items():
            by_size[tile_size(count, self._buckets, self._rules.padded)].append(key)
        patches = chips.busy_sizes(placement.devices[0].platform).patches
        for size, waiting in by_size.items():
            rows = placement.replicas * max(patches // (size * vision.merge**2), 1)
            for keys in in_groups(waiting, rows):
                batch = collate_patches([[tiles[key]] for key in keys] + [[]] * (rows - len(keys)), self._config, size)
                results = placement.join(self._program(self.weights, placement.split(batch)))
                for key, levels in zip(keys, results, strict=False):
                    encoded[key] = levels[:, : tokens[key]].copy()
                    if encoded[key].nbytes <= self._known.maxsize:
                        self._known[key] = encoded[key]
        return encoded
