"""InternVL3.5, in its -HF checkpoints: a grid of square tiles and a thumbnail, and Qwen3's decoder."""

import functools
import itertools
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
from oddgrid.vlm.family import Bare, Family, ImageOptions, Size, decoder_names, read_decoder
from oddgrid.vlm.known_settings import Known
from oddgrid.vlm.layers import LayerNorm, Linear, cast, scan_layers, weight
from oddgrid.vlm.prompts import Patches
from oddgrid.vlm.vision import PatchEmbedding, VisionLayers

_MOST_TILES = 12  # Beside the thumbnail, as in the published UHR-Micro runs.
_KEYS = Known(
    {"text_config", "vision_config", "image_seq_length"},
    {"downsample_ratio": 0.5, "projector_hidden_act": "gelu", "vision_feature_layer": -1}
    | {"vision_feature_select_strategy": "default"},
)
_VISION_KEYS = Known(
    {"intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size", "image_size", "layer_norm_eps"}
    | {"layer_scale_init_value", "initializer_factor", "dropout", "hidden_dropout_prob", "projection_dropout"},
    {"hidden_act": "gelu", "num_channels": 3, "norm_type": "layer_norm", "use_qk_norm": False, "use_mask_token": False}
    | dict.fromkeys(("attention_bias", "use_absolute_position_embeddings", "use_mean_pooling"), True),
)


class ScaledLayers(VisionLayers):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.attention_scale = weight(config.vision.layers, config.vision.width)
        self.mlp_scale = weight(config.vision.layers, config.vision.width)

    def block(self, x: Float[Array, "tiles patches width"]) -> Float[Array, "tiles patches width"]:
        x += cast(self.attention_scale, x) * self.attended(x, None, self.attend)
        return x + cast(self.mlp_scale, x) * self.down(jax.nn.gelu(self.up(self.mlp_norm(x)), approximate=False))


