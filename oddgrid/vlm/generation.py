"""Prefill and decoding on a paged cache. The engine schedules these, and `generate` runs them on one fixed batch."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key

from oddgrid.vlm.mixers import SCRATCH, Cache, Chunk, Rows
from oddgrid.vlm.model import VLM
from oddgrid.vlm.prompts import PromptBatch
from oddgrid.vlm.sampling import Draws, choose

FREE = -1  # In `Running.forced`, where the model chooses the token.


@struct.dataclass
class Stretches:
    """Stretches of prompts, end to end."""

    tokens: Int[Array, " tokens"]
    positions: Int[Array, "tokens 3"]
    slots: Int[Array, " tokens"]  # The image feature that goes here, or -1.
    chunk: Chunk


@struct.dataclass
class Running:
    """The sequences that are being decoded, a row each."""

    rows: Rows
    tokens: Int[Array, " rows"]  # The newest, which the cache does not hold yet.
    positions: Int[Array, " rows"]  # Its position.
    counts: Int[Array, " rows"]  # The tokens of the reply so far.
    left: Int[Array, " rows"]  # The most that may be added now. 0 for padding.
    forced: Int[Array, "rows steps"]  # The next tokens, where they are given.
    draws: Draws


@struct.dataclass
class Decoded:
    tokens: Int[Array, "rows steps"]  # Zeros after the end.
    logp: Float[Array, "rows steps"]
    lengths: Int[Array, " rows"]


@struct.dataclass
class Replies:
    tokens: Int[Array, "prompts replies tokens"]  # Zeros after the end.
    lengths: Int[Array, "prompts replies"]  # The stop token included.
    logp: Float[Array, "prompts replies tokens"]


@jax.named_scope("prefill")
def prefill(model: VLM, cache: Cache, stretches: Stretches, features: Float[Array, "slots levels width"]) -> Cache:
    is_image = stretches.slots[:, None] >= 0
    levels = features[stretches.slots].swapaxes(0, 1)
    embedded = jnp.where(is_image, levels[0], model.decoder.embed(stretches.tokens))
    deepstack = jnp.where(is_image, levels[1:], 0)
    return model.decoder.in_chunk(embedded[None], stretches.positions[None], stretches.chunk, cache, deepstack[:, None])


class _Loop(NamedTuple):
    step: Int[Array, ""]
    tokens: Int[Array, " rows"]
    is_running: Bool[Array, " rows"]
    decoded: Decoded
    hidden: Float[Array, "rows width"]
    cache: Cache


@jax.named_scope("decode")
def decode(
    model: VLM, cache: Cache, running: Running, fewest: Int[Array, ""]
) -> tuple[Cache, Decoded, Float[Array, "rows width"]]:
    """Adds tokens for as long as at least `fewest` rows run. Also gives the state that predicted each row's last."""
    stop_tokens = jnp.array(model.config.stop_tokens, jnp.int32)

    def advance(loop: _Loop) -> _Loop:
        step, live, so_far = loop.step, loop.is_running, loop.decoded
        rows = Rows(jnp.where(live[:, None], running.rows.tables, SCRATCH), live * (running.rows.indices + step))
        hidden, cache = model.decoder.in_rows(loop.tokens, running.positions + step, rows, loop.cache)
        logp = model.log_probabilities(hidden, running.draws.divisors)
        forced = running.forced[:, step]
        tokens = jnp.where(forced == FREE, choose(logp, running.draws, running.counts + step), forced)
        chosen = jnp.take_along_axis(logp, tokens[:, None], axis=-1)[:, 0]
        decoded = Decoded(
            so_far.tokens.at[:, step].set(jnp.where(live, tokens, 0)),
            so_far.logp.at[:, step].set(jnp.where(live, chosen, 0)),
            so_far.lengths + live,
        )
        has_stopped = jnp.isin(tokens, stop_tokens) & (forced == FREE)
        goes_on = live & ~has_stopped & (decoded.lengths < running.left)
        return _Loop(step + 1, tokens, goes_on, decoded, jnp.where(live[:, None], hidden, loop.hidden), cache)

    nothing = jnp.zeros_like(running.forced)
    start = _Loop(
        step=jnp.int32(0),
        tokens=running.tokens,
        is_running=running.left > 0,
        decoded=Decoded(nothing, nothing.astype(jnp.float32), nothing[:, 0]),
        hidden=jnp.zeros((len(nothing), model.config.decoder.width), model.config.compute.dtype),
        cache=cache,
    )
    end = jax.lax.while_loop(lambda loop: loop.is_running.sum() >= fewest, advance, start)
    return end.cache, end.decoded, end.hidden


