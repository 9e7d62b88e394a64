"""The shapes of the dense Qwen3-VL checkpoints, for planning and timing them with nothing downloaded."""

import re

from oddgrid.vlm.config import DecoderConfig, ModelConfig, VisionConfig

MOST_PIXELS = 4096 * 4096  # Of an image, as their processors have it.

_SMALL_TOWER = VisionConfig(1024, 4096, 24, 16, 16, 2, 48, temporal_patch=2, deepstack=(5, 11, 17))
_LARGE_TOWER = VisionConfig(1152, 4304, 27, 16, 16, 2, 48, temporal_patch=2, deepstack=(8, 16, 24))

# Width, MLP width, layers, query heads, tied embeddings, tower.
_SIZES = {
    "2b": (2048, 6144, 28, 16, True, _SMALL_TOWER),
    "4b": (2560, 9728, 36, 32, True, _SMALL_TOWER),
    "8b": (4096, 12288, 36, 32, False, _LARGE_TOWER),
}


def known_config(name: str) -> ModelConfig | None:
    """For a hub name such as Qwen/Qwen3-VL-2B-Instruct."""
    match = re.fullmatch(r"qwen/qwen3-vl-([248]b)-(?:instruct|thinking)", name.lower())
    if not match:
        return None
    width, mlp_width, layers, heads, tied, tower = _SIZES[match[1]]
    decoder = DecoderConfig(
        vocabulary=151_936,
        width=width,
        mlp_width=mlp_width,
        layers=layers,
        heads=heads,
        key_heads=8,
        head_width=128,
        rope_base=5e6,
        norm_epsilon=1e-6,
        tied=tied,
        qk_norm=True,
        mrope_sections=(24, 20, 20),
    )
    return ModelConfig("qwen3_vl", decoder, tower, placeholders=(151_655, 151_656), stop_tokens=(151_645, 151_643))
