"""Qwen2.5-VL: images at their own aspect, through a tower that mostly attends within small windows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.vlm.config import ModelConfig, VisionConfig
from oddgrid.vlm.family import decoder_names, read_decoder, rope_settings
from oddgrid.vlm.known_settings import Known
from oddgrid.vlm.layers import Linear, RMSNorm, scan_layers
from oddgrid.vlm.prompts import Patches
from oddgrid.vlm.qwen3_vl import AXIAL_ROPE, QWEN3_VL, Merger, patch_rotation
from oddgrid.vlm.vision import Heads, PatchEmbedding, VisionLayers

_VISION_KEYS = Known(
    {"depth", "intermediate_size", "out_hidden_size", "num_heads", "patch_size", "spatial_merge_size", "window_size"}
    | {"temporal_patch_size", "spatial_patch_size", "fullatt_block_indexes", "tokens_per_second"},
    {"hidden_act": "silu", "in_chans": 3, "in_channels": 3, "rope_parameters": AXIAL_ROPE},
)


class GatedLayers(VisionLayers):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, RMSNorm)
        vision = config.vision
        self.gate = Linear(vision.width, vision.mlp_width, (vision.layers,), bias=True, lora=config.adapters("encoder"))

    def mlp(self, x: Array) -> Array:
        x = self.mlp_norm(x)
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


class WindowedTower(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.patches = PatchEmbedding(config, bias=False)
        self.layers = GatedLayers(config)
        self.merger = Merger(config, norm_joined=False, norm=RMSNorm)

    def encode(self, patches: Patches) -> Float[Array, "prompts 1 image_tokens joined"]:
        """The patches are sorted so that each window's are consecutive, and at the end put back."""
        vision, rows = self.config.vision, jnp.arange(len(patches.tiles))[:, None]
        windows = jnp.concatenate([patches.tiles[..., None], patches.cells // vision.window], axis=-1)
        order = jnp.lexsort([windows[..., 2], windows[..., 1], windows[..., 0], patches.tiles == 0])
        patches, windows = jax.tree.map(lambda x: x[rows, order], (patches, windows))
        by, numbers = patch_rotation(patches, vision), jnp.cumsum((windows != jnp.roll(windows, 1, axis=1)).any(-1), 1)

        def apply(x: Array, layer: GatedLayers, index: Array) -> Array:
            whole = functools.partial(layer.attend, segments=patches.tiles)
            local = functools.partial(_in_windows, windows=numbers, most=vision.window**2)
            is_whole = jnp.isin(index, jnp.array(vision.unwindowed, jnp.int32))
            x += layer.attended(x, by, functools.partial(jax.lax.cond, is_whole, whole, local))
            return x + layer.mlp(x)

        x = scan_layers(apply, self.patches(patches.pixels), self.layers, remat=self.config.compute.remat)
        return x[rows, jnp.argsort(order)].reshape(len(x), 1, -1, self.merger.joined)

    def connect(self, encoded: Float[Array, "prompts 1 tokens joined"]) -> Float[Array, "prompts 1 tokens width"]:
        return self.merger(encoded[:, 0])[:, None]


@jax.named_scope("window_attention")
def _in_windows(q: Heads, k: Heads, v: Heads, windows: Int[Array, "batch patches"], most: int) -> Heads:
    """No window has over `most` patches, so a block of that many sees only itself and its two neighbours."""
    rows, length = windows.shape

    def cut(x: Array, *, with_neighbours: bool) -> Array:
        padded = jnp.pad(x, [(0, 0), (most, most + -length % most), *[(0, 0)] * (x.ndim - 2)], constant_values=-1)
        blocks = padded.reshape(rows, -1, most, *x.shape[2:])
        around = [blocks[:, :-2], blocks[:, 1:-1], blocks[:, 2:]]
        return jax.lax.collapse(jnp.concatenate(around, axis=2) if with_neighbours else around[1], 0, 2)

    q, own = (cut(x, with_neighbours=False) for x in (q, windows))
    k, v, others = (cut(x, with_neighbours=True) for x in (k, v, windows))
    out = jax.nn.dot_product_attention(q, k, v, mask=own[:, None, :, None] == others[:, None, None])
    return out.reshape(rows, -1, *out.shape[2:])[:, :length]


def _vision_work(config: ModelConfig, image_tokens: int) -> tuple[int, int]:
    (whole, connecting), vision = QWEN3_VL.vision_work(config, image_tokens), config.vision
    share = len(vision.unwindowed) / vision.layers
    gate = vision.mlp_width // 2  # The MLP's third matrix costs as much as attending to so many patches.
    return round(share * whole + (1 - share) * vision.window**2) + gate, connecting


def _read_config(stored: Json) -> ModelConfig:
    """Released configs have the decoder's settings at the top, and newer ones under `text_config`."""
    vision, flat = stored["vision_config"], Known({"text_config", "vision_config"}).others(stored, "")
    text = flat | (stored.get("text_config") or {})
    _VISION_KEYS.check(vision, "vision_config.")
    patch, merge = vision.get("patch_size", 14), vision.get("spatial_merge_size", 2)
    window = vision.get("window_size", 112) // (patch * merge) * merge
    require(window, "vision_config.window_size is less than a token")
    return ModelConfig(
        family="qwen2_5_vl",
        decoder=read_decoder(
            text,
            tied=bool(flat.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
            default_rope_base=1e6,
            qkv_bias=True,
            mrope_sections=tuple(rope_settings(text).get("mrope_section", (16, 24, 24))),
            mrope_in_turn=False,
        ),
        vision=VisionConfig(
            width=vision.get("hidden_size", 3584),
            mlp_width=vision.get("intermediate_size", 3420),
            layers=vision.get("depth", 32),
            heads=vision.get("num_heads", 16),
            patch=patch,
            merge=merge,
            position_side=0,
            temporal_patch=vision.get("temporal_patch_size", 2),
            window=window,
            unwindowed=tuple(vision.get("fullatt_block_indexes", (7, 15, 23, 31))),
        ),
        placeholders=(text.get("image_token_id", 151_655), text.get("video_token_id", 151_656)),
    )


_BLOCK = {"attention_norm": "norm1", "qkv": "attn.qkv", "out": "attn.proj", "mlp_norm": "norm2"}
_BLOCK |= {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_MERGER = {"norm": "ln_q", "up": "mlp.0", "down": "mlp.2"}

QWEN2_5_VL = dataclasses.replace(
    QWEN3_VL,
    read_config=_read_config,
    tower=WindowedTower,
    vision_work=_vision_work,
    boxes_in_pixels=True,
    names={
        **decoder_names("model.language_model"),
        "tower.patches": "model.visual.patch_embed.proj",
        **{f"tower.layers.{ours}": f"model.visual.blocks.{{}}.{theirs}" for ours, theirs in _BLOCK.items()},
        **{f"tower.merger.{ours}": f"model.visual.merger.{theirs}" for ours, theirs in _MERGER.items()},
    },
)