class InternTower(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        vision, width, lora = config.vision, config.decoder.width, config.adapters("connector")
        self.config, self.joined = config, vision.width * vision.merge**2
        self.patches = PatchEmbedding(config)
        self.class_token = weight(1, 1, vision.width)
        self.positions = weight(1, 1 + vision.position_side**2, vision.width)
        self.layers = ScaledLayers(config)
        self.connector_norm = LayerNorm(self.joined, 1e-5)
        self.connector_up = Linear(self.joined, width, bias=True, lora=lora)
        self.connector_down = Linear(width, width, bias=True, lora=lora)

    def encode(self, patches: Patches) -> Float[Array, "prompts 1 image_tokens joined"]:
        vision, x = self.config.vision, self.patches(patches.pixels)
        positions = cast(self.positions, x)[0]
        x += positions[1 + patches.cells[..., 0] * vision.position_side + patches.cells[..., 1]]
        tiles = x.reshape(-1, vision.position_side**2, vision.width)
        opening = jnp.repeat(cast(self.class_token, x) + positions[0], len(tiles), axis=0)
        tiles = jnp.concatenate([opening, tiles], axis=1)
        tiles = scan_layers(lambda x, layer, _: layer.block(x), tiles, self.layers, remat=self.config.compute.remat)
        return tiles[:, 1:].reshape(len(x), 1, -1, self.joined)

    def connect(self, encoded: Float[Array, "prompts 1 tokens joined"]) -> Float[Array, "prompts 1 tokens width"]:
        return self.connector_down(jax.nn.gelu(self.connector_up(self.connector_norm(encoded)), approximate=False))


@dataclass(frozen=True)
class InternImageRules:
    """The image is stretched over the grid of tiles that is nearest to its shape."""

    tile: int
    most_tile_tokens: int
    least_tiles: int
    most_tiles: int
    resample: Image.Resampling
    placeholder: str = "<IMG_CONTEXT>"

    @functools.cached_property
    def _grids(self) -> list[Size]:
        sides = range(1, self.most_tiles + 1)
        every = itertools.product(sides, sides)
        return sorted((grid for grid in every if self.least_tiles <= np.prod(grid) <= self.most_tiles), key=np.prod)

    def _grid(self, size: Size) -> Size:
        """Of equally near ones, the largest that the image would fill by half."""
        misfits = [abs(size[0] / size[1] - columns / rows) for columns, rows in self._grids]
        first, *others = (grid for grid, misfit in zip(self._grids, misfits, strict=True) if misfit == min(misfits))
        return [first, *(grid for grid in others if 2 * size[0] * size[1] > np.prod(grid) * self.tile**2)][-1]

    def layout(self, size: Size) -> tuple[str, list[Size]]:
        columns, rows = self._grid(size)
        count = columns * rows + (columns * rows > 1)
        return f"<img>{self.placeholder * count}</img>", [(self.tile, self.tile)] * count

    def tiles(self, image: Image.Image) -> list[np.ndarray]:
        (columns, rows), side = self._grid(image.size), self.tile
        pixels = np.asarray(image.resize((columns * side, rows * side), self.resample))
        cut = [tile for band in np.split(pixels, rows) for tile in np.split(band, columns, axis=1)]
        return cut if len(cut) == 1 else [*cut, np.asarray(image.resize((side, side), self.resample))]

    def padded(self, image_tokens: int) -> int:
        return image_tokens

    def settings(self) -> Json:
        return {"max_patches": self.most_tiles}

    def exported(self) -> tuple[Json, Json]:
        return self.settings(), {}


def _most_tiles(stored: int, config: ModelConfig, options: ImageOptions) -> int:
    return min(stored, max(options.max_pixels // config.vision.tile**2, 1)) if options.max_pixels else stored


def _image_rules(stored: Json, config: ModelConfig, options: ImageOptions) -> InternImageRules:
    """It tiles whatever `crop_to_patches` says, as transformers' processor does."""
    side, most = config.vision.tile, _most_tiles(stored.get("max_patches", _MOST_TILES), config, options)
    require(stored["size"] == {"height": side, "width": side}, f"the image setting size is not the model's {side}")
    require(options.image_side in (None, side), f"InternVL's tiles have a side of {side}. Limit them with max_pixels")
    resample = Image.Resampling(stored.get("resample", Image.Resampling.BICUBIC))
    return InternImageRules(side, config.vision.tile_tokens, min(stored.get("min_patches", 1), most), most, resample)


def _vision_work(config: ModelConfig, image_tokens: int) -> tuple[int, int]:
    vision, width = config.vision, config.decoder.width
    return vision.position_side**2 + 1, (vision.width * vision.merge**2 + width) * width


def _image_tokens(config: ModelConfig, options: ImageOptions, room: int) -> tuple[int, int]:
    each, most = config.vision.tile_tokens, _most_tiles(_MOST_TILES, config, options)
    return each, max(min(most + (most > 1), room // each), 1) * each


def _read_config(stored: Json) -> ModelConfig:
    text, vision = stored["text_config"], stored["vision_config"]
    _KEYS.check(stored, "")
    _VISION_KEYS.check(vision, "vision_config.")
    require(text["model_type"] in ("qwen2", "qwen3"), f"a decoder of type {text['model_type']!r} is not supported")
    side, patch = (int(np.ravel(vision[key])[0]) for key in ("image_size", "patch_size"))
    is_qwen3, tied = text["model_type"] == "qwen3", stored.get("tie_word_embeddings", text.get("tie_word_embeddings"))
    return ModelConfig(
        family="internvl",
        decoder=read_decoder(text, tied=bool(tied), default_rope_base=10_000, qk_norm=is_qwen3, qkv_bias=not is_qwen3),
        vision=VisionConfig(
            width=vision["hidden_size"],
            mlp_width=vision["intermediate_size"],
            layers=vision["num_hidden_layers"],
            heads=vision["num_attention_heads"],
            patch=patch,
            merge=2,
            position_side=side // patch,
            norm_epsilon=vision.get("layer_norm_eps", 1e-6),
            tile=side,
        ),
        placeholders=(stored["image_token_id"],),
    )


_EMBEDDINGS, _BLOCK = "model.vision_tower.embeddings", "model.vision_tower.encoder.layer.{}"

INTERNVL = Family(
    read_config=_read_config,
    image_rules=_image_rules,
    tower=InternTower,
    connector=("tower.connector_",),
    has_frames=False,
    vision_work=_vision_work,
    image_tokens=_image_tokens,
    turn_end="<|im_end|>",
    names={
        **decoder_names("model.language_model"),
        "tower.patches": f"{_EMBEDDINGS}.patch_embeddings.projection",
        "tower.class_token": Bare(f"{_EMBEDDINGS}.cls_token"),
        "tower.positions": Bare(f"{_EMBEDDINGS}.position_embeddings"),
        "tower.layers.attention_norm": f"{_BLOCK}.layernorm_before",
        "tower.layers.qkv": tuple(f"{_BLOCK}.attention.{part}_proj" for part in "qkv"),
        "tower.layers.out": f"{_BLOCK}.attention.projection_layer",
        "tower.layers.attention_scale": Bare(f"{_BLOCK}.lambda_1"),
        "tower.layers.mlp_norm": f"{_BLOCK}.layernorm_after",
        "tower.layers.up": f"{_BLOCK}.mlp.fc1",
        "tower.layers.down": f"{_BLOCK}.mlp.fc2",
        "tower.layers.mlp_scale": Bare(f"{_BLOCK}.lambda_2"),
        "tower.connector_norm": "model.multi_modal_projector.layer_norm",
        "tower.connector_up": "model.multi_modal_projector.linear_1",
        "tower.connector_down": "model.multi_modal_projector.linear_2",
    },
)
