"""The language model that every family shares."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from oddgrid.distributed.sharding import SHARDS, gathered
from oddgrid.vlm.cache import Mixers, mixers_of
from oddgrid.vlm.config import DecoderConfig, DeltaConfig, Lora, ModelConfig
from oddgrid.vlm.delta_net import DeltaWeights
from oddgrid.vlm.layers import Linear, RMSNorm, Rotation, Stack, rotate, rotation, scan_in_turn, weight
from oddgrid.vlm.mixers import Cache, Chunk, Hidden, Rows, Trees
from oddgrid.vlm.products import float32_product
from oddgrid.vlm.unstacked import run_layers

Positions = Int[Array, "batch length 3"]
Deepstack = Float[Array, "levels batch prefix width"]  # Level i is added to the start of layer i's output.
Head = Float[Array, "vocabulary width"]


class _Layers(nnx.Module):
    """All layers of one kind, stacked. The methods apply to one layer, as `scan_layers` hands it out."""

    is_sharded = True  # Whether each shard has only some of the mixer's heads.

    def __init__(self, config: DecoderConfig, count: int, lora: Lora | None) -> None:
        stack, width = (count,), config.width
        self.attention_norm = _norm(config, width, stack)
        self.mlp_norm = _norm(config, width, stack)
        self.gate = Linear(width, config.mlp_width, stack, lora=lora)
        self.up = Linear(width, config.mlp_width, stack, lora=lora)
        self.down = Linear(config.mlp_width, width, stack, lora=lora)

    @property
    def for_mixer(self) -> nnx.Module:
        return self

    def mlp(self, x: Hidden) -> Hidden:
        x = self.mlp_norm(x)
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


class AttentionLayers(_Layers):
    def __init__(self, config: DecoderConfig, lora: Lora | None) -> None:
        super().__init__(config, config.attention_layers, lora)
        stack, width, head_width = (config.attention_layers,), config.width, config.head_width
        self.head_width, self.is_gated = head_width, config.gated_attention
        self.q = Linear(width, (1 + self.is_gated) * config.heads * head_width, stack, bias=config.qkv_bias, lora=lora)
        self.k = Linear(width, config.key_heads * head_width, stack, bias=config.qkv_bias, lora=lora)
        self.v = Linear(width, config.key_heads * head_width, stack, bias=config.qkv_bias, lora=lora)
        self.q_norm = _norm(config, head_width, stack) if config.qk_norm else None
        self.k_norm = _norm(config, head_width, stack) if config.qk_norm else None
        self.out = Linear(config.heads * head_width, width, stack, lora=lora)

    def qkv(self, x: Hidden, by: Rotation) -> tuple[Array, Array, Array, Array | None]:
        """And the output's gate, if there is one. Each head's follows its query."""
        q, k, v = (project(x).reshape(*x.shape[:2], -1, self.head_width) for project in (self.q, self.k, self.v))
        q, gate = (q[:, :, ::2], q[:, :, 1::2]) if self.is_gated else (q, None)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return rotate(q, by), rotate(k, by), v, gate

    def output(self, attended: Array, gate: Array | None) -> Hidden:
        return self.out(attended if gate is None else attended * jax.nn.sigmoid(gate.reshape(attended.shape)))


class DeltaLayers(_Layers):
    is_sharded = False

    def __init__(self, config: DecoderConfig, delta: DeltaConfig, lora: Lora | None) -> None:
        super().__init__(config, config.delta_layers, lora)
        self.delta = DeltaWeights(config, delta, lora)

    @property
    def for_mixer(self) -> nnx.Module:
        return self.delta


def _norm(config: DecoderConfig, width: int, stack: Stack = ()) -> RMSNorm:
    return RMSNorm(width, config.norm_epsilon, stack, adds_one=config.norms_add_one)


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        decoder, lora = config.decoder, config.adapters("decoder")
        self.config = config
        self.embedding = weight(decoder.vocabulary, decoder.width)
        self.layers = AttentionLayers(decoder, lora)
        self.delta_layers = DeltaLayers(decoder, decoder.delta, lora) if decoder.delta else None
        self.norm = _norm(decoder, decoder.width)
        self.head = None if decoder.tied else weight(decoder.vocabulary, decoder.width)

    @property
    def mixers(self) -> Mixers:
        return mixers_of(self.config)

    def embed(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        table, dtype = self.embedding.get_value(), self.config.compute.dtype
        if not self._has_part_of(table):
            return table[tokens].astype(dtype)
        rows = tokens - jax.lax.axis_index(SHARDS) * len(table)
        is_here = (rows >= 0) & (rows < len(table))
        return self._summed(jnp.where(is_here[..., None], table[rows], 0).astype(dtype))

    @jax.named_scope("decoder")
    def in_trees(self, x: Hidden, positions: Positions, trees: Trees, deepstack: Deepstack) -> Hidden:
        by = self._rotation(positions)

        def apply(kind: int, x: Hidden, layer: _Layers, number: Array) -> Hidden:
            mixed = self.mixers.each[kind].in_trees(layer.for_mixer, layer.attention_norm(x), by, trees)
            return _with_level(self._after_mixer(layer, x, mixed), deepstack, number)

        return scan_in_turn(self._kinds(apply), x, remat=self.config.compute.remat)

    @jax.named_scope("decoder")
    def in_chunk(self, x: Hidden, positions: Positions, chunk: Chunk, cache: Cache, deepstack: Deepstack) -> Cache:
        by = self._rotation(positions)

        def apply(kind: int, carry: tuple[Hidden, Cache], layer: _Layers, number: Array) -> tuple[Hidden, Cache]:
            (x, cache), mixer = carry, self.mixers.each[kind]
            mixed, own = mixer.in_chunk(layer.for_mixer, layer.attention_norm(x), by, chunk, cache[kind], number)
            x = _with_level(self._after_mixer(layer, x, mixed), deepstack, number)
            return x, (*cache[:kind], own, *cache[kind + 1 :])

        return run_layers(self._kinds(apply), (x, cache), unroll=False)[1]

    @jax.named_scope("decoder")
    def in_rows(
        self, tokens: Int[Array, " rows"], positions: Int[Array, " rows"], rows: Rows, cache: Cache
    ) -> tuple[Float[Array, "rows width"], Cache]:
        by = self._rotation(jnp.tile(positions[:, None, None], 3))

        def apply(kind: int, carry: tuple[Hidden, Cache], layer: _Layers, number: Array) -> tuple[Hidden, Cache]:
            (x, cache), mixer = carry, self.mixers.each[kind]
            mixed, own = mixer.in_rows(layer.for_mixer, layer.attention_norm(x), by, rows, cache[kind], number)
            return self._after_mixer(layer, x, mixed), (*cache[:kind], own, *cache[kind + 1 :])

        x, cache = run_layers(self._kinds(apply), (self.embed(tokens[:, None]), cache), unroll=True)
        return x[:, 0], cache

    def whole_head(self) -> Head:
        """For several calls of `logits`, which under FSDP would each gather it."""
        return gathered(self._head, self.config.compute.dtype)

    @jax.named_scope("logits")
    def logits(self, x: Float[Array, "*batch width"], head: Head | None = None) -> Float[Array, "*batch vocabulary"]:
        head = self._head if head is None else head
        logits = float32_product("...d,vd->...v", self.norm(x), head.astype(x.dtype))
        return jax.lax.all_gather(logits, SHARDS, axis=x.ndim - 1, tiled=True) if self._has_part_of(head) else logits

    @property
    def _head(self) -> Head:
        return (self.embedding if self.head is None else self.head).get_value()

    def _kinds(self, apply: Callable[..., Any]) -> list[tuple[Callable[..., Any], _Layers]]:
        """Each stack of layers, with `apply` given its place among the mixers."""
        stacks = [stack for stack in (self.delta_layers, self.layers) if stack is not None]
        return [(functools.partial(apply, kind), stack) for kind, stack in enumerate(stacks)]

    def _has_part_of(self, table: Head) -> bool:
        """Whether other shards hold the rest of the vocabulary."""
        return self.config.compute.shards > 1 and len(table) < self.config.decoder.vocabulary

    def _rotation(self, positions: Positions) -> Rotation:
        return rotation(_rope_angles(positions, self.config.decoder))

    def _after_mixer(self, layer: _Layers, x: Hidden, mixed: Hidden) -> Hidden:
        x += self._summed(mixed) if layer.is_sharded else mixed
        return x + self._summed(layer.mlp(x))

    def _summed(self, x: Array) -> Array:
        """Over the shards, each of which has only its own heads' or columns' terms."""
        return jax.lax.psum(x, SHARDS) if self.config.compute.shards > 1 else x


def _with_level(x: Hidden, deepstack: Deepstack, number: Array) -> Hidden:
    if not len(deepstack):
        return x
    level = jnp.where(number < len(deepstack), deepstack[jnp.minimum(number, len(deepstack) - 1)], 0)
    return x + jnp.pad(level, ((0, 0), (0, x.shape[1] - level.shape[1]), (0, 0)))


def _rope_angles(positions: Positions, config: DecoderConfig) -> Array:
    """M-RoPE: each frequency follows time, row or column. Where they take turns, the leftover ones follow time."""
    index, sections = np.arange(int(config.head_width * config.rotated_share) // 2), config.mrope_sections or (0, 0, 0)
    axis = np.where(index < 3 * np.array(sections)[index % 3], index % 3, 0)
    axis = axis if config.mrope_in_turn else np.repeat(np.arange(3), sections)
    return positions[..., axis] * (config.rope_base ** (-index / len(index))).astype(np.float32)
