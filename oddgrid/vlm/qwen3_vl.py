"""Qwen3-VL, dense sizes: images at their own aspect, M-RoPE and DeepStack."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from PIL import Image

from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.vlm.config import ModelConfig, VisionConfig
from oddgrid.vlm.family import Family, ImageOptions, Size, decoder_names, read_decoder, rope_settings
from oddgrid.vlm.known_settings import Known
from oddgrid.vlm.layers import LayerNorm, Linear, Rotation, Stack, rotation, scan_layers, weight
from oddgrid.vlm.prompts import Patches, round_up
from oddgrid.vlm.vision import Norm, PatchEmbedding, VisionLayers

_VISION_ROPE_BASE = 10_000.0
AXIAL_ROPE = {"rope_theta": _VISION_ROPE_BASE, "rope_type": "axial"}
_LARGE_IMAGE = 4096  # Tokens.
_VISION_KEYS = Known(
    {"depth", "intermediate_size", "out_hidden_size", "num_heads", "patch_size", "spatial_merge_size"}
    | {"temporal_patch_size", "num_position_embeddings", "deepstack_visual_indexes"},
    {"hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "rope_parameters": AXIAL_ROPE},
)


class Merger(nnx.Module):
    """Joins each square of patches into one token. DeepStack's normalise after joining, the main one before."""

    def __init__(self, config: ModelConfig, stack: Stack = (), *, norm_joined: bool, norm: Norm = LayerNorm) -> None:
        vision = config.vision
        self.joined = vision.width * vision.merge**2
        self.norm = norm(self.joined if norm_joined else vision.width, vision.norm_epsilon, stack)
        self.up = Linear(self.joined, self.joined, stack, bias=True, lora=config.adapters("connector"))
        self.down = Linear(self.joined, config.decoder.width, stack, bias=True, lora=config.adapters("connector"))

    def __call__(self, x: Float[Array, "prompts tokens joined"]) -> Float[Array, "prompts tokens out"]:
        x = self.norm(x.reshape(len(x), -1, self.norm.scale.shape[-1])).reshape(len(x), -1, self.joined)
        return self.down(jax.nn.gelu(self.up(x), approximate=False))


def patch_rotation(patches: Patches, vision: VisionConfig) -> Rotation:
    """Half of the frequencies follow a patch's row, and half its column."""
    quarter = vision.width // vision.heads // 4
    frequencies = np.float32(_VISION_ROPE_BASE ** (-np.arange(quarter) / quarter))
    return rotation((patches.cells[..., None] * frequencies).reshape(*patches.tiles.shape, -1))


