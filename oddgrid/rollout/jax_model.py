"""Answers requests with a JAX model on all of this host's devices."""

import collections
import functools
import math
import threading
from collections.abc import Generator, Hashable, Mapping
from collections.abc import Sequence as Many
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cachetools
import jax
import numpy as np
from PIL import Image

from oddgrid.distributed import chips
from oddgrid.distributed.inference import Replicas
from oddgrid.io.contents import CONTENTS
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.threads import cores
from oddgrid.rollout.choices import LEAST_MASS, choice_weights
from oddgrid.rollout.coordinates import IN_PIXELS
from oddgrid.rollout.engine import Engine, Opening, Sequence
from oddgrid.rollout.engine.runner import Images, Runner
from oddgrid.rollout.engine.sizes import USABLE, Demand, choose_shards, choose_sizes, sharded, working_bytes
from oddgrid.rollout.engine.stream import EngineStream, Recipe
from oddgrid.rollout.features import DISK_GB, FeatureStore
from oddgrid.rollout.models import Reply, Request, Sampling
from oddgrid.vlm import Bucket, ModelConfig, Pretrained, Processor
from oddgrid.vlm.memory import Memory
from oddgrid.vlm.messages import as_messages
from oddgrid.vlm.prompts import Tile, collate_patches, tile_size
from oddgrid.vlm.trees import Tokens
from oddgrid.vlm.unstacked import for_inference

_RECURRING_IMAGES = 4  # How many keep their tiles and hashes.


def placement_for(config: ModelConfig) -> Replicas:
    """This host's devices. The model is sharded over as few as it needs."""
    devices = jax.local_devices()
    return Replicas(devices, choose_shards(config, len(devices), chips.memory(devices[0])))