def copy_pages(model: VLM, cache: Cache, sources: Int[Array, " copies"], targets: Int[Array, " copies"]) -> Cache:
    """The copies come first, and then padding whose target is the scratch page."""

    def copy(number: Array, cache: Cache) -> Cache:
        return model.decoder.mixers.copy_page(cache, sources[number], targets[number])

    return jax.lax.fori_loop(0, jnp.sum(targets != SCRATCH), copy, cache)


@functools.partial(jax.jit, static_argnames="max_tokens")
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
    (count, length), page_tokens = prompts.tokens.shape, model.decoder.mixers.page_tokens
    replies = 1 if keys is None else keys.shape[1]
    rows, for_prompt, for_reply = count * replies, length // page_tokens + 1, max_tokens // page_tokens + 2
    prompt_pages = 1 + jnp.arange(count * for_prompt).reshape(count, -1)
    reply_pages = 1 + prompt_pages.size + jnp.arange(rows * for_reply).reshape(rows, -1)
    cache = model.decoder.mixers.empty_cache(1 + prompt_pages.size + reply_pages.size)
    cache = _prefill_each(model, cache, prompts, prompt_pages)

    # A reply shares its prompt's full pages, and goes on in a copy of the last one.
    each_row = functools.partial(jnp.repeat, repeats=replies, axis=0)
    shared, lengths = each_row(prompt_pages), each_row(prompts.lengths)
    full, columns = lengths[:, None] // page_tokens, jnp.arange(1 << (for_prompt + for_reply - 1).bit_length())
    at = functools.partial(jnp.take_along_axis, axis=1, mode="clip")
    tables = jnp.where(columns < full, at(shared, columns[None]), at(reply_pages, columns - full))
    cache = copy_pages(model, cache, at(shared, full)[:, 0], reply_pages[:, 0])

    seeds = jnp.zeros((rows, 2), jnp.uint32) if keys is None else jax.random.key_data(keys).reshape(rows, 2)
    running = Running(
        Rows(tables, lengths),
        each_row(prompts.last_token),
        each_row(prompts.last_position),
        counts=jnp.zeros(rows, jnp.int32),
        left=jnp.full(rows, max_tokens),
        forced=jnp.full((rows, max_tokens), FREE, jnp.int32),
        draws=Draws(seeds, jnp.full(rows, 0.0 if keys is None else temperature), jnp.full(rows, top_p, jnp.float32)),
    )
    out = jax.tree.map(
        lambda x: x.reshape(count, replies, *x.shape[1:]), decode(model, cache, running, jnp.int32(1))[1]
    )
    return Replies(out.tokens, out.lengths, out.logp)


def _prefill_each(model: VLM, cache: Cache, prompts: PromptBatch, pages: Int[Array, "prompts pages"]) -> Cache:
    features, page_tokens = model.encode_images(prompts.images).levels, model.decoder.mixers.page_tokens
    indices, starts = jnp.arange(prompts.tokens.shape[1]), jnp.arange(pages.shape[1])[None] * page_tokens

    def prefill_one(row: Array, cache: Cache) -> Cache:
        written = jnp.where(indices < prompts.lengths[row], pages[row, indices // page_tokens], SCRATCH)
        chunk = Chunk(jnp.zeros_like(indices), indices, written, pages[row], starts)
        stretches = Stretches(prompts.tokens[row], prompts.positions[row], prompts.slots[row], chunk)
        return prefill(model, cache, stretches, features[row].swapaxes(0, 1))

    return jax.lax.fori_loop(0, len(pages), prefill_one, cache)