class QwenTower(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        vision = config.vision
        self.config = config
        self.patches = PatchEmbedding(config)
        self.positions = weight(vision.position_side**2, vision.width)
        self.layers = VisionLayers(config)
        self.merger = Merger(config, norm_joined=False)
        self.deepstack = Merger(config, (len(vision.deepstack),), norm_joined=True) if vision.deepstack else None

    def encode(self, patches: Patches) -> Float[Array, "prompts levels image_tokens joined"]:
        vision = self.config.vision
        x = self.patches(patches.pixels)
        x += self._learned_positions(patches).astype(x.dtype)
        by = patch_rotation(patches, vision)
        tapped = np.array(vision.deepstack, np.int32).reshape(-1, 1, 1, 1)

        def apply(carry: tuple[Array, Array], layer: VisionLayers, index: Array) -> tuple[Array, Array]:
            x = layer(carry[0], by, patches.tiles)
            return x, jnp.where(tapped == index, x, carry[1])

        taps = jnp.zeros((len(tapped), *x.shape), x.dtype)
        x, taps = scan_layers(apply, (x, taps), self.layers, remat=self.config.compute.remat)
        return jnp.stack([x, *taps], axis=1).reshape(len(x), 1 + len(taps), -1, self.merger.joined)

    def connect(
        self, encoded: Float[Array, "prompts levels image_tokens joined"]
    ) -> Float[Array, "prompts levels image_tokens width"]:
        levels = self.merger(encoded[:, 0])[:, None]
        if self.deepstack is None:
            return levels
        return jnp.concatenate([levels, jax.vmap(Merger.__call__, (0, 1), 1)(self.deepstack, encoded[:, 1:])], axis=1)

    def _learned_positions(self, patches: Patches) -> Float[Array, "prompts patches width"]:
        """Stretches the square table over each image, bilinearly and corner to corner."""
        side = self.config.vision.position_side
        table = self.positions.get_value().astype(self.config.compute.dtype).reshape(side, side, -1)
        at = patches.cells * (side - 1) / jnp.maximum(patches.extents - 1, 1)
        low = at.astype(jnp.int32)
        corners = (low, 1 - (at - low)), (jnp.minimum(low + 1, side - 1), at - low)
        terms = [
            table[row[..., 0], column[..., 1]] * (row_share[..., :1] * column_share[..., 1:])
            for row, row_share in corners
            for column, column_share in corners
        ]
        return sum(terms[1:], terms[0])


@dataclass(frozen=True)
class QwenImageRules:
    """One tile per image: sides are multiples of a token's, and the area is within limits."""

    token_side: int
    min_pixels: int
    max_pixels: int
    resample: Image.Resampling = Image.Resampling.BICUBIC
    placeholder: str = "<|image_pad|>"
    tile: int = 0

    @property
    def most_tile_tokens(self) -> int:
        return max(self.max_pixels // self.token_side**2, 1)

    def layout(self, size: Size) -> tuple[str, list[Size]]:
        unit, area = self.token_side, size[0] * size[1]
        sides = [round(side / unit) for side in size]
        if math.prod(sides) * unit**2 > self.max_pixels:
            sides = [math.floor(side / math.sqrt(area / self.max_pixels) / unit) for side in size]
        elif math.prod(sides) * unit**2 < self.min_pixels:
            sides = [math.ceil(side * math.sqrt(self.min_pixels / area) / unit) for side in size]
        return self.placeholder, [(max(sides[0], 1) * unit, max(sides[1], 1) * unit)]

    def tiles(self, image: Image.Image) -> list[np.ndarray]:
        return [np.asarray(image.resize(size, self.resample)) for size in self.layout(image.size)[1]]

    def padded(self, image_tokens: int) -> int:
        """A large image costs more to pad than to compile for, so large sizes have eight steps to a doubling."""
        steps = 8 if image_tokens > _LARGE_IMAGE else 2
        return image_tokens and round_up(image_tokens, least=16, steps=steps)

    def settings(self) -> Json:
        return {"size": {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels}}

    def exported(self) -> tuple[Json, Json]:
        return self.settings(), {}


def _image_rules(stored: Json, config: ModelConfig, options: ImageOptions) -> QwenImageRules:
    for key, size in (("patch_size", config.vision.patch), ("merge_size", config.vision.merge)):
        require(stored.get(key, size) == size, f"the image setting {key} is {stored.get(key)}, and the model's {size}")
    least = options.min_pixels or stored.get("min_pixels") or stored["size"]["shortest_edge"]
    most = options.max_pixels or stored.get("max_pixels") or stored["size"]["longest_edge"]
    # One limit that is given moves the other, stored one out of its way.
    least, most = (least, max(least, most)) if options.min_pixels else (min(least, most), most)
    resample = Image.Resampling(stored.get("resample", Image.Resampling.BICUBIC))
    return QwenImageRules(config.vision.token_side, least, most, resample)


def _vision_work(config: ModelConfig, image_tokens: int) -> tuple[int, int]:
    vision = config.vision
    joined = vision.width * vision.merge**2
    return image_tokens * vision.merge**2, (1 + len(vision.deepstack)) * joined * (joined + config.decoder.width)


def _image_tokens(config: ModelConfig, options: ImageOptions, room: int) -> tuple[int, int]:
    area = config.vision.token_side**2
    return max((options.min_pixels or 0) // area, 1), min((options.max_pixels or 0) // area or room, room)


def read_vision(vision: Json) -> VisionConfig:
    _VISION_KEYS.check(vision, "vision_config.")
    return VisionConfig(
        width=vision["hidden_size"],
        mlp_width=vision["intermediate_size"],
        layers=vision["depth"],
        heads=vision["num_heads"],
        patch=vision["patch_size"],
        merge=vision["spatial_merge_size"],
        position_side=math.isqrt(vision["num_position_embeddings"]),
        temporal_patch=vision["temporal_patch_size"],
        deepstack=tuple(vision["deepstack_visual_indexes"]),
    )


def _read_config(stored: Json) -> ModelConfig:
    text = stored["text_config"]
    Known({"text_config", "vision_config"}).check(stored, "")
    return ModelConfig(
        family="qwen3_vl",
        decoder=read_decoder(
            text,
            tied=stored.get("tie_word_embeddings", text.get("tie_word_embeddings", False)),
            default_rope_base=500_000,
            qk_norm=True,
            mrope_sections=tuple(rope_settings(text).get("mrope_section", (24, 20, 20))),
        ),
        vision=read_vision(stored["vision_config"]),
        placeholders=(stored["image_token_id"], stored["video_token_id"]),
    )


_BLOCK = {
    "attention_norm": "norm1",
    "qkv": "attn.qkv",
    "out": "attn.proj",
    "mlp_norm": "norm2",
    "up": "mlp.linear_fc1",
    "down": "mlp.linear_fc2",
}
_MERGER = {"norm": "norm", "up": "linear_fc1", "down": "linear_fc2"}

QWEN3_VL = Family(
    read_config=_read_config,
    image_rules=_image_rules,
    tower=QwenTower,
    connector=("tower.merger.", "tower.deepstack."),
    has_frames=True,
    vision_work=_vision_work,
    image_tokens=_image_tokens,
    names={
        **decoder_names("model.language_model"),
        "tower.patches": "model.visual.patch_embed.proj",
        "tower.positions": "model.visual.pos_embed",
        **{f"tower.layers.{a}": f"model.visual.blocks.{{}}.{b}" for a, b in _BLOCK.items()},
        **{f"tower.merger.{a}": f"model.visual.merger.{b}" for a, b in _MERGER.items()},
        **{f"tower.deepstack.{a}": f"model.visual.deepstack_merger_list.{{}}.{b}" for a, b in _MERGER.items()},
    },
)
