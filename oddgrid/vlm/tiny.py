"""A small Qwen3-VL or Qwen3.5 with random weights and a tokenizer of its own, written as a Hugging Face folder."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers

from oddgrid.io.errors import require
from oddgrid.io.files import Json, write_atomically, write_json
from oddgrid.io.paths import PathLike
from oddgrid.vlm.config import ModelConfig
from oddgrid.vlm.model import FAMILIES, VLM, Weights
from oddgrid.vlm.tensors import write_weights

_SPECIAL = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
_MAX_VOCABULARY = 1024


@dataclass(frozen=True)
class TinySize:
    width: int = 64
    layers: int = 2
    vision_layers: int = 2
    heads: int = 4
    patch: int = 16
    merge: int = 1
    position_side: int = 4
    tied: bool = False
    delta_layers: int = 0  # Before each of the `layers` of attention. With any, the model is a Qwen3.5.

    def __post_init__(self) -> None:
        sizes = (
            self.width,
            self.layers,
            self.vision_layers,
            self.heads,
            self.patch,
            self.merge,
            self.position_side,
        )
        require(min(sizes) >= 1, "Every size under model.tiny must be at least 1.")
        require(self.delta_layers >= 0, "model.tiny.delta_layers must be at least 0.")
        require(self.width % (4 * self.heads) == 0, "model.tiny.width must be a multiple of 4 x model.tiny.heads.")


def create_tiny(folder: PathLike, texts: Iterable[str], size: TinySize | None = None, seed: int = 0) -> None:
    """Writes the model. Its tokenizer is fitted to `texts`, and falls back on bytes for any other text."""
    folder, size = Path(folder), size or TinySize()
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _fit_tokenizer(texts)
    stored = _config(size, tokenizer.get_vocab_size())
    stored = _as_qwen3_5(stored, size) if size.delta_layers else stored
    config = FAMILIES[stored["model_type"]].read_config(stored)
    write_weights(folder, config, _with_contrast(random_weights(config, seed), seed))
    write_atomically(folder / "tokenizer.json", tokenizer.to_str())
    write_atomically(folder / "chat_template.jinja", _CHAT_TEMPLATE)
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **special})
    write_json(folder / "generation_config.json", {key + "_id": _SPECIAL.index(special[key]) for key in special})
    write_json(folder / "preprocessor_config.json", _image_settings(size))
    write_json(folder / "config.json", stored)  # Last, since it is what makes the folder a model.


def random_weights(config: ModelConfig, seed: int) -> Weights:
    """Initial weights that keep activations near unit variance."""
    random = np.random.default_rng(seed)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        leaf = name.rpartition(".")[2]
        if leaf in ("scale", "bias", "forget_bias"):
            adds_one = config.decoder.norms_add_one and name.startswith("decoder.") and ".delta." not in name
            return np.full(shape, leaf == "scale" and not adds_one, np.float32)
        if leaf == "log_rate":  # Heads remember from a few tokens to a thousand.
            return random.uniform(np.log(1e-3), np.log(0.5), shape).astype(np.float32)
        std = shape[-2] ** -0.5 if leaf == "kernel" else 0.5 if leaf == "positions" else shape[-1] ** -0.5
        return random.standard_normal(shape, np.float32) * np.float32(std)

    return {name: draw(name, weight.shape) for name, weight in VLM(config).weights().items()}


def _with_contrast(weights: Weights, seed: int) -> Weights:
    """Starts the tower's first attention near uniform, with value and output maps whose product is -I.

    The block then subtracts the image's mean patch from each patch. A tower that must find that for itself
    learns size and position first, and takes thousands of steps more to compare colours.
    """
    qkv, out = weights["tower.layers.qkv.kernel"], weights["tower.layers.out.kernel"]
    width = out.shape[-1]
    orthogonal = np.linalg.qr(np.random.default_rng(seed).normal(size=(width, width))).Q
    qkv[..., : 2 * width] *= 0.1
    qkv[0, :, 2 * width :], out[0] = orthogonal, -orthogonal.T
    weights["tower.patches.kernel"] *= 0.6  # The frames of a temporal patch add up.
    return weights


def _fit_tokenizer(texts: Iterable[str]) -> tokenizers.Tokenizer:
    """Byte-level BPE that may merge across spaces, so that a stock phrase is one token. Digits and clauses do not."""
    splitters = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = splitters.Sequence(
        [
            splitters.Split(tokenizers.Regex(r"[\d,.]"), "isolated"),
            splitters.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=_MAX_VOCABULARY,
        special_tokens=list(_SPECIAL),
        initial_alphabet=splitters.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sorted(set(texts)), trainer)
    return tokenizer


def _config(size: TinySize, vocabulary: int) -> Json:
    head_width = size.width // size.heads
    spatial = head_width // 6
    return {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "dtype": "float32",
        "tie_word_embeddings": size.tied,
        "vision_start_token_id": _SPECIAL.index("<|vision_start|>"),
        "vision_end_token_id": _SPECIAL.index("<|vision_end|>"),
        "image_token_id": _SPECIAL.index("<|image_pad|>"),
        "video_token_id": _SPECIAL.index("<|video_pad|>"),
        "text_config": {
            "vocab_size": vocabulary,
            "hidden_size": size.width,
            "intermediate_size": 2 * size.width,
            "num_hidden_layers": size.layers,
            "num_attention_heads": size.heads,
            "num_key_value_heads": size.heads // 2 if size.heads % 2 == 0 else size.heads,
            "head_dim": head_width,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10_000.0,
                "mrope_section": [head_width // 2 - 2 * spatial, spatial, spatial],
                "mrope_interleaved": True,
            },
        },
        "vision_config": {
            "depth": size.vision_layers,
            "hidden_size": size.width,
            "intermediate_size": 4 * size.width,
            "num_heads": size.heads,
            "out_hidden_size": size.width,
            "patch_size": size.patch,
            "spatial_merge_size": size.merge,
            "temporal_patch_size": 2,
            "num_position_embeddings": size.position_side**2,
            "deepstack_visual_indexes": list(range(min(size.vision_layers - 1, size.layers))),
        },
    }


def _as_qwen3_5(stored: Json, size: TinySize) -> Json:
    text, kinds = stored["text_config"], [*["linear_attention"] * size.delta_layers, "full_attention"] * size.layers
    text = text | {
        "num_hidden_layers": len(kinds),
        "layer_types": kinds,
        "rope_parameters": text["rope_parameters"] | {"partial_rotary_factor": 1.0},
        "linear_conv_kernel_dim": 4,
        "linear_num_value_heads": size.heads,
        "linear_num_key_heads": text["num_key_value_heads"],
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), text["head_dim"]),
    }
    kind = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
    vision = stored["vision_config"] | {"deepstack_visual_indexes": []}
    return stored | kind | {"text_config": text, "vision_config": vision}


def _image_settings(size: TinySize) -> Json:
    token_area = (size.patch * size.merge) ** 2
    return {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": token_area, "longest_edge": 256 * token_area},
        "patch_size": size.patch,
        "merge_size": size.merge,
        "temporal_patch_size": 2,
        "image_mean": [0.75] * 3,
        "image_std": [0.3] * 3,
    }
