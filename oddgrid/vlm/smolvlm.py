"""SmolVLM (Idefics3), and SmolVLM2 for images: square tiles through SigLIP, then a pixel shuffle."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from PIL import Image

from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.vlm.config import ModelConfig, VisionConfig
from oddgrid.vlm.family import Family, ImageOptions, Size, decoder_names, read_decoder
from oddgrid.vlm.known_settings import Known
from oddgrid.vlm.layers import LayerNorm, Linear, cast, scan_layers, weight
from oddgrid.vlm.prompts import Patches
from oddgrid.vlm.vision import PatchEmbedding, VisionLayers

_FENCE = "<fake_token_around_image>"
_VISION_KEYS = Known(
    {"intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size", "image_size", "layer_norm_eps"}
    | {"size", "max_image_size", "use_base_siglip"},
    {"hidden_act": "gelu_pytorch_tanh", "num_channels": 3},
)


class SmolTower(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        vision = config.vision
        self.config = config
        self.patches = PatchEmbedding(config)
        self.positions = weight(vision.position_side**2, vision.width)
        self.layers = VisionLayers(config)
        self.norm = LayerNorm(vision.width, vision.norm_epsilon)
        self.connector = Linear(vision.width * vision.merge**2, config.decoder.width, lora=config.adapters("connector"))

    def encode(self, patches: Patches) -> Float[Array, "prompts 1 image_tokens joined"]:
        vision = self.config.vision
        side = vision.tile // vision.patch
        places = jnp.asarray(_nearest_positions(side, vision.position_side))[patches.cells]
        x = self.patches(patches.pixels)
        x += cast(self.positions, x)[places[..., 0] * vision.position_side + places[..., 1]]
        tiles = x.reshape(-1, side * side, vision.width)  # All of one size, so each is a row of its own.
        tiles = scan_layers(lambda x, layer, _: layer(x), tiles, self.layers, remat=self.config.compute.remat)
        # The patches of one token are consecutive, which makes the pixel shuffle a reshape.
        return self.norm(tiles).reshape(len(x), 1, -1, vision.width * vision.merge**2)

    def connect(
        self, encoded: Float[Array, "prompts 1 image_tokens joined"]
    ) -> Float[Array, "prompts 1 image_tokens width"]:
        return self.connector(encoded)


def _nearest_positions(patches: int, learned: int) -> np.ndarray:
    """Along a tile's side, the learned position that each patch takes. It rounds in float32, as transformers does."""
    if patches == learned:
        return np.arange(learned)
    starts = np.arange(patches, dtype=np.float32) * np.float32(1 / patches)
    return np.searchsorted(np.float32(np.arange(1, learned) / learned), starts, side="right")


