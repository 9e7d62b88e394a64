"""What a model family supplies, beyond the shared decoder and vision blocks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from jaxtyping import Array, Float
from PIL import Image

from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.vlm import known_settings
from oddgrid.vlm.config import DecoderConfig, ModelConfig
from oddgrid.vlm.prompts import Patches

Size = tuple[int, int]  # Width and height, as Pillow has them.


@dataclass(frozen=True)
class ImageOptions:
    """Overrides of a checkpoint's preprocessing. Each family takes those that apply to it."""

    min_pixels: int | None = None  # Qwen
    max_pixels: int | None = None  # Qwen, and InternVL
    split_images: bool | None = None  # SmolVLM
    image_side: int | None = None  # SmolVLM: of a tile, in pixels.


class ImageRules(Protocol):
    """How a family turns an image into tiles. Tile sizes need no pixels, so batches are planned without any."""

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""

    @property
    def tile(self) -> int:
        """The side of every tile, or 0 if their sizes vary."""

    @property
    def most_tile_tokens(self) -> int: ...

    def layout(self, size: Size) -> tuple[str, list[Size]]:
        """The text that stands for an image of this size, with one placeholder per tile; the tiles' sizes."""

    def tiles(self, image: Image.Image) -> list[np.ndarray]: ...

    def padded(self, image_tokens: int) -> int:
        """A count of image tokens, rounded up to one of the few that are worth a compilation."""

    def settings(self) -> Json:
        """What `ImageOptions` can change, as an evaluation folder records it."""

    def exported(self) -> tuple[Json, Json]:
        """The entries of `preprocessor_config.json` and `processor_config.json` that make transformers do likewise."""


class Tower(Protocol):
    """The vision encoder and the connector."""

    def encode(self, patches: Patches) -> Float[Array, "prompts levels image_tokens joined"]: ...

    def connect(
        self, encoded: Float[Array, "prompts levels image_tokens joined"]
    ) -> Float[Array, "prompts levels image_tokens width"]: ...


class Bare(str):
    """In `Family.names`, a tensor's whole name. Other names are modules', to which `.weight` or `.bias` is added."""

    __slots__ = ()


@dataclass(frozen=True)
class Family:
    read_config: Callable[[Json], ModelConfig]
    image_rules: Callable[[Json, ModelConfig, ImageOptions], ImageRules]
    tower: Callable[[ModelConfig], Tower]
    # Our modules and bare weights -> Hugging Face's. `{}` is the index in a stack; a tuple is concatenated.
    names: Mapping[str, str | tuple[str, ...]]
    connector: tuple[str, ...]  # How the names of the connector's weights start.
    has_frames: bool  # Whether the stored patch kernel has an axis of frames.
    # Of a prompt's image tokens: the patches that each patch attends to, and the connector's multiply-adds a token.
    vision_work: Callable[[ModelConfig, int], tuple[int, int]]
    # The fewest and the most tokens that one image can take, given room for so many.
    image_tokens: Callable[[ModelConfig, ImageOptions, int], tuple[int, int]]
    cpu_max_tokens: int | None = None  # The commands' default cap on replies on a CPU, for models that ramble.
    turn_end: str = ""  # A token that ends a reply, although the checkpoint may not say so.
    untrained: tuple[str, ...] = ()  # How the names start of tensors that are not run, and that an export carries.
    boxes_in_pixels: bool = False  # Whether it writes coordinates in the resized image's pixels, and not on 0 to 1000.


def read_decoder(text: Json, *, tied: bool, default_rope_base: float, **differences: Any) -> DecoderConfig:
    """Reads a Llama-style `text_config`, old or new."""
    rope = rope_settings(text)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require(rope_type in ("default", "mrope"), f"RoPE scaling of type {rope_type!r} is not supported")
    unused = {"sliding_window": None} if text.get("use_sliding_window") is False else {}
    known_settings.DECODER.check(text | unused, "text_config.")
    known_settings.ROPE.check(rope, "the RoPE setting ")
    require(set(text.get("layer_types") or ()) <= {"full_attention"}, "sliding attention is not supported")
    heads = text.get("num_attention_heads", 32)
    return DecoderConfig(
        vocabulary=text["vocab_size"],
        width=text["hidden_size"],
        mlp_width=text["intermediate_size"],
        layers=text["num_hidden_layers"],
        heads=heads,
        key_heads=text.get("num_key_value_heads") or heads,
        head_width=text.get("head_dim") or text["hidden_size"] // heads,
        rope_base=float(rope.get("rope_theta") or text.get("rope_theta") or default_rope_base),
        norm_epsilon=text.get("rms_norm_eps", 1e-6),
        tied=tied,
        **differences,
    )


def rope_settings(text: Json) -> Json:
    return text.get("rope_parameters") or text.get("rope_scaling") or {}


def decoder_names(prefix: str) -> dict[str, str]:
    """The decoder's part of `Family.names`."""
    layer = {
        "attention_norm": "input_layernorm",
        "q": "self_attn.q_proj",
        "k": "self_attn.k_proj",
        "v": "self_attn.v_proj",
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
        "out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
    }
    return {
        "decoder.embedding": f"{prefix}.embed_tokens",
        "decoder.norm": f"{prefix}.norm",
        "decoder.head": "lm_head",
        **{f"decoder.layers.{ours}": f"{prefix}.layers.{{}}.{theirs}" for ours, theirs in layer.items()},
    }
