"""The language model that every family shares."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from oddgrid.vlm.config import DecoderConfig, Lora, ModelConfig
from oddgrid.vlm.layers import (
    Linear,
    RMSNorm,
    Rotation,
    cast,
    kept,
    rotate,
    rotation,
    scan_layers,
    weight,
)
from oddgrid.vlm.products import float32_product

# (q, k, v, cache, layer index) -> (attended values, cache). Prefill, decoding and scoring differ only in this.
Attend = Callable[[Array, Array, Array, Any, Array], tuple[Array, Any]]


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

    def qkv(self, x: Float[Array, "batch length width"], turn: Rotation) -> tuple[Array, Array, Array]:
        x = self.attention_norm(x)
        q, k, v = (project(x).reshape(*x.shape[:2], -1, self.head_width) for project in (self.q, self.k, self.v))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return rotate(q, turn), rotate(k, turn), v

    def mlp(self, x: Float[Array, "batch length width"]) -> Float[Array, "batch length width"]:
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

    def embed(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        return self.embedding.get_value()[tokens].astype(self.config.compute.dtype)

    @jax.named_scope("decoder")
    def __call__(
        self,
        x: Float[Array, "batch length width"],
        positions: Int[Array, "batch length 3"],
        attend: Attend,
        cache: Any = None,
        deepstack: Float[Array, "levels batch prefix width"] | None = None,
    ) -> tuple[Float[Array, "batch length width"], Any]:
        """Runs the layers. Level i of `deepstack` is added to the start of layer i's output."""
        turn = rotation(_rope_angles(positions, self.config.decoder))

        def apply(carry: tuple[Array, Any], layer: DecoderLayers, index: Array) -> tuple[Array, Any]:
            x, cache = carry
            attended, cache = attend(*layer.qkv(x, turn), cache, index)
            x += layer.out(kept(attended.reshape(*x.shape[:2], -1)))
            x += layer.mlp(x)
            if deepstack is not None and len(deepstack):
                level = jnp.where(index < len(deepstack), deepstack[jnp.minimum(index, len(deepstack) - 1)], 0)
                x += jnp.pad(level, ((0, 0), (0, x.shape[1] - level.shape[1]), (0, 0)))
            return x, cache

        return scan_layers(apply, (x, cache), self.layers, remat=self.config.compute.remat)

    @jax.named_scope("logits")
    def logits(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch vocabulary"]:
        head = cast(self.embedding if self.head is None else self.head, x)
        return float32_product("...d,vd->...v", self.norm(x), head)


def _rope_angles(positions: Int[Array, "batch length 3"], config: DecoderConfig) -> Array:
    """Interleaved M-RoPE: frequencies go in turn to time, row and column, and the leftover ones to time."""
    index = np.arange(config.head_width // 2)
    axis = index % 3
    axis[index >= 3 * np.array(config.mrope_sections or (0, 0, 0))[axis]] = 0
    return positions[..., axis] * (config.rope_base ** (-index / len(index))).astype(np.float32)