@dataclass(frozen=True)
class SmolImageRules:
    """The image is scaled to `longest`, optionally cut into tiles, and also shown whole in one tile."""

    tile: int
    longest: int
    split: bool
    resample: Image.Resampling
    token_side: int
    native: bool  # Whether tiles have the size that the encoder was trained on.
    placeholder: str = "<image>"

    @property
    def most_tile_tokens(self) -> int:
        return (self.tile // self.token_side) ** 2

    def _stages(self, size: Size) -> tuple[Size, Size]:
        """The two sizes that transformers resizes through. Skipping the first would change the pixels."""
        width, height = size
        short = int(self.longest / (width / height) if width >= height else self.longest * (width / height))
        short = max(short + short % 2, 1)
        scaled = (self.longest, short) if width >= height else (short, self.longest)
        if not self.split:
            return scaled, (self.tile, self.tile)
        long, aspect = self._whole_tiles(self.longest), scaled[0] / scaled[1]
        if aspect >= 1:
            return scaled, (long, self._whole_tiles(int(long / aspect)))
        return scaled, (self._whole_tiles(int(long * aspect)), long)

    def _whole_tiles(self, length: int) -> int:
        return max(math.ceil(length / self.tile), 1) * self.tile

    def layout(self, size: Size) -> tuple[str, list[Size]]:
        columns, rows = (side // self.tile for side in self._stages(size)[1])
        text = f"{_FENCE}<global-img>{self.placeholder}{_FENCE}"
        if rows * columns > 1:
            lines = [
                "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{self.placeholder}" for column in range(columns))
                for row in range(rows)
            ]
            text = "\n".join([*lines, "", text])
        return text, [(self.tile, self.tile)] * text.count(self.placeholder)

    def tiles(self, image: Image.Image) -> list[np.ndarray]:
        for size in self._stages(image.size):
            image = image.resize(size, self.resample)
        pixels, side = np.asarray(image), self.tile
        if image.size == (side, side):
            return [pixels]
        corners = [(y, x) for y in range(0, image.height, side) for x in range(0, image.width, side)]
        whole = np.asarray(image.resize((side, side), self.resample))
        return [*(pixels[y : y + side, x : x + side] for y, x in corners), whole]

    def padded(self, image_tokens: int) -> int:
        return image_tokens  # Whole tiles, of which there are few counts already.

    def settings(self) -> Json:
        return {"do_image_splitting": self.split} | ({} if self.native else {"image_side": self.tile})

    def exported(self) -> tuple[Json, Json]:
        sizes = {"size": {"longest_edge": self.longest}, "max_image_size": {"longest_edge": self.tile}}
        return {"do_image_splitting": self.split, **sizes}, {"image_seq_len": self.most_tile_tokens}


def _image_rules(stored: Json, config: ModelConfig, options: ImageOptions) -> SmolImageRules:
    vision, tile, longest = config.vision, stored["max_image_size"]["longest_edge"], stored["size"]["longest_edge"]
    split = stored.get("do_image_splitting", True) if options.split_images is None else options.split_images
    if options.image_side and options.image_side != tile:  # A split image keeps its count of tiles.
        tile, longest = options.image_side, options.image_side * (max(longest // tile, 1) if split else 1)
    unit, native = vision.token_side, vision.patch * vision.position_side
    require(
        0 < tile <= native and tile % unit == 0,
        f"an image's side must be a multiple of {unit} pixels up to {native}, not {tile}",
    )
    resample = Image.Resampling(stored.get("resample", Image.Resampling.LANCZOS))
    return SmolImageRules(tile, longest, split, resample, unit, tile == native)


def _vision_work(config: ModelConfig, image_tokens: int) -> tuple[int, int]:
    vision = config.vision
    return (vision.tile // vision.patch) ** 2, vision.width * vision.merge**2 * config.decoder.width


def _image_tokens(config: ModelConfig, options: ImageOptions, room: int) -> tuple[int, int]:
    each = config.vision.tile_tokens
    return each, max(room // each, 1) * each if options.split_images else each


def _read_config(stored: Json) -> ModelConfig:
    vision = stored["vision_config"]
    Known({"text_config", "vision_config", "scale_factor"}).check(stored, "")
    _VISION_KEYS.check(vision, "vision_config.")
    tied = stored.get("tie_word_embeddings", False)
    return ModelConfig(
        family="idefics3",
        decoder=read_decoder(stored["text_config"], tied=tied, default_rope_base=10_000),
        # Released configs leave out the values that equal transformers' defaults.
        vision=VisionConfig(
            width=vision.get("hidden_size", 1152),
            mlp_width=vision.get("intermediate_size", 3072),
            layers=vision.get("num_hidden_layers", 12),
            heads=vision.get("num_attention_heads", 16),
            patch=vision["patch_size"],
            merge=stored.get("scale_factor", 2),
            position_side=vision["image_size"] // vision["patch_size"],
            norm_epsilon=vision.get("layer_norm_eps", 1e-6),
            tile=vision["image_size"],
        ),
        placeholders=(stored["image_token_id"],),
    )


_BLOCK = "model.vision_model.encoder.layers.{}"

SMOLVLM = Family(
    read_config=_read_config,
    image_rules=_image_rules,
    tower=SmolTower,
    connector=("tower.connector.",),
    has_frames=False,
    vision_work=_vision_work,
    image_tokens=_image_tokens,
    cpu_max_tokens=64,
    names={
        **decoder_names("model.text_model"),
        "tower.patches": "model.vision_model.embeddings.patch_embedding",
        "tower.positions": "model.vision_model.embeddings.position_embedding",
        "tower.layers.attention_norm": f"{_BLOCK}.layer_norm1",
        "tower.layers.qkv": tuple(f"{_BLOCK}.self_attn.{part}_proj" for part in "qkv"),
        "tower.layers.out": f"{_BLOCK}.self_attn.out_proj",
        "tower.layers.mlp_norm": f"{_BLOCK}.layer_norm2",
        "tower.layers.up": f"{_BLOCK}.mlp.fc1",
        "tower.layers.down": f"{_BLOCK}.mlp.fc2",
        "tower.norm": "model.vision_model.post_layernorm",
        "tower.connector": "model.connector.modality_projection.proj",
    },
)
