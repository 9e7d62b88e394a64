"""The language model that every family shares."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from oddgrid.distributed.sharding import SHARDS, gathered
from oddgrid.vlm import mixers
from oddgrid.vlm.config import DecoderConfig, Lora, ModelConfig
from oddgrid.vlm.layers import Linear, RMSNorm, Rotation, rotate, rotation, scan_layers, weight
from oddgrid.vlm.mixers import Cache, Chunk, Hidden, Mixer, Rows, Trees
from oddgrid.vlm.products import float32_product
from oddgrid.vlm.unstacked import run_layers

Positions = Int[Array, "batch length 3"]
Deepstack = Float[Array, "levels batch prefix width"]  # Level i is added to the start of layer i's output.
Head = Float[Array, "vocabulary width"]


class DecoderLayers(nnx.Module):
    """All layers, stacked. The methods apply to one layer, as `scan_layers` hands it out."""

    def __init__(self, config: DecoderConfig, lora: Lora | None) -> None:
        stack, width, epsilon = (config.layers,), config.width, config.norm_epsilon
        self.head_width = config.head_width
        self.attention_norm = RMSNorm(width, epsilon, stack)
        self.q = Linear(width, config.heads * config.head_width, stack, lora=lora)
        self.k = Linear(width, config.key_heads * config.head_width, stack, lora=lora)
        self.v = Linear(width, config.key_heads * config.head_width, stack, lora=lora)
        self.q_norm = RMSNorm(config.head_width, epsilon, stack) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_width, epsilon, stack) if config.qk_norm else None
        self.out = Linear(config.heads * config.head_width, width, stack, lora=lora)
        self.mlp_norm = RMSNorm(width, epsilon, stack)
        self.gate = Linear(width, config.mlp_width, stack, lora=lora)
        self.up = Linear(width, config.mlp_width, stack, lora=lora)
        self.down = Linear(config.mlp_width, width, stack, lora=lora)

    def qkv(self, x: Hidden, by: Rotation) -> tuple[Array, Array, Array]:
        q, k, v = (project(x).reshape(*x.shape[:2], -1, self.head_width) for project in (self.q, self.k, self.v))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return rotate(q, by), rotate(k, by), v

    def mlp(self, x: Hidden) -> Hidden:
        x = self.mlp_norm(x)
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        decoder = config.decoder
        self.config = config
        self.embedding = weight(decoder.vocabulary, decoder.width)
        self.layers = DecoderLayers(decoder, config.adapters("decoder"))
        self.norm = RMSNorm(decoder.width, decoder.norm_epsilon)
        self.head = None if decoder.tied else weight(decoder.vocabulary, decoder.width)

    @property
    def mixer(self) -> Mixer:
        return mixers.mixer_for(self.config)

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

        def apply(x: Hidden, layer: DecoderLayers, number: Array) -> Hidden:
            mixed = self.mixer.in_trees(layer, layer.attention_norm(x), by, trees)
            return _with_level(self._after_mixer(layer, x, mixed), deepstack, number)

        return scan_layers(apply, x, self.layers, remat=self.config.compute.remat)

    @jax.named_scope("decoder")
    def in_chunk(self, x: Hidden, positions: Positions, chunk: Chunk, cache: Cache, deepstack: Deepstack) -> Cache:
        by = self._rotation(positions)

        def apply(carry: tuple[Hidden, Cache], layer: DecoderLayers, number: Array) -> tuple[Hidden, Cache]:
            x, cache = carry
            mixed, cache = self.mixer.in_chunk(layer, layer.attention_norm(x), by, chunk, cache, number)
            return _with_level(self._after_mixer(layer, x, mixed), deepstack, number), cache

        return run_layers(apply, (x, cache), self.layers, unroll=False)[1]

    @jax.named_scope("decoder")
    def in_rows(
        self, tokens: Int[Array, " rows"], positions: Int[Array, " rows"], rows: Rows, cache: Cache
    ) -> tuple[Float[Array, "rows width"], Cache]:
        by = self._rotation(jnp.tile(positions[:, None, None], 3))

        def apply(carry: tuple[Hidden, Cache], layer: DecoderLayers, number: Array) -> tuple[Hidden, Cache]:
            x, cache = carry
            mixed, cache = self.mixer.in_rows(layer, layer.attention_norm(x), by, rows, cache, number)
            return self._after_mixer(layer, x, mixed), cache

        x, cache = run_layers(apply, (self.embed(tokens[:, None]), cache), self.layers, unroll=True)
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

    def _has_part_of(self, table: Head) -> bool:
        """Whether other shards hold the rest of the vocabulary."""
        return self.config.compute.shards > 1 and len(table) < self.config.decoder.vocabulary

    def _rotation(self, positions: Positions) -> Rotation:
        return rotation(_rope_angles(positions, self.config.decoder))

    def _after_mixer(self, layer: DecoderLayers, x: Hidden, mixed: Hidden) -> Hidden:
        x += self._summed(mixed)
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
    """Interleaved M-RoPE: frequencies go in turn to time, row and column, and the leftover ones to time."""
    index = np.arange(config.head_width // 2)
    axis = index % 3
    axis[index >= 3 * np.array(config.mrope_sections or (0, 0, 0))[axis]] = 0
    return positions[..., axis] * (config.rope_base ** (-index / len(index))).astype(np.float32)
