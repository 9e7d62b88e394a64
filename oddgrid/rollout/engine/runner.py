"""The engine's device side: its programs, its memory, and the arrays of each launch. All replicas launch together."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from oddgrid.distributed.inference import Replicas
from oddgrid.distributed.placement import Spread
from oddgrid.rollout.engine.scheduler import Decode, Prefill
from oddgrid.rollout.engine.sizes import STEPS, Sizes, sequences_in
from oddgrid.rollout.models import TOP_TOKENS, Sampling
from oddgrid.vlm import VLM, ModelConfig, generation
from oddgrid.vlm.generation import FREE, Decoded, Running, Stretches
from oddgrid.vlm.mixers import ABSENT, SCRATCH, Cache, Chunk, Rows
from oddgrid.vlm.model import Weights
from oddgrid.vlm.prompts import Encoded, Features, Patches, Tile
from oddgrid.vlm.sampling import Draws
from oddgrid.vlm.unstacked import is_unstacked, layer_views

SHARDED, BATCH, LOCAL = Spread.SHARDED, Spread.BATCH, Spread.LOCAL

# From rows of tiles and the tokens that each row is padded to: their pixels, or what a frozen encoder made of them.
Images = Callable[[list[list[Tile]], int], Patches | Encoded | Features]
FeaturePool = Float[Array, "slots levels width"]


class Runner:
    def __init__(self, config: ModelConfig, placement: Replicas, images: Images, padded: Callable[[int], int]) -> None:
        """`padded` rounds up the tokens of a tile."""
        self._config, self._placement, self._images, self._padded = config, placement, images, padded
        shapes, program = VLM(config).weights(), placement.program

        def model(weights: Weights) -> VLM:
            return VLM.with_weights(config, shapes | weights)

        def empty_pool(pages: Int[Array, "pages 0"], slots: Int[Array, "slots 0"]) -> tuple[Cache, FeaturePool]:
            features = jnp.zeros((len(slots), config.levels, config.decoder.width), config.compute.dtype)
            return model({}).decoder.mixers.empty_cache(len(pages)), features

        def vision_tower(weights: Weights, pool: FeaturePool, images: Any, slots: Int[Array, "tiles tokens"]) -> Array:
            return pool.at[slots].set(model(weights).encode_images(images).levels.swapaxes(1, 2))

        def prefill(weights: Weights, cache: Cache, features: FeaturePool, stretches: Stretches) -> Cache:
            return generation.prefill(model(weights), cache, stretches, features)

        def copy_pages(cache: Cache, copies: Int[Array, "copies 2"]) -> Cache:
            return generation.copy_pages(model({}), cache, *copies.T)

        def decode(weights: Weights, cache: Cache, running: Running, fewest: Array) -> tuple[Cache, Decoded, Array]:
            return generation.decode(model(weights), cache, running, fewest)

        def likeliest_tokens(weights: Weights, hidden: Float[Array, "rows width"]) -> tuple[Array, Array]:
            logp, tokens = jax.lax.top_k(model(weights).log_probabilities(hidden, 1.0), TOP_TOKENS)
            return tokens, logp

        self._empty_pool = program(empty_pool, [Spread.WHOLE] * 2, (LOCAL, LOCAL))
        self._vision_tower = program(vision_tower, [SHARDED, LOCAL, BATCH, BATCH], LOCAL, donate=[1])
        self._prefill = program(prefill, [SHARDED, LOCAL, LOCAL, BATCH], LOCAL, donate=[1])
        self._copy_pages = program(copy_pages, [LOCAL, BATCH], LOCAL, donate=[0])
        self._decode = program(decode, [SHARDED, LOCAL, BATCH, BATCH], (LOCAL, BATCH, BATCH), donate=[1])
        self._likeliest = program(likeliest_tokens, [SHARDED, BATCH], BATCH)
        self.replace_weights({})

    def replace_weights(self, weights: Mapping[str, Any]) -> None:
        self._tower = {name: x for name, x in weights.items() if name.startswith("tower.")}
        others = {name: x for name, x in weights.items() if name not in self._tower}
        self._decoder = {name: layer_views(x) if is_unstacked(name) else x for name, x in others.items()}
        self.free()

    def free(self) -> None:
        self._cache = self._features = self._hidden = None

    def allocate(self, sizes: Sizes) -> None:
        self.free()
        self._sizes = sizes
        shapes = (np.empty((count, 0), np.int32) for count in (sizes.pages, sizes.feature_slots))
        self._cache, self._features = self._empty_pool(*shapes)

    def prefill(self, chunks: list[Prefill]) -> None:
        self._encode(chunks)
        tokens = next(size for size in self._sizes.chunks if all(_fits(chunk, size) for chunk in chunks))
        context = self._sizes.context(max(len(chunk.context) for chunk in chunks))
        stretches = _stacked([self._stretches(chunk, tokens, context) for chunk in chunks])
        self._cache = self._prefill(self._decoder, self._cache, self._features, stretches)

    def decode(self, batches: list[Decode], rows: int, fewest: list[int]) -> Decoded:
        """On the host, with an axis of replicas first. Each stops when fewer than its `fewest` rows are running."""
        if any(batch.copies for batch in batches):
            copies = np.full((len(batches), self._sizes.rows[-1], 2), SCRATCH, np.int32)
            for own, batch in zip(copies, batches, strict=True):
                own[: len(batch.copies)] = np.reshape(batch.copies, (-1, 2))
            self._cache = self._copy_pages(self._cache, copies)
        table = self._sizes.table(max(len(one.pages) for batch in batches for one in batch.sequences))
        running = _stacked([_running(batch, rows, table) for batch in batches])
        self._cache, decoded, self._hidden = self._decode(
            self._decoder, self._cache, running, np.array(fewest, np.int32)
        )
        return self._placement.fetch(decoded)

    def likeliest(self) -> tuple[Int[np.ndarray, "replicas rows top"], Float[np.ndarray, "replicas rows top"]]:
        """For the place of each row's last token in the latest `decode`."""
        return self._placement.fetch(self._likeliest(self._decoder, self._hidden))

    def _encode(self, chunks: list[Prefill]) -> None:
        """Largest first, so that tiles of like sizes share a pass, within a replica and across them."""
        vision = self._config.vision
        waiting = [sorted(chunk.unencoded, key=lambda tile: -vision.tokens(tile.shape)) for chunk in chunks]
        while any(waiting):
            size = self._padded(max(vision.tokens(own[0].shape) for own in waiting if own))
            rows = max(self._sizes.patches // (size * vision.merge**2), 1)
            slots, tiles = np.full((len(chunks), rows, size), SCRATCH, np.int32), []
            for chunk, own, own_slots in zip(chunks, waiting, slots, strict=True):
                for row, tile in itertools.zip_longest(own_slots, own[:rows]):
                    tiles.append([tile] if tile else [])
                    if tile:
                        row[: vision.tokens(tile.shape)] = chunk.slots[tile.key]
                del own[:rows]
            images = self._placement.split(self._images(tiles, size))
            self._features = self._vision_tower(self._tower, self._features, images, slots)

    def _stretches(self, chunk: Prefill, size: int, context_size: int) -> Stretches:
        """Padding belongs to a sequence of its own, which sees the first key of the context."""
        padding = sequences_in(size)
        tokens, indices, pages, slots, sequences = (np.full(size, x, np.int32) for x in (0, 0, SCRATCH, -1, padding))
        positions, starts = np.zeros((size, 3), np.int32), np.full((padding + 1, context_size), ABSENT, np.int32)
        context, page_tokens, end = np.full(context_size, SCRATCH, np.int32), self._sizes.page_tokens, 0
        context[: len(chunk.context)], starts[padding, 0] = list(chunk.context), 0
        for number, (sequence, start, stop, own_pages) in enumerate(chunk.stretches):
            here, own = slice(end, end := end + stop - start), np.arange(start, stop)
            tokens[here], positions[here] = (whole[own] for whole in sequence.inputs())
            sequences[here], indices[here], pages[here] = number, own, np.array(own_pages)[own // page_tokens]
            starts[number, [chunk.context[page] for page in own_pages]] = np.arange(len(own_pages)) * page_tokens
            for span in sequence.opening.spans:
                if (is_shown := (span.start <= own) & (own < span.stop)).any():
                    slots[here][is_shown] = chunk.slots[span.tile.key][own[is_shown] - span.start]
        places = Chunk(sequences, indices, pages, context, starts)  # type: ignore[arg-type]
        return Stretches(tokens, positions, slots, places)  # type: ignore[arg-type]


def _fits(chunk: Prefill, size: int) -> bool:
    return chunk.tokens <= size and len(chunk.stretches) <= sequences_in(size)


def _running(batch: Decode, rows: int, table: int) -> Running:
    tables, forced = np.full((rows, table), SCRATCH, np.int32), np.full((rows, STEPS), FREE, np.int32)
    numbers, seeds, settings = (
        np.zeros((rows, 5), np.int32),
        np.zeros((rows, 2), np.uint32),
        np.tile(np.array([0, 1], np.float32), (rows, 1)),
    )
    for row, one in enumerate(batch.sequences):
        count = len(one.tokens)
        tables[row, : len(one.pages)] = one.pages
        numbers[row] = one.cached, one.last_token, one.last_position, count, min(one.left, STEPS)
        if given := one.forced[count : count + STEPS]:
            forced[row, : len(given)] = given
        if isinstance(sampling := one.sampling, Sampling):
            seeds[row], settings[row] = divmod(sampling.seed % 2**64, 2**32), (sampling.temperature, sampling.top_p)
    indices, tokens, positions, counts, left = numbers.T
    draws = Draws(seeds, *settings.T)  # type: ignore[arg-type]
    return Running(Rows(tables, indices), tokens, positions, counts, left, forced, draws)  # type: ignore[arg-type]


def _stacked(each_replica: list[Any]) -> Any:
    return jax.tree.map(lambda *own: np.stack(own), *each_replica)
