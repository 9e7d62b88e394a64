"""Batched decoding with a KV cache, in which the replies to one prompt share its keys and values."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key

from oddgrid.distributed.sharding import any_in_lockstep
from oddgrid.vlm.attention import as_prompt_kv, node_attention, reply_attention, self_attention
from oddgrid.vlm.model import VLM
from oddgrid.vlm.prompts import PromptBatch

# Every step reads the whole reply cache, so the cache grows through these sizes instead of starting at
# the limit, which few replies reach.
_CACHE_SIZES = (32, 256)

Cache = tuple[Array, ...]  # Keys and values, with the layer first.
_LENGTH_AXES = -1, -2  # Of a prefix's keys and values.


@struct.dataclass
class Replies:
    tokens: Int[Array, "prompts replies tokens"]  # Zeros after the end.
    lengths: Int[Array, "prompts replies"]  # The stop token included.
    logp: Float[Array, "prompts replies tokens"]


@struct.dataclass
class Prefix:
    """All that decoding needs of its prompts."""

    cache: Cache
    lengths: Int[Array, " prompts"]
    last_token: Int[Array, " prompts"]
    last_position: Int[Array, " prompts"]

    @property
    def rows(self) -> int:
        return self.lengths.shape[-1]

    @property
    def length(self) -> int:
        """Of the cache, padding included."""
        return self.cache[0].shape[-1]

    @property
    def visible(self) -> Bool[Array, "prompts length"]:
        return jnp.arange(self.length) < self.lengths[:, None]

    def widened(self, rows: int, length: int) -> "Prefix":
        """With a longer cache, and with its last row repeated."""
        taken, more = jnp.minimum(jnp.arange(rows), self.rows - 1), length - self.length
        cache = tuple(_longer(x[:, taken], more, axis) for x, axis in zip(self.cache, _LENGTH_AXES, strict=True))
        return Prefix(cache, self.lengths[taken], self.last_token[taken], self.last_position[taken])

    def with_rows(self, part: "Prefix", start: Int[Array, ""]) -> "Prefix":
        """The rows from `start` on are those of `part`, whose cache may be shorter."""

        def put(old: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(old, new, start, axis=int(old.ndim > 1))

        return jax.tree.map(put, self, part)


class _Loop(NamedTuple):
    step: Int[Array, ""]
    last: Int[Array, "prompts replies"]
    running: Bool[Array, "prompts replies"]
    replies: Replies
    cache: Cache


@functools.partial(jax.jit, static_argnames=("max_tokens", "temperature", "top_p"))
def generate(
    model: VLM,
    prompts: PromptBatch,
    keys: Key[Array, "prompts replies"] | None = None,
    *,
    max_tokens: int,
    temperature: float = 1.0,
    top_p: float = 1.0,
) -> Replies:
    """Samples one reply per key, or without keys the greedy reply. Stops when every reply has.

    `logp` is that of the whole distribution, whatever `top_p` leaves of it.
    """
    # Cast once, not at every token.
    model = jax.tree.map(lambda weight: weight.astype(model.config.compute.dtype), model)
    return decode(model, prefill(model, prompts), keys, max_tokens=max_tokens, temperature=temperature, top_p=top_p)


@jax.named_scope("prefill")
def prefill(model: VLM, prompts: PromptBatch, length: int = 0, past: Prefix | None = None) -> Prefix:
    """Reads the prompts. Prefixes of one `length` share one decoding program, whatever their prompts' buckets.

    With `past`, each prompt goes on from that one's row, and opens with its last token.
    """

    def attend(q: Array, k: Array, v: Array, cache: Cache, layer: Array) -> tuple[Array, Cache]:
        cache = tuple(
            jax.lax.dynamic_update_slice(old, new[None], (layer, 0, 0, 0, 0))
            for old, new in zip(cache, as_prompt_kv(k, v), strict=True)
        )
        if past is None:
            return self_attention(q, k, v, causal=True, kernel=model.config.compute.attention), cache
        chain = jnp.full(q.shape[:2], own_length)  # A tree without branches.
        return node_attention(q, k, v, (past.cache[0][layer], past.cache[1][layer]), past.visible, chain), cache

    embedded, deepstack = model.embed(prompts)
    count, own_length = prompts.tokens.shape
    start = jnp.zeros(count, jnp.int32) if past is None else past.last_position
    empty = jax.vmap(as_prompt_kv)(*_empty_cache(model, count, max(length, own_length)))
    cache = model.decoder(embedded, prompts.positions + start[:, None, None], attend, empty, deepstack)[1]
    own = Prefix(cache, prompts.lengths, prompts.last_token, prompts.last_position + start)
    return own if past is None else _after(past, own)


def _after(past: Prefix, own: Prefix) -> Prefix:
    """Each row's new keys and values go where its old ones end."""

    def append(old: Array, new: Array, axis: int) -> Array:
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=axis)
        return jax.vmap(put, (1, 1, 0), 1)(_longer(old, own.length, axis), new, past.lengths)

    cache = tuple(map(append, past.cache, own.cache, _LENGTH_AXES))
    return Prefix(cache, past.lengths + own.lengths, own.last_token, own.last_position)


