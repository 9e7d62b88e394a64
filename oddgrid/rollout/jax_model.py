"""Answers requests with a JAX model on all of this host's devices."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, UInt32

from oddgrid.distributed import chips
from oddgrid.distributed.placement import Placement, Program, Spread, choose_placement
from oddgrid.io.files import Json
from oddgrid.io.threads import cores, map_ahead
from oddgrid.rollout.batches import Batch, Batcher, Row
from oddgrid.rollout.choices import LEAST_MASS, choice_weights
from oddgrid.rollout.features import FeatureStore
from oddgrid.rollout.models import TOP_TOKENS, Reply, Request
from oddgrid.rollout.prefixes import Collate, Prefixes
from oddgrid.vlm import VLM, Bucket, ModelConfig, Pretrained, Processor, Prompt, PromptBatch, Replies, generation
from oddgrid.vlm.messages import as_messages
from oddgrid.vlm.model import Weights
from oddgrid.vlm.prompts import bucket_for
from oddgrid.vlm.scoring import likeliest_first_tokens, score_tree
from oddgrid.vlm.trees import Tokens, TokenTree, count_nodes

# The host keeps this share of a device's memory in image features: on 24 GB, five of Qwen3-VL-8B's largest overviews.
_FEATURE_SHARE, _LEAST_FEATURE_BYTES = 1 / 8, 256 * 2**20
# Keys and values may take this share of what the weights leave of a device's memory. A CPU's is not known.
_PREFIX_SHARE, _CPU_PREFIX_BYTES = 1 / 4, 2**30
_FIRST_TOKEN = 0  # In place of a limit on tokens: nothing is decoded.


class _Decoding(NamedTuple):
    max_tokens: int
    temperature: float | None  # None is greedy.
    top_p: float = 1.0


def placement_for(config: ModelConfig, dtype: str) -> Placement:
    """This host's devices, over which the model is sharded if it is too large for one."""
    return choose_placement("auto", _weight_bytes(config, dtype))


def _weight_bytes(config: ModelConfig, dtype: str) -> int:
    return sum(weight.size for weight in VLM(config).weights().values()) * np.dtype(dtype).itemsize


def _room_for_prefixes(config: ModelConfig, placement: Placement) -> int:
    if not (memory := placement.memory_limit()):
        return _CPU_PREFIX_BYTES
    shards = len(placement.devices) if placement.strategy == "fsdp" else 1
    return max(int(_PREFIX_SHARE * (memory - _weight_bytes(config, config.compute.dtype) / shards)), 0)


