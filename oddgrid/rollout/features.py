"""Runs the frozen part of the vision tower once for each image, however many prompts show it."""

import collections
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import cachetools
import jax
import numpy as np

from oddgrid.distributed import chips
from oddgrid.distributed.inference import Replicas
from oddgrid.distributed.placement import Spread
from oddgrid.io.disk_cache import DiskCache
from oddgrid.io.paths import cache_folder
from oddgrid.io.threads import in_groups
from oddgrid.vlm import VLM, Bucket, ModelConfig
from oddgrid.vlm.family import ImageRules
from oddgrid.vlm.model import part_of
from oddgrid.vlm.prompts import Encoded, Features, Patches, Tile, collate_patches, tile_size

DISK_GB = 10.0

_VERSION = 1  # It rises when a tower's code changes what it computes.


class FeatureStore:
    """Keeps each tile's features by its pixels, in this host's memory and on its disk.

    When either is full, the least recently used go. The disk's serve every run that has the same frozen weights.
    """

    def __init__(
        self,
        config: ModelConfig,
        rules: ImageRules,
        placement: Replicas,
        limit: int,
        *,
        connected: bool = True,
        buckets: Sequence[Bucket] = (),
        disk_limit: int = 0,
    ) -> None:
        """The limits are in bytes. Unless `connected`, it keeps the encoder's output, before the connector."""
        shapes = VLM(config).weights()

        def frozen_tower(weights: Mapping[str, Any], patches: Patches) -> jax.Array:
            model = VLM.with_weights(config, {**shapes, **weights})
            return model.encode_images(patches).levels if connected else model.tower.encode(patches)

        parts = ("encoder", "connector") if connected else ("encoder",)
        self.names = [name for name in shapes if part_of(name, config) in parts]  # Of the weights that it needs.
        self.weights: Mapping[str, Any] = {}
        self._config, self._rules, self._placement, self._buckets = config, rules, placement, buckets
        self._stage = Features if connected else Encoded
        self._like = functools.cache(
            lambda tokens: jax.eval_shape(
                lambda *inputs: frozen_tower(*inputs)[0], shapes, collate_patches([[]], config, tokens)
            )
        )
        self._disk = DiskCache(cache_folder("features"), disk_limit) if disk_limit else None
        self._program = placement.program(frozen_tower, (Spread.SHARDED, Spread.BATCH), Spread.BATCH)
        self._known: cachetools.LRUCache[bytes, np.ndarray] = cachetools.LRUCache(limit, lambda x: x.nbytes)

    def images(self, rows: Sequence[Sequence[Tile]], image_tokens: int) -> Encoded | Features:
        """As `collate_patches`, with features in place of pixels."""
        tiles = {tile.key: tile for row in rows for tile in row}
        found = {key: self._known[key] for key in tiles if key in self._known}
        new = self._read({key: tile for key, tile in tiles.items() if key not in found})
        new |= self._encode({key: tile for key, tile in tiles.items() if key not in found and key not in new})
        self._known.update({key: own for key, own in new.items() if own.nbytes <= self._known.maxsize})
        found |= new
        # Features even for prompts without images, since other hosts run the same program on prompts with some.
        any_tile = next(iter(found.values())) if found else self._like(image_tokens)
        levels = np.zeros((len(rows), any_tile.shape[0], image_tokens, any_tile.shape[-1]), any_tile.dtype)
        for padded, row in zip(levels, rows, strict=True):
            if row:
                own = np.concatenate([found[tile.key] for tile in row], axis=1)
                padded[:, : own.shape[1]] = own
        return self._stage(levels)  # type: ignore[arg-type]

    def _read(self, tiles: Mapping[bytes, Tile]) -> dict[bytes, np.ndarray]:
        """Those that are on the disk."""
        found = {}
        for key, tile in tiles.items():
            if self._disk and (content := self._disk.get(self._name(tile))):
                like = self._like(self._padded(tile))
                found[key] = np.frombuffer(content, like.dtype).reshape(like.shape[0], -1, like.shape[-1])
        return found

    def _encode(self, tiles: Mapping[bytes, Tile]) -> dict[bytes, np.ndarray]:
        """A tile's call has one shape whatever else is new, so its features do not depend on what was stored."""
        vision, placement = self._config.vision, self._placement
        by_size, encoded = collections.defaultdict(list), {}
        for key, tile in tiles.items():
            by_size[self._padded(tile)].append(key)
        patches = chips.busy_sizes(placement.devices[0].platform).patches
        for size, waiting in by_size.items():
            rows = placement.replicas * max(patches // (size * vision.merge**2), 1)
            for keys in in_groups(waiting, rows):
                batch = collate_patches([[tiles[key]] for key in keys] + [[]] * (rows - len(keys)), self._config, size)
                results = placement.join(self._program(self.weights, placement.split(batch)))
                for key, levels in zip(keys, results, strict=False):
                    encoded[key] = levels[:, : vision.tokens(tiles[key].shape)].copy()
                    if self._disk:
                        self._disk.put(self._name(tiles[key]), encoded[key].tobytes())
        return encoded

    def _padded(self, tile: Tile) -> int:
        return tile_size(self._config.vision.tokens(tile.shape), self._buckets, self._rules.padded)

    def _name(self, tile: Tile) -> str:
        return hashlib.sha256(self._identity + tile.key + str(self._padded(tile)).encode()).hexdigest()

    @functools.cached_property
    def _identity(self) -> bytes:
        """Of all but the tile that decides its features, to the last bit."""
        config, device = self._config, self._placement.devices[0]
        arithmetic = config.compute.dtype, config.compute.attention, device.device_kind, jax.__version__
        hashed = hashlib.sha256(repr((_VERSION, config.family, config.vision, arithmetic)).encode())
        for name in self.names:
            hashed.update(name.encode() + np.asarray(self.weights[name]).tobytes())
        return hashed.digest()