def _longer(x: Array, more: int, axis: int) -> Array:
    return jnp.pad(x, [(0, more * (own == axis)) for own in range(-x.ndim, 0)])


@jax.named_scope("decode")
def decode(
    model: VLM,
    prefix: Prefix,
    keys: Key[Array, "prompts replies"] | None,
    *,
    max_tokens: int,
    temperature: float,
    top_p: float = 1.0,
) -> Replies:
    config = model.config
    shape = (len(prefix.lengths), 1) if keys is None else keys.shape

    def advance(loop: _Loop) -> _Loop:
        hidden, cache = _next_state(model, prefix, loop)
        logp = model.log_probabilities(hidden, temperature)
        token = _argmax(logp) if keys is None else _draw(keys, loop.step, _nucleus(logp, top_p))
        chosen = jnp.take_along_axis(logp, token[..., None], axis=-1)[..., 0]
        replies = Replies(
            loop.replies.tokens.at[..., loop.step].set(jnp.where(loop.running, token, 0)),
            loop.replies.lengths + loop.running,
            loop.replies.logp.at[..., loop.step].set(jnp.where(loop.running, chosen, 0)),
        )
        running = loop.running & ~jnp.isin(token, jnp.array(config.stop_tokens, jnp.int32))
        return _Loop(loop.step + 1, token, running, replies, cache)

    def unfinished(size: int, loop: _Loop) -> Bool[Array, ""]:
        return (loop.step < size) & any_in_lockstep(loop.running.any(), model)

    tokens = jnp.zeros((*shape, max_tokens), jnp.int32)
    loop = _Loop(
        step=jnp.int32(0),
        last=jnp.broadcast_to(prefix.last_token[:, None], shape),
        running=jnp.ones(shape, bool),
        replies=Replies(tokens, tokens[..., 0], tokens.astype(jnp.float32)),
        cache=_empty_cache(model, *shape, 0),
    )
    for size in [*(size for size in _CACHE_SIZES if 2 * size < max_tokens), max_tokens]:
        more = _empty_cache(model, *shape, size - loop.cache[0].shape[3])
        loop = loop._replace(cache=jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=3), loop.cache, more))
        loop = jax.lax.while_loop(functools.partial(unfinished, size), advance, loop)
    return loop.replies


def _empty_cache(model: VLM, *shape: int) -> Cache:
    decoder = model.config.decoder
    zeros = jnp.zeros((decoder.layers, *shape, decoder.key_heads, decoder.head_width), model.config.compute.dtype)
    return zeros, zeros


def _next_state(model: VLM, prefix: Prefix, loop: _Loop) -> tuple[Array, Cache]:
    """One token of every reply. A prompt's replies lie along the decoder's sequence axis."""
    prompt_visible = prefix.visible
    reply_visible = jnp.arange(loop.cache[0].shape[3])[None, None] <= loop.step

    def attend(q: Array, k: Array, v: Array, cache: Cache, layer: Array) -> tuple[Array, Cache]:
        cache = tuple(
            jax.lax.dynamic_update_slice(old, new[None, :, :, None], (layer, 0, 0, loop.step, 0, 0))
            for old, new in zip(cache, (k, v), strict=True)
        )
        prompt_kv, reply_kv = ((whole[0][layer], whole[1][layer]) for whole in (prefix.cache, cache))
        return reply_attention(q[:, :, None], prompt_kv, prompt_visible, reply_kv, reply_visible)[:, :, 0], cache

    positions = jnp.broadcast_to((prefix.last_position + loop.step)[:, None, None], (*loop.last.shape, 3))
    return model.decoder(model.decoder.embed(loop.last), positions, attend, loop.cache)


def _nucleus(logp: Float[Array, "*batch vocabulary"], top_p: float) -> Float[Array, "*batch vocabulary"]:
    """Rules out all but the fewest likeliest tokens whose probabilities reach `top_p`."""
    if top_p == 1:
        return logp
    ranked = jnp.sort(logp, axis=-1, descending=True)
    before = jnp.cumsum(jnp.exp(ranked), axis=-1) - jnp.exp(ranked)
    least = jnp.min(ranked, axis=-1, where=before < top_p, initial=jnp.inf, keepdims=True)
    return jnp.where(logp >= least, logp, -jnp.inf)


def _draw(keys: Key[Array, "prompts replies"], step: Array, logp: Array) -> Int[Array, "prompts replies"]:
    """Each reply draws from its own key, so it does not depend on its batch or its device."""

    def noise(key: Key[Array, ""]) -> Array:
        return jax.random.gumbel(jax.random.fold_in(key, step), logp.shape[-1:], logp.dtype)

    return _argmax(jax.vmap(jax.vmap(noise))(keys) + logp)


def _argmax(x: Float[Array, "*batch vocabulary"]) -> Int[Array, "*batch"]:
    """On a CPU, XLA vectorises two plain reductions, but not `argmax` nor anything that it fuses into one."""

    def by_reductions(x: Array) -> Array:
        x, size = jax.lax.optimization_barrier(x), x.shape[-1]
        return jnp.where(x < x.max(axis=-1, keepdims=True), size, jnp.arange(size)).min(axis=-1)

    return jax.lax.platform_dependent(x, cpu=by_reductions, default=functools.partial(jnp.argmax, axis=-1))