class JaxModel:
    """Groups requests by size, so that a few compiled programs serve them all.

    Requests that sample from one prompt and the same image objects share that prompt's pass and its cache. Of a
    request that `recurs`, the keys and values up to an image's end are kept for later ones.
    """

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
        collate: Collate | None = None,
        raise_limits: bool = False,
        padded_group: int = 0,
        prefix_bytes: int | None = None,
    ) -> None:
        """`batch_size` is per device. `max_tokens` caps every request's, and with `raise_limits` replaces it.

        `buckets` precede the default sizes. `collate` is for a trainer, which knows what part of the vision encoder
        is frozen. By default all of it is. With `padded_group`, every batch is padded to the most prompts, and each
        sampled prompt to that many replies. `prefix_bytes` limits the keys and values that a device keeps between
        calls, and 0 keeps none.
        """
        limit = max(int(_FEATURE_SHARE * (chips.memory(placement.own_devices[0]) or 0)), _LEAST_FEATURE_BYTES)
        self._features = FeatureStore(config, processor.image_rules, placement, limit, buckets=buckets)
        self._collate = collate or self._features.collate
        self.batch_size = batch_size * len(placement.devices)
        self.settings = {
            **(identity or {}),
            "dtype": config.compute.dtype,
            "decoding": "greedy",
            "max_tokens": max_tokens,
            "images": processor.image_rules.settings(),
        }
        self._config, self.processor, self.placement = config, processor, placement
        self._max_tokens, self._raise_limits, self._buckets = max_tokens, raise_limits, buckets
        self._padded_group = padded_group
        self._batcher = Batcher(placement, batch_size, config.vision.merge, buckets, is_padded=bool(padded_group))
        room = _room_for_prefixes(config, placement) if prefix_bytes is None else prefix_bytes
        length = max((one.tokens - 1 for one in buckets), default=0)
        self._prefixes = Prefixes(config, processor.image_rules, placement, self._collate, room, length)
        self._first_tokens = _first_tokens_program(config, placement)
        self._score = _score_program(config, placement)
        self._decode = functools.cache(functools.partial(_decode_program, config, placement))
        self.replace_weights(weights)

    @classmethod
    def load(cls, pretrained: Pretrained, name: str, **options: Any) -> "JaxModel":
        dtype = pretrained.config.compute.dtype
        placement = placement_for(pretrained.config, dtype)
        weights = pretrained.weights(lambda name, weight: placement.put({name: weight.astype(dtype)})[name])
        identity = {"name": name, "weights": pretrained.fingerprint()}
        return cls(pretrained.config, weights, pretrained.processor, placement, identity=identity, **options)

    def replace_weights(self, weights: Mapping[str, Any], *, same_tower: bool = False) -> None:
        """For a model that is being trained. The compiled programs stay, and with `same_tower` the features."""
        self._weights = self._features.weights = weights
        self._prefixes.clear()
        if not same_tower:
            self._features.clear()

    def input_pixels(self, size: tuple[int, int]) -> int:
        tiles = self.processor.image_rules.layout(size)[1]
        return sum(width * height for width, height in tiles[:-1] or tiles)  # The last of several is a thumbnail.

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        spelled = {n: words for n, request in enumerate(requests) if (words := self._long_choices(request))}
        scores = self.score([requests[n] for n in spelled], [list(words.values()) for words in spelled.values()])
        replies = self._decoded({n: request for n, request in enumerate(requests) if n not in spelled})
        for (index, words), own in zip(spelled.items(), scores, strict=True):
            likeliest, prompt = dict(zip(words, own, strict=True)), requests[index]
            size = self.processor.measure(prompt.prompt, [image.size for image in prompt.images])
            text = max(likeliest, key=likeliest.__getitem__) if np.exp(own).sum() >= LEAST_MASS else ""
            replies[index] = Reply(text, size.tokens, 1, first_token=likeliest)
        if self._raise_limits:  # A model that reasons first opens with no choice, so decode its whole reply.
            replies |= self._decoded(
                {
                    index: dataclasses.replace(request, first_token=False)
                    for index, request in enumerate(requests)
                    if request.choices and sum(choice_weights(replies[index].first_token, request.choices)) < LEAST_MASS
                }
            )
        return [replies[index] for index in range(len(requests))]

    def score(self, requests: Sequence[Request], candidates: Sequence[Sequence[Tokens]]) -> list[list[float]]:
        """The log-probability that each request's reply opens with each of its candidates. A prompt is read once."""
        scores = {}
        unsampled = [dataclasses.replace(request, first_token=True) for request in requests]
        for batch in self._batcher.batches(self._rows(unsampled).get(_Decoding(_FIRST_TOKEN, None), [])):
            groups = [candidates[row.requests[0]] for row in batch.padded]
            sizes = max(map(count_nodes, groups)), max(map(len, groups)), max(len(c) for own in groups for c in own)
            tree = TokenTree.of(groups, *(1 << (size - 1).bit_length() for size in sizes))
            logp = self.placement.join(self._score(self._weights, self._on_devices(batch), self.placement.split(tree)))
            for row, group, own in zip(batch.rows, groups, logp, strict=False):
                scores[row.requests[0]] = [float(own[n, : len(tokens)].sum()) for n, tokens in enumerate(group)]
        return [scores[index] for index in range(len(requests))]

    def _long_choices(self, request: Request) -> dict[str, Tokens]:
        """The tokens of each spelling of the choices. Empty if every spelling is a single token."""
        spellings = (word for choice in request.choices for word in (choice, choice.capitalize()))
        words = {word: tuple(self.processor.encode_reply(word)[:-1].tolist()) for word in spellings}
        return words if any(len(tokens) > 1 for tokens in words.values()) and all(words.values()) else {}

    def _decoded(self, wanted: Mapping[int, Request]) -> dict[int, Reply]:
        indices, requests, answers = list(wanted), list(wanted.values()), dict[int, Reply]()
        for how, rows in self._rows(requests).items():
            batches = self._batcher.batches(rows)
            if how.max_tokens == _FIRST_TOKEN:
                answers.update(answer for batch in batches for answer in self._answer_first_tokens(batch))
                continue
            for together in self._batcher.decoded_together(batches):
                answers.update(self._answer_together(requests, how, together))
        return {indices[place]: reply for place, reply in answers.items()}

    def _rows(self, requests: Sequence[Request]) -> dict[_Decoding, list[Row]]:
        sharing: dict[tuple[Any, ...], list[int]] = collections.defaultdict(list)
        for index, request in enumerate(requests):
            limit = self._max_tokens or request.max_tokens
            limit = limit if self._raise_limits else min(limit, request.max_tokens)
            if request.sampling and not request.first_token:
                how = _Decoding(limit, request.sampling.temperature, request.sampling.top_p)
                sharing[how, as_messages(request.prompt, len(request.images)), *map(id, request.images)].append(index)
            else:
                sharing[_Decoding(_FIRST_TOKEN if request.first_token else limit, None), index].append(index)

        def encode(indices: Sequence[int]) -> Row:
            request = requests[indices[0]]
            prompt = self.processor.encode(request.prompt, request.images)
            is_cut = request.recurs and not request.first_token
            bucket = bucket_for(prompt.size, self._buckets, self.processor.image_rules.padded)
            return Row(prompt, bucket, indices, self._prefixes.pieces(prompt) if is_cut else [])

        rows = map_ahead(encode, sharing.values(), workers=cores(), ahead=len(sharing))
        alike = collections.defaultdict(list)
        for (how, *_), row in zip(sharing, rows, strict=True):
            alike[how].append(row)
        return alike

    def _on_devices(self, batch: Batch) -> PromptBatch:
        return self.placement.split(self._collate([row.prompt for row in batch.padded], batch.bucket))

    def _answer_first_tokens(self, batch: Batch) -> Iterator[tuple[int, Reply]]:
        results = self.placement.join(self._first_tokens(self._weights, self._on_devices(batch)))
        for row, *likeliest in zip(batch.rows, *results, strict=False):
            yield row.requests[0], self._first_token(row.prompt, *likeliest)

    def _answer_together(
        self, requests: Sequence[Request], how: _Decoding, batches: Sequence[Batch]
    ) -> Iterator[tuple[int, Reply]]:
        """Each batch is prefilled at its own size, and then all are decoded as one."""
        placement, rows = self.placement, self._batcher.joined_rows(batches)
        prefix = self._prefixes.join(list(map(self._read, batches)), len(rows) // len(placement.devices))
        # A CPU pays in full for padded replies, so episodes that have all parted get a shape of their own.
        have_parted = placement.devices[0].platform == "cpu" and all(len(row.requests) == 1 for row in rows)
        group = 0 if have_parted else self._padded_group
        keys = placement.split(_keys(requests, rows, group)) if how.temperature else None
        out = placement.join(self._decode(how)(self._weights, prefix, keys))
        for place in {id(row): place for place, row in enumerate(rows)}.values():  # Padding repeats a row.
            row, own = rows[place], (out.tokens[place], out.lengths[place], out.logp[place])
            for index, tokens, length, logp in zip(row.requests, *own, strict=False):
                cut_off = length == how.max_tokens and tokens[-1] not in self._config.stop_tokens
                yield (
                    index,
                    Reply(
                        self.processor.decode(tokens[:length]),
                        row.prompt.size.tokens,
                        len(tokens[:length]),
                        tokens=tuple(tokens[:length].tolist()),
                        logp=tuple(logp[:length].tolist()),
                        finish_reason="length" if cut_off else "stop",
                        prompt=row.prompt if how.temperature else None,
                    ),
                )

    def _read(self, batch: Batch) -> generation.Prefix:
        if batch.rows[0].pieces:
            return self._prefixes.read_in_pieces(self._weights, [row.pieces for row in batch.padded])
        return self._prefixes.read(self._weights, [row.prompt for row in batch.padded], batch.bucket)

    def _first_token(self, prompt: Prompt, logp: np.ndarray, tokens: np.ndarray) -> Reply:
        texts = [self.processor.decode(token) for token in tokens[:, None]]
        likeliest = dict(zip(texts[::-1], logp[::-1].tolist(), strict=True))  # Of tokens that read alike, the best.
        return Reply(texts[0], prompt.size.tokens, 1, first_token=likeliest)


def _decode_program(config: ModelConfig, placement: Placement, how: _Decoding) -> Program:
    def decode(weights: Weights, prefix: generation.Prefix, words: Array | None) -> Replies:
        keys = None if words is None else jax.random.wrap_key_data(words, impl="threefry2x32")
        model = VLM.with_weights(config, weights)
        return generation.decode(
            model, prefix, keys, max_tokens=how.max_tokens, temperature=how.temperature or 1.0, top_p=how.top_p
        )

    return placement.program(decode, (Spread.SHARED, Spread.BATCH, Spread.BATCH), Spread.BATCH)


def _first_tokens_program(config: ModelConfig, placement: Placement) -> Program:
    def first_tokens(weights: Weights, prompts: PromptBatch) -> tuple[Array, Array]:
        return likeliest_first_tokens(VLM.with_weights(config, weights), prompts, TOP_TOKENS)

    return placement.program(first_tokens, (Spread.SHARED, Spread.BATCH), Spread.BATCH)


def _score_program(config: ModelConfig, placement: Placement) -> Program:
    def score(weights: Weights, prompts: PromptBatch, tree: TokenTree) -> Array:
        return score_tree(VLM.with_weights(config, weights), prompts, tree)[0]

    return placement.program(score, (Spread.SHARED, Spread.BATCH, Spread.BATCH), Spread.BATCH)


def _keys(requests: Sequence[Request], rows: Sequence[Row], least: int) -> UInt32[np.ndarray, "prompts replies 2"]:
    """Each request's seed as a key's two words. A row with fewer requests than others repeats its own."""
    seeds = [sampling.seed % 2**64 if (sampling := request.sampling) else 0 for request in requests]
    words = np.array([divmod(seed, 2**32) for seed in seeds], np.uint32)
    counts = {len(row.requests) for row in rows}
    # Where episodes have parted, rows have any number of requests. Powers of two keep the compiled shapes few.
    most = max(*counts, least) if least or len(counts) == 1 else 1 << (max(counts) - 1).bit_length()
    return words[np.stack([np.resize(row.requests, most) for row in rows])]