class JaxModel:
    """Turns requests into the engine's sequences, and those into replies.

    Requests with one prompt and the same image objects share a prefill. Any others share the cache for as far as
    their words and pixels are equal.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: Mapping[str, Any],
        processor: Processor,
        placement: Replicas,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        buckets: Many[Bucket] = (),
        identity: Json | None = None,
        raise_limits: bool = False,
        prefix_bytes: int | None = None,
        keep_features: bool = False,
        images: Images | None = None,
        held_bytes: int | None = None,
        row_tokens: int | None = None,
    ) -> None:
        """`batch_size` limits the replies that a device decodes at a time, and by default its memory does.

        `max_tokens` caps every request's, and with `raise_limits` replaces it. `buckets` precede the default sizes of
        tiles. `prefix_bytes` limits what a device's cache keeps of finished requests. With `keep_features`, the
        vision encoder's output is kept on disk, for any model with the same encoder.

        The last three are for a trainer, which may have the images' features already, holds more of a device than
        the weights, and knows how long its sequences get.
        """
        self.settings = {
            **(identity or {}),
            "dtype": config.compute.dtype,
            "decoding": "greedy",
            "max_tokens": max_tokens,
            "images": processor.image_rules.settings(),
            **({} if processor.is_thinking is None else {"thinking": processor.is_thinking}),
            **({IN_PIXELS: True} if processor.boxes_in_pixels else {}),
        }
        self._config, self.processor, self.placement = sharded(config, placement.shards), processor, placement
        self._max_tokens, self._raise_limits = max_tokens, raise_limits
        memory, rules = Memory(self._config), processor.image_rules
        held = max(memory.weights, placement.bytes_in_use()) if held_bytes is None else held_bytes
        demand, limit = Demand(rules.padded(rules.most_tile_tokens), batch_size, row_tokens), placement.memory_limit()
        padded = functools.partial(tile_size, buckets=buckets, padded=rules.padded)
        sizes = choose_sizes(memory, placement.devices[0].platform, limit, held, demand)
        if keep_features:
            store = FeatureStore(self._config, rules, placement, 0, connected=False, disk_limit=int(DISK_GB * 1e9))
            store.weights, images = {name: weights[name] for name in store.names}, store.images
        runner = Runner(self._config, placement, images or functools.partial(_pixels, config), padded)
        kept = None if prefix_bytes is None else prefix_bytes // memory.page

        def spare_pages() -> int:
            taken = placement.bytes_in_use() + working_bytes(memory, sizes, demand.largest_tile)
            return int(USABLE * limit - taken) // memory.page if limit else sizes.most_pages

        self.engine = Engine(runner, sizes, placement.replicas, config.stop_tokens, kept, spare_pages)
        self.limit_rows(batch_size)
        self._workers, self._lock, self._streams = ThreadPoolExecutor(cores()), threading.RLock(), list[EngineStream]()
        self._recurring: cachetools.LRUCache[int, tuple[Image.Image, Future[list[Tile]]]]
        self.replace_weights(weights)

    @classmethod
    def load(cls, pretrained: Pretrained, name: str, **options: Any) -> "JaxModel":
        dtype, placement = pretrained.config.compute.dtype, placement_for(pretrained.config)
        weights = pretrained.weights(
            lambda name, weight: placement.put({name: for_inference(name, weight, dtype)})[name]
        )
        identity = {"name": name, "weights": pretrained.fingerprint(), CONTENTS: pretrained.contents()}
        return cls(pretrained.config, weights, pretrained.processor, placement, identity=identity, **options)

    def replace_weights(self, weights: Mapping[str, Any]) -> None:
        """For a model that is being trained. The compiled programs stay, and the cache's memory is freed."""
        self.engine.replace_weights(weights)
        self._recurring = cachetools.LRUCache(_RECURRING_IMAGES)

    def limit_rows(self, batch_size: int | None) -> None:
        """None or 0 is as many as the device can decode at a time."""
        most = self.engine.sizes.rows[-1]
        self.engine.rows = min(batch_size or most, most)

    @property
    def batch_size(self) -> int:
        return self.engine.rows * self.placement.replicas

    def input_pixels(self, size: tuple[int, int]) -> int:
        return self.processor.input_pixels(size)

    def stream(self) -> EngineStream:
        """Streams that are open together, as when a reward asks the model, share the engine."""
        return EngineStream(self.engine, self._streams, self._lock, self._open, self._reply)

    def answer(self, requests: Many[Request]) -> list[Reply]:
        alike = collections.defaultdict[Hashable, dict[Hashable, Request]](dict)
        for index, request in enumerate(requests):
            alike[as_messages(request.prompt, len(request.images)), *map(id, request.images)][index] = request
        with self.stream() as stream:
            replies = stream.run(alike.values())
        return [replies[index] for index in range(len(requests))]

    def score(self, requests: Many[Request], candidates: Many[Many[Tokens]]) -> list[list[float]]:
        """The log-probability that each request's reply opens with each of its candidates. A prompt is read once."""
        return [list(map(math.fsum, own)) for own in self.score_tokens(requests, candidates)]

    def score_tokens(self, requests: Many[Request], candidates: Many[Many[Tokens]]) -> list[list[list[float]]]:
        """As `score`, for each token. They are at the temperature of the request's `sampling`, if it has one."""

        def recipe(name: Any, request: Request, opening: Opening) -> Recipe:
            return _scores(opening, candidates[name], request.sampling)

        with EngineStream(self.engine, self._streams, self._lock, self._open, recipe) as stream:
            scores = stream.run({index: request} for index, request in enumerate(requests))
        for own in scores.values():
            require(not isinstance(own, Reply), getattr(own, "error", ""))
        return [scores[index] for index in range(len(requests))]

    def _open(self, request: Request) -> Future[Opening]:
        """Resizes, tokenises and hashes on a worker thread, while the devices are busy."""
        first = self._recurring_tiles(request.images[0]) if request.recurs and request.images else None

        def work() -> Opening:
            others = (tile for image in request.images[bool(first) :] for tile in self.processor.tiles(image))
            tiles = [*(first.result() if first else ()), *others]
            return Opening.of(self.processor.encode(request.prompt, request.images, tiles), self._config)

        return self._workers.submit(work)

    def _recurring_tiles(self, image: Image.Image) -> Future[list[Tile]]:
        """By the image's identity, which no other can take while the image is held here."""
        if id(image) not in self._recurring:
            self._recurring[id(image)] = image, self._workers.submit(self.processor.tiles, image)
        return self._recurring[id(image)][1]

    def _reply(self, _: Hashable, request: Request, opening: Opening) -> Recipe:
        if request.first_token:
            reply = yield from self._first_token(request, opening)
            # A model that reasons first opens with no choice, so with the limits raised it gives its whole reply.
            reasons = request.choices and sum(choice_weights(reply.first_token, request.choices)) < LEAST_MASS
            if not (self._raise_limits and reasons):
                return reply
        limit = self._max_tokens or request.max_tokens
        sequence = Sequence(opening, limit if self._raise_limits else min(limit, request.max_tokens), request.sampling)
        require(sequence.limit >= 1, f"max_tokens must be at least 1, not {sequence.limit}.")
        yield [sequence]
        return Reply(
            self.processor.decode(np.array(sequence.tokens)),
            opening.prompt.size.tokens,
            len(sequence.tokens),
            tokens=tuple(sequence.tokens),
            logp=tuple(sequence.logp),
            finish_reason="stop" if sequence.has_stopped else "length",
            prompt=opening.prompt if request.sampling else None,
            prefill=self.processor.prefill,
        )

    def _first_token(self, request: Request, opening: Opening) -> Generator[list[Sequence], None, Reply]:
        """The likeliest first tokens. If some choice is longer than a token, each choice's whole probability."""
        spellings = (word for choice in request.choices for word in (choice, choice.capitalize()))
        words = {word: tuple(self.processor.encode_reply(word)[:-1].tolist()) for word in spellings}
        if any(len(tokens) > 1 for tokens in words.values()) and all(words.values()):
            scores = list(map(math.fsum, (yield from _scores(opening, list(words.values())))))
            likeliest = dict(zip(words, scores, strict=True))
            text = max(likeliest, key=likeliest.__getitem__) if np.exp(scores).sum() >= LEAST_MASS else ""
        else:
            yield [sequence := Sequence(opening, limit=1, wants_likeliest=True)]
            ranked = [(self.processor.decode(np.array([token])), logp) for token, logp in sequence.likeliest]
            text, likeliest = ranked[0][0], dict(reversed(ranked))  # Of tokens that read alike, the best.
        return Reply(text, opening.prompt.size.tokens, 1, first_token=likeliest)


def _scores(
    opening: Opening, candidates: Many[Tokens], sampling: Sampling | None = None
) -> Generator[list[Sequence], None, list[list[float]]]:
    sequences = [Sequence(opening, len(tokens), sampling, forced=tuple(tokens)) for tokens in candidates]
    if with_tokens := [sequence for sequence in sequences if sequence.forced]:
        yield with_tokens
    require(all(len(one.logp) == len(one.forced) for one in sequences), "A candidate reply does not fit the cache.")
    return [sequence.logp for sequence in sequences]


def _pixels(config: ModelConfig, tiles: list[list[Tile]], image_tokens: int) -> Any:
    return collate_patches(tiles, config, image_tokens)
