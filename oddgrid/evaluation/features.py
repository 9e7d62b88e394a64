"""Runs the vision tower once per picture, however many requests show it."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import cachetools
import jax
import numpy as np

from oddgrid.runtime.placement import Kind, Placement
from oddgrid.runtime.threads import in_groups
from oddgrid.vlm import VLM, ModelConfig, Prompt
from oddgrid.vlm.prompts import Features, Patches

_CACHE_BYTES = 256 * 2**20
_PATCHES_PER_CALL = 1024  # On each device, or one prompt's if that is more.


class FeatureCache:
    """An agent shows a scene's overview in several calls of every question, and the tower is most of a call."""

    def __init__(self, config: ModelConfig, placement: Placement) -> None:
        def tower(weights: Mapping[str, Any], patches: Patches) -> jax.Array:
            return VLM.with_weights(config, weights).tower(patches)

        self._placement = placement
        self._tower = placement.program(tower, (Kind.SHARED, Kind.BATCH), Kind.BATCH)
        self._known: cachetools.LRUCache[bytes, np.ndarray] = cachetools.LRUCache(_CACHE_BYTES, lambda x: x.nbytes)

    def clear(self) -> None:
        self._known.clear()

    def __call__(self, weights: Mapping[str, Any], prompts: Sequence[Prompt], patches: Patches) -> Features:
        length = patches.tiles.shape[1]
        keys = [_key(prompt, length) for prompt in prompts]
        found = {key: self._known[key] for key in keys if key in self._known}
        new = list({key: row for row, key in enumerate(keys) if key not in found}.values())
        # Always calls of one shape, so that a picture's features do not depend on what was cached.
        size = len(self._placement.devices) * max(_PATCHES_PER_CALL // length, 1)
        calls = in_groups(new, size)
        results = [self._tower(weights, self._placement.split(_take(patches, np.resize(rows, size)))) for rows in calls]
        for rows, result in zip(calls, results, strict=True):
            for row, levels in zip(rows, self._placement.join(result), strict=False):
                found[keys[row]] = levels
                if levels.nbytes <= _CACHE_BYTES:
                    self._known[keys[row]] = levels.copy()
        return Features(np.stack([found[key] for key in keys]))  # type: ignore[arg-type]


def _take(patches: Patches, rows: np.ndarray) -> Patches:
    return jax.tree.map(lambda array: array[rows], patches)


def _key(prompt: Prompt, padded: int) -> bytes:
    key = hashlib.sha256(str([padded, *(tile.shape for tile in prompt.tiles)]).encode())
    for tile in prompt.tiles:
        key.update(np.ascontiguousarray(tile).data)
    return key.digest()
