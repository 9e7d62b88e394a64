"""The vision transformer that the families' towers share."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, UInt8

from oddgrid.vlm.attention import self_attention
from oddgrid.vlm.config import ModelConfig
from oddgrid.vlm.layers import LayerNorm, Linear, RMSNorm, Rotation, cast, kept, rotate, weight
from oddgrid.vlm.products import matmul

Heads = Float[Array, "batch patches heads width"]
Norm = type[LayerNorm] | type[RMSNorm]


class PatchEmbedding(nnx.Module):
    def __init__(self, config: ModelConfig, *, bias: bool = True) -> None:
        vision = config.vision
        self.config = config
        self.kernel = weight(vision.temporal_patch, vision.patch**2 * 3, vision.width)
        self.bias = weight(vision.width) if bias else None

    def __call__(self, pixels: UInt8[Array, "*batch values"]) -> Float[Array, "*batch width"]:
        vision = self.config.vision
        mean, std = (np.tile(np.array(values, np.float32), vision.patch**2) for values in (vision.mean, vision.std))
        x = ((pixels.astype(jnp.float32) / 255 - mean) / std).astype(self.config.compute.dtype)
        # A still image fills every frame of a temporal patch, so the frames' kernels can be summed first.
        embedded = matmul(x, cast(self.kernel, x).sum(axis=0))
        return embedded if self.bias is None else embedded + cast(self.bias, x)


class VisionLayers(nnx.Module):
    """All blocks, stacked. A call applies one block, as `scan_layers` hands it out."""

    def __init__(self, config: ModelConfig, norm: Norm = LayerNorm) -> None:
        vision = config.vision
        stack, width = (vision.layers,), vision.width
        lora = config.adapters("encoder")
        self.heads, self.attention = vision.heads, config.compute.attention
        self.attention_norm = norm(width, vision.norm_epsilon, stack)
        self.qkv = Linear(width, 3 * width, stack, bias=True, lora=lora)
        self.out = Linear(width, width, stack, bias=True, lora=lora)
        self.mlp_norm = norm(width, vision.norm_epsilon, stack)
        self.up = Linear(width, vision.mlp_width, stack, bias=True, lora=lora)
        self.down = Linear(vision.mlp_width, width, stack, bias=True, lora=lora)

    def __call__(
        self,
        x: Float[Array, "batch patches width"],
        by: Rotation | None = None,
        segments: Int[Array, "batch patches"] | None = None,
    ) -> Float[Array, "batch patches width"]:
        x += self.attended(x, by, functools.partial(self.attend, segments=segments))
        return x + self.mlp(x)

    def attended(self, x: Array, by: Rotation | None, attend: Callable[[Heads, Heads, Heads], Heads]) -> Array:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        q, k, v = jnp.split(qkv, 3, axis=2)
        if by is not None:
            q, k = rotate(q, by), rotate(k, by)
        return self.out(kept(attend(q, k, v).reshape(x.shape)))

    @jax.named_scope("vision_attention")
    def attend(self, q: Heads, k: Heads, v: Heads, segments: Int[Array, "batch patches"] | None = None) -> Heads:
        return self_attention(q, k, v, segments=segments, kernel=self.attention)

    def mlp(self, x: Array) -> Array:
        return self.down(jax.nn.gelu(self.up(self.mlp_norm(x)), approximate=True))
