"""Gated DeltaNet: a mixer with a state of fixed size in place of keys and values.

A page holds the state as it was after the page's last token, and the last few inputs, which a short convolution needs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from oddgrid.vlm import delta_rule
from oddgrid.vlm.config import DecoderConfig, DeltaConfig, Lora, ModelConfig
from oddgrid.vlm.delta_rule import BLOCK, Inputs
from oddgrid.vlm.layers import Linear, RMSNorm, Rotation, cast, weight
from oddgrid.vlm.mixers import SCRATCH, Chunk, Hidden, Rows, Trees
from oddgrid.vlm.trees import sees

Channels = Float[Array, "batch length channels"]  # Queries, keys and values, before the convolution.
Rates = Float[Array, "batch length 2 heads"]  # The rule's g and beta.


class DeltaWeights(nnx.Module):
    """Those of all such layers, stacked. The methods apply to one layer."""

    def __init__(self, decoder: DecoderConfig, config: DeltaConfig, lora: Lora | None) -> None:
        stack, values = (decoder.delta_layers,), config.heads * config.value_width
        self.config = config
        self.qkv = Linear(decoder.width, config.channels, stack, lora=lora)
        self.convolution = weight(*stack, config.channels, 1, config.taps)
        self.forget = Linear(decoder.width, config.heads, stack)
        self.forget_bias = weight(*stack, config.heads)
        self.log_rate = weight(*stack, config.heads)
        self.write = Linear(decoder.width, config.heads, stack)
        self.gate = Linear(decoder.width, values, stack, lora=lora)
        self.norm = RMSNorm(config.value_width, decoder.norm_epsilon, stack)
        self.out = Linear(values, decoder.width, stack, lora=lora)

    def project(self, x: Hidden) -> tuple[Channels, Rates]:
        forget, write = (project(x).astype(jnp.float32) for project in (self.forget, self.write))
        g = -jnp.exp(_rounded(self.log_rate, x)) * jax.nn.softplus(forget + _rounded(self.forget_bias, x))
        return self.qkv(x), jnp.stack([g, jax.nn.sigmoid(write)], axis=-2)

    def inputs(self, earlier: Channels, channels: Channels, rates: Rates) -> Inputs:
        """`earlier` are the rows before, one fewer than the taps."""
        config, (rows, length, _) = self.config, channels.shape
        extended = jnp.concatenate([earlier, channels], axis=1).astype(jnp.float32)
        taps = _rounded(self.convolution, channels)[:, 0].T
        mixed = jax.nn.silu(sum(tap * extended[:, at : at + length] for at, tap in enumerate(taps)))
        qk, v = jnp.split(mixed, [2 * config.key_heads * config.key_width], axis=-1)
        qk = qk.reshape(rows, length, -1, config.key_width)
        qk *= jax.lax.rsqrt(jnp.sum(jnp.square(qk), axis=-1, keepdims=True) + 1e-6)
        q, k = jnp.split(jnp.repeat(qk, config.heads // config.key_heads, axis=2), 2, axis=2)
        v = v.reshape(rows, length, config.heads, -1)
        return Inputs(q * config.key_width**-0.5, k, v, rates[:, :, 0], rates[:, :, 1])

    def output(self, x: Hidden, recalled: Float[Array, "batch length heads value_width"]) -> Hidden:
        gate = jax.nn.silu(self.gate(x).astype(jnp.float32))
        return self.out((self.norm(recalled.astype(x.dtype)).reshape(gate.shape) * gate).astype(x.dtype))


def _rounded(weight: nnx.Param, like: Array) -> Array:
    """In float32, but with the value that the engine's copy has, so that the trainer and the sampler agree."""
    return cast(weight, like).astype(jnp.float32)


class States(NamedTuple):
    """One layer's pages follow another's."""

    matrices: Float[Array, "pages heads key_width value_width"]
    tails: Float[Array, "pages earlier channels"]


