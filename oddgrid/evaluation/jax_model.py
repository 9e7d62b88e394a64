"""Answers requests with a JAX model on all of this host's devices."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oddgrid.evaluation.features import FeatureCache
from oddgrid.evaluation.models import TOP_TOKENS, Reply, Request
from oddgrid.runtime.files import Json
from oddgrid.runtime.placement import Kind, Placement, Program, choose_placement
from oddgrid.vlm import (
    VLM,
    Bucket,
    ModelConfig,
    Pretrained,
    Processor,
    Prompt,
    PromptBatch,
    collate,
    generate,
)
from oddgrid.vlm.prompts import Patches, round_up
from oddgrid.vlm.scoring import likeliest_first_tokens

# A batch holds `batch_size` prompts with this many patches (a megapixel), and fewer of larger ones.
_USUAL_PATCHES = 4096
# A CPU gains nothing from a batch of more tokens than this, and pays in full for the padding of a larger one.
_CPU_TOKENS = 5120
_FIRST_TOKEN = 0  # In place of a limit on tokens.


def placement_for(config: ModelConfig, dtype: str) -> Placement:
    """This host's devices, over which the model is sharded if it is too large for one."""
    count = sum(weight.size for weight in VLM(config).weights().values())
    return choose_placement("auto", count * np.dtype(dtype).itemsize)


class JaxModel:
    """Groups requests by size, so that a few compiled programs serve them all."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Mapping[str, Any],
        processor: Processor,
        placement: Placement,
        *,
        batch_size: int = 8,
        max_tokens: int | None = None,
        buckets: Sequence[Bucket] = (),
        identity: Json | None = None,
    ) -> None:
        """`batch_size` is per device. `max_tokens` caps every request's. `buckets` are tried before the usual."""
        self._weights = weights
        self._features = FeatureCache(config, placement)
        self.batch_size = batch_size * len(placement.devices)
        self.settings = {
            **(identity or {}),
            "dtype": config.compute.dtype,
            "decoding": "greedy",
            "max_tokens": max_tokens,
            "images": processor.image_rules.settings(),
        }
        self._config, self._processor, self.placement = config, processor, placement
        self._max_tokens, self._buckets = max_tokens, buckets
        self._program = functools.cache(self._compile)

    @classmethod
    def load(cls, pretrained: Pretrained, name: str, **options: Any) -> "JaxModel":
        dtype = pretrained.config.compute.dtype
        placement = placement_for(pretrained.config, dtype)
        weights = pretrained.weights(lambda name, weight: placement.put({name: weight.astype(dtype)})[name])
        identity = {"name": name, "weights": pretrained.fingerprint()}
        return cls(pretrained.config, weights, pretrained.processor, placement, identity=identity, **options)

    def replace_weights(self, weights: Mapping[str, Any], *, same_tower: bool = False) -> None:
        """For validation on live weights. The compiled programs stay, and with `same_tower` the features."""
        self._weights = weights
        if not same_tower:
            self._features.clear()

    def input_pixels(self, size: tuple[int, int]) -> int:
        tiles = self._processor.image_rules.layout(size)[1]
        return sum(width * height for width, height in tiles[:-1] or tiles)  # The last of several is a thumbnail.

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        prompts = [self._processor.encode(request.prompt, request.images) for request in requests]
        buckets, groups = [self._bucket(prompt.size) for prompt in prompts], collections.defaultdict(list)
        for index in sorted(range(len(prompts)), key=lambda index: prompts[index].size):
            limit = min(requests[index].max_tokens, self._max_tokens or requests[index].max_tokens)
            limit = _FIRST_TOKEN if requests[index].first_token else limit
            groups[buckets[index].image_tokens, limit].append(index)
        replies: dict[int, Reply] = {}
        for (_, limit), waiting in groups.items():
            while waiting:
                rows = self._rows([buckets[index] for index in waiting])
                taken, waiting = waiting[:rows], waiting[rows:]
                bucket = Bucket.around(buckets[index] for index in taken)
                replies |= zip(taken, self._generate([prompts[i] for i in taken], bucket, rows, limit), strict=True)
        return [replies[index] for index in range(len(requests))]

    def _bucket(self, size: Bucket) -> Bucket:
        image_tokens = self._processor.image_rules.padded(size.image_tokens)
        usual = Bucket(image_tokens, image_tokens + round_up(size.tokens - size.image_tokens, least=64))
        return next((bucket for bucket in self._buckets if bucket.holds(size)), usual)

    def _rows(self, waiting: Sequence[Bucket]) -> int:
        """The next batch's size, given the sizes in rising order. Powers of two keep the compiled shapes few."""
        devices = len(self.placement.devices)
        patches = max(waiting[0].image_tokens * self._config.vision.merge**2, _USUAL_PATCHES)
        most = max(self.batch_size // devices * _USUAL_PATCHES // patches, 1)
        each = min(most, 1 << (-(-len(waiting) // devices) - 1).bit_length())
        while self.placement.devices[0].platform == "cpu" and each > 1:
            taken = waiting[: each * devices]
            padded, real = each * taken[-1].tokens, sum(size.tokens for size in taken) / devices
            if padded <= _CPU_TOKENS and padded - real <= _CPU_TOKENS / 8:
                break
            each //= 2
        return devices * each

    def _generate(self, prompts: list[Prompt], bucket: Bucket, rows: int, max_tokens: int) -> list[Reply]:
        padded = prompts + prompts[-1:] * (rows - len(prompts))
        batch = collate(padded, self._config, bucket)
        if bucket.image_tokens and isinstance(batch.images, Patches):
            batch = dataclasses.replace(batch, images=self._features(self._weights, padded, batch.images))
        out = self.placement.join(self._program(max_tokens)(self._weights, self.placement.split(batch)))
        if max_tokens == _FIRST_TOKEN:
            return [self._first_token(*row) for row in zip(prompts, *out, strict=False)]
        return [
            Reply(self._processor.decode(tokens[:length]), prompt.size.tokens, int(length))
            for prompt, tokens, length in zip(prompts, out.tokens[:, 0], out.lengths[:, 0], strict=False)
        ]

    def _first_token(self, prompt: Prompt, logp: np.ndarray, tokens: np.ndarray) -> Reply:
        texts = [self._processor.decode(token) for token in tokens[:, None]]
        likeliest = dict(zip(texts[::-1], logp[::-1].tolist(), strict=True))  # Of tokens that read alike, the best.
        return Reply(texts[0], prompt.size.tokens, 1, first_token=likeliest)

    def _compile(self, max_tokens: int) -> Program:
        def greedy(weights: Mapping[str, Any], prompts: PromptBatch) -> Any:
            model = VLM.with_weights(self._config, weights)
            if max_tokens == _FIRST_TOKEN:
                return likeliest_first_tokens(model, prompts, TOP_TOKENS)
            return generate(model, prompts, max_tokens=max_tokens)

        return self.placement.program(greedy, (Kind.SHARED, Kind.BATCH), Kind.BATCH)
