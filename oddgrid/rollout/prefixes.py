"""Prefill, and a prefix cache that keeps the keys and values of prompt beginnings which are likely to recur."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cachetools
import jax
import numpy as np

from oddgrid.distributed.placement import Placement, Program, Spread
from oddgrid.vlm import VLM, Bucket, ModelConfig, Prompt, PromptBatch, generation
from oddgrid.vlm.family import ImageRules
from oddgrid.vlm.generation import Prefix
from oddgrid.vlm.model import Weights
from oddgrid.vlm.prompts import bucket_for

Collate = Callable[[Sequence[Prompt], Bucket], PromptBatch]

# A shorter piece would not keep a device busy, so a pass of its own would cost more than its reuse saves.
_LEAST_PIECE = 256


class Piece(NamedTuple):
    """A stretch of a prompt. Its last token is also the next piece's first, and is read only there."""

    prompt: Prompt
    bucket: Bucket
    key: bytes  # Of all the tokens and pixels up to its end.


class Prefixes:
    """Prefills prompts and caches their prefixes on the devices. When full, it evicts the least recently used."""

    def __init__(
        self, config: ModelConfig, rules: ImageRules, placement: Placement, collate: Collate, limit: int, length: int
    ) -> None:
        """`limit` is in bytes on a device. Whole prompts are padded to `length`, to share a decoding program."""

        def prefill(weights: Weights, prompts: PromptBatch) -> Prefix:
            return generation.prefill(VLM.with_weights(config, weights), prompts, length)

        def read_piece(weights: Weights, prompts: PromptBatch, past: Prefix | None) -> Prefix:
            return generation.prefill(VLM.with_weights(config, weights), prompts, past=past)

        self._config, self._rules, self._placement, self._collate = config, rules, placement, collate
        self._prefill = placement.program(prefill, (Spread.SHARED, Spread.BATCH), Spread.BATCH)
        self._read_piece = placement.program(read_piece, (Spread.SHARED, Spread.BATCH, Spread.BATCH), Spread.BATCH)
        self._widen = functools.cache(functools.partial(_widening_program, placement))
        self._insert = placement.program(
            Prefix.with_rows, [Spread.BATCH, Spread.BATCH, Spread.WHOLE], Spread.BATCH, donate=[0]
        )
        self._limit = limit
        self._stores = [cachetools.LRUCache[bytes, Prefix](limit, _bytes) for _ in placement.own_devices]

    def clear(self) -> None:
        for store in self._stores:
            store.clear()

    def read(self, weights: Mapping[str, Any], prompts: Sequence[Prompt], bucket: Bucket) -> Prefix:
        return self._prefill(weights, self._placement.split(self._collate(prompts, bucket)))

    def pieces(self, prompt: Prompt) -> list[Piece]:
        """The prompt, cut after each tile that ends a long enough piece. With no cut, or no room, there are none.

        The cuts depend on the prompt alone, so that a reply does not depend on what was kept, even in its rounding.
        """
        config = self._config
        shown = np.cumsum([0, *(config.vision.tokens(tile.shape) for tile in prompt.tiles)]).tolist()
        image_ends = np.flatnonzero(prompt.tokens == config.placeholders[0]) + 1
        cuts, last = [(0, 0)], len(prompt.tokens) - 1  # The tokens and the tiles before each.
        for tiles, count in enumerate(shown[1:], 1):
            if cuts[-1][0] + _LEAST_PIECE <= (end := int(image_ends[count - 1])) < last:
                cuts.append((end, tiles))
        pieces = []
        for (start, first), (end, tiles) in itertools.pairwise([*cuts, (last, len(prompt.tiles))]):
            size = Bucket(shown[tiles] - shown[first], end + 1 - start)
            key = hashlib.sha256(b"".join([prompt.tokens[:end].tobytes(), *prompt.tile_keys[:tiles]])).digest()
            own = Prompt(prompt.tokens[start : end + 1], prompt.tiles[first:tiles], size)
            pieces.append(Piece(own, bucket_for(size, (), self._rules.padded), key))
        return pieces if len(pieces) > 1 and self._fits(sum(piece.bucket.tokens for piece in pieces)) else []

    def read_in_pieces(self, weights: Mapping[str, Any], rows: Sequence[Sequence[Piece]]) -> Prefix:
        """One prompt for each device. All but their last pieces must have the same buckets."""
        placement, levels = self._placement, list(zip(*rows, strict=True))
        found = [[part for piece in level if (part := self._find(piece.key))] for level in levels[:-1]]
        done = max((n for n, parts in enumerate(found, 1) if len(parts) == len(rows)), default=0)
        past = placement.from_parts(found[done - 1]) if done else None
        room = self._limit - sum(_bytes(parts[0]) for parts in found[:done] if parts)
        for level in levels[done:]:
            batch = self._collate([piece.prompt for piece in level], Bucket.around(piece.bucket for piece in level))
            past = self._read_piece(weights, placement.split(batch), past)
            # A prompt's later pieces never push out its earlier ones, which more prompts share.
            if level is not levels[-1] and (room := room - _bytes(past) // len(rows)) >= 0:
                for store, piece, part in zip(self._stores, level, placement.parts(past), strict=True):
                    if not self._find(piece.key):
                        store[piece.key] = part
        assert past is not None
        return past

    def join(self, prefixes: Sequence[Prefix], rows: int) -> Prefix:
        """On each device, the rows of each prefix in turn, and then copies of the first one's last row."""
        first, *others = prefixes
        if not others and first.rows == rows:
            return first
        whole = self._widen(rows, max(prefix.length for prefix in prefixes))(first)
        for start, prefix in zip(itertools.accumulate(one.rows for one in prefixes), others, strict=False):
            whole = self._insert(whole, prefix, np.int32(start))
        return whole

    def _fits(self, tokens: int) -> bool:
        config = self._config
        return tokens * config.decoder.cached_values * np.dtype(config.compute.dtype).itemsize <= self._limit

    def _find(self, key: bytes) -> Prefix | None:
        return next((store[key] for store in self._stores if key in store), None)


def _bytes(prefix: Prefix) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(prefix))


def _widening_program(placement: Placement, rows: int, length: int) -> Program:
    def widen(prefix: Prefix) -> Prefix:
        return prefix.widened(rows, length)

    return placement.program(widen, [Spread.BATCH], Spread.BATCH)