@dataclass(frozen=True)
class DeltaNet:
    config: ModelConfig
    page_tokens: int

    def empty_cache(self, pages: int) -> States:
        return self._zeros(self.config.decoder.delta_layers * pages)

    def copy_page(self, cache: States, source: Int[Array, ""], target: Int[Array, ""]) -> States:
        firsts = self._first_page(cache, jnp.arange(self.config.decoder.delta_layers))
        return States(*(x.at[firsts + target].set(x[firsts + source]) for x in cache))

    @jax.named_scope("delta_net")
    def in_trees(self, layer: DeltaWeights, x: Hidden, _: Rotation, trees: Trees) -> Hidden:
        """No mask can keep siblings apart, so each branch gets a row, which starts from the prompt's states.

        The prompt is computed once, and the matrices once for each node.
        """
        (prompts, length), (channels, rates) = trees.prompt_visible.shape, layer.project(x)
        matrices, tails = self._zeros(prompts)
        inputs = layer.inputs(tails, channels[:, :length], rates[:, :length]).only(trees.prompt_visible)
        matrices, of_prompts = delta_rule.in_blocks(matrices, inputs)
        tails = _tails(tails, channels[:, :length], trees.prompt_visible.sum(axis=1))

        of_nodes = _along_branches(layer, States(matrices, tails), channels[:, length:], rates[:, length:], trees)
        return layer.output(x, jnp.concatenate([of_prompts, of_nodes], axis=1))

    @jax.named_scope("delta_net")
    def in_chunk(
        self, layer: DeltaWeights, x: Hidden, _: Rotation, chunk: Chunk, cache: States, number: Array
    ) -> tuple[Hidden, States]:
        """The tokens are laid out in blocks that each write one page, and that each read the state left before it."""
        (channels,), (rates,) = layer.project(x)
        first_page, (blocks, places) = self._first_page(cache, number), _blocks(chunk)
        count = len(channels) // BLOCK + len(chunk.context) + 1  # Each page, and the padding, may end a block early.
        starts, stops = (jnp.searchsorted(blocks, jnp.arange(count), side) for side in ("left", "right"))
        tokens = jnp.minimum(starts[:, None] + jnp.arange(BLOCK), len(channels) - 1)
        firsts, sizes = tokens[:, 0], stops - starts
        written = jnp.where(sizes > 0, chunk.pages[firsts], SCRATCH)

        earlier = self._earlier(chunk, channels, cache.tails, first_page, firsts)
        inputs = layer.inputs(earlier, channels[tokens], rates[tokens]).only(jnp.arange(BLOCK) < sizes[:, None])
        ends_page = written != jnp.append(written[1:], SCRATCH)
        tails = cache.tails.at[first_page + written * ends_page].set(_tails(earlier, channels[tokens], sizes))

        def advance(matrices: Array, each: tuple[delta_rule.Block, Array, Array, Array]) -> tuple[Array, Array]:
            block, goes_on, source, target = each
            state, out = delta_rule.one_block(jnp.where(goes_on, matrices[source], 0), block)
            return matrices.at[target].set(state), out

        sources = first_page + self._page_before(chunk, firsts)
        each = delta_rule.prepare(inputs), chunk.indices[firsts] > 0, sources, first_page + written
        matrices, out = jax.lax.scan(advance, cache.matrices, each)
        return layer.output(x, out[blocks, places][None]), States(matrices, tails)

    @jax.named_scope("delta_net")
    def in_rows(
        self, layer: DeltaWeights, x: Hidden, _: Rotation, rows: Rows, cache: States, number: Array
    ) -> tuple[Hidden, States]:
        tables, (channels, rates) = self._first_page(cache, number) + rows.tables, layer.project(x)
        indices = jnp.maximum(rows.indices - 1, 0), rows.indices
        sources, targets = (tables[jnp.arange(len(x)), own // self.page_tokens] for own in indices)
        matrices, tails = (
            jnp.where(jnp.expand_dims(rows.indices, range(1, own.ndim)), own[sources], 0) for own in cache
        )
        matrices, out = delta_rule.one_token(
            matrices, Inputs(*(own[:, 0] for own in layer.inputs(tails, channels, rates)))
        )
        tails = jnp.concatenate([tails[:, 1:], channels], axis=1)
        cache = States(cache.matrices.at[targets].set(matrices), cache.tails.at[targets].set(tails))
        return layer.output(x, out[:, None]), cache

    def _zeros(self, count: int) -> States:
        delta = self.config.decoder.delta
        assert delta is not None
        return States(
            jnp.zeros((count, delta.heads, delta.key_width, delta.value_width), jnp.float32),
            jnp.zeros((count, delta.taps - 1, delta.channels), self.config.compute.dtype),
        )

    def _first_page(self, cache: States, layer: Array) -> Array:
        return layer * (len(cache.tails) // self.config.decoder.delta_layers)

    def _page_before(self, chunk: Chunk, tokens: Int[Array, " some"]) -> Int[Array, " some"]:
        """The page of the token that comes before each, in its sequence."""
        start = (chunk.indices[tokens] - 1) // self.page_tokens * self.page_tokens
        return chunk.context[(chunk.starts[chunk.sequences[tokens]] == start[:, None]).argmax(axis=1)]

    def _earlier(self, chunk: Chunk, channels: Array, tails: Array, first_page: Array, tokens: Array) -> Channels:
        """The rows before each of these tokens: from the chunk as far back as its stretch goes, then from its page."""
        opening = _run_starts(chunk.sequences)[tokens]
        kept = tails[first_page + self._page_before(chunk, opening)]
        kept = jnp.where(chunk.indices[opening, None, None] > 0, kept, 0)
        wanted = tokens[:, None] + jnp.arange(-tails.shape[1], 0)
        from_page = kept[jnp.arange(len(tokens))[:, None], jnp.minimum(wanted - opening[:, None], -1)]
        return jnp.where((wanted >= opening[:, None])[..., None], channels[wanted], from_page)


def _tails(earlier: Channels, channels: Channels, lengths: Int[Array, " batch"]) -> Channels:
    """What takes the place of `earlier` after so many of each row's tokens."""
    places = lengths[:, None, None] + jnp.arange(earlier.shape[1])[:, None]
    return jnp.take_along_axis(jnp.concatenate([earlier, channels], axis=1), places, axis=1)


def _along_branches(layer: DeltaWeights, start: States, channels: Channels, rates: Rates, trees: Trees) -> Array:
    """What each node recalls. Branches go a few at a time, so that memory follows the nodes. Padding is skipped."""
    (prompts, nodes), config = trees.ends.shape, layer.config
    depth, numbers, rows = min(trees.depth, nodes), jnp.arange(nodes), jnp.arange(prompts)[:, None]
    at_a_time = min(nodes // depth, trees.branches)
    is_leaf = (trees.ends == numbers + 1) & ((trees.depths > 0) | (numbers == 0) | (depth == 1))
    owners = jnp.cumsum(is_leaf, axis=1) - is_leaf  # The first branch that holds each node.
    nothing = jnp.zeros((prompts, nodes, config.heads, config.value_width), jnp.float32)

    def paths(ends: Array, is_leaf: Array, first: Array) -> Int[Array, "at_a_time depth"]:
        leaves = jnp.searchsorted(jnp.cumsum(is_leaf), first + jnp.arange(at_a_time), side="right")
        return jax.vmap(lambda leaf: jnp.flatnonzero(sees(leaf, numbers, ends), size=depth))(leaves)

    def some(first: Array) -> Array:
        own = jax.vmap(paths, (0, 0, None))(trees.ends, is_leaf, first)
        matrices, tails = (jnp.repeat(x, at_a_time, axis=0) for x in start)
        along = (jax.lax.collapse(x[rows[..., None], own], 0, 2) for x in (channels, rates))
        recalled = delta_rule.in_blocks(matrices, layer.inputs(tails, *along))[1]
        places = jnp.clip(owners - first, 0, at_a_time - 1)
        return jnp.where(
            (places == owners - first)[..., None, None], recalled[rows * at_a_time + places, trees.depths], 0
        )

    if at_a_time == trees.branches:
        return some(jnp.int32(0))

    @jax.checkpoint
    def unless_padding(first: Array) -> Array:
        return jax.lax.cond(first < is_leaf.sum(axis=1).max(), some, lambda _: nothing, first)

    firsts = jnp.arange(0, trees.branches, at_a_time)
    return jax.lax.scan(lambda total, first: (total + unless_padding(first), None), nothing, firsts)[0]


def _blocks(chunk: Chunk) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
    """Each token's block, and its place there."""
    places = (jnp.arange(len(chunk.pages)) - _run_starts(chunk.pages)) % BLOCK
    return jnp.cumsum(places == 0) - 1, places


def _run_starts(values: Int[Array, " tokens"]) -> Int[Array, " tokens"]:
    """For each value, where its run of equal ones begins."""
    return jax.lax.cummax(jnp.where(values != jnp.roll(values, 1), jnp.arange(len(values)), 0))
