"""The shapes of Qwen's dense checkpoints, for planning and timing them with nothing downloaded."""

import re
from dataclasses import replace

from oddgrid.vlm.config import DecoderConfig, DeltaConfig, ModelConfig, VisionConfig

MOST_PIXELS = 4096 * 4096  # Of an image, as their processors have it.

_SMALL_TOWER = VisionConfig(1024, 4096, 24, 16, 16, 2, 48, temporal_patch=2, deepstack=(5, 11, 17))
_LARGE_TOWER = VisionConfig(1152, 4304, 27, 16, 16, 2, 48, temporal_patch=2, deepstack=(8, 16, 24))
_LEAST_TOWER = replace(_SMALL_TOWER, width=768, mlp_width=3072, layers=12, heads=12)
_WINDOWED_TOWER = VisionConfig(1280, 3420, 32, 16, 14, 2, 0, temporal_patch=2, window=8, unwindowed=(7, 15, 23, 31))
_PLACEHOLDERS, _STOP_TOKENS = (151_655, 151_656), (151_645, 151_643)

Widths = tuple[int, int, int, int, int]  # The width, the MLP's width, layers, query heads and key heads.


def _qwen3_vl(widths: Widths, tower: VisionConfig, *, tied: bool) -> ModelConfig:
    decoder = DecoderConfig(151_936, *widths, 128, 5e6, 1e-6, tied, qk_norm=True, mrope_sections=(24, 20, 20))
    return ModelConfig("qwen3_vl", decoder, tower, _PLACEHOLDERS, _STOP_TOKENS)


def _qwen2_5_vl(vocabulary: int, widths: Widths, *, tied: bool) -> ModelConfig:
    decoder = DecoderConfig(vocabulary, *widths, 128, 1e6, 1e-6, tied, mrope_sections=(16, 24, 24))
    decoder = replace(decoder, mrope_in_turn=False, qkv_bias=True)
    return ModelConfig("qwen2_5_vl", decoder, _WINDOWED_TOWER, _PLACEHOLDERS, _STOP_TOKENS)


def _qwen3_5(widths: Widths, delta_heads: int, tower: VisionConfig, *, tied: bool) -> ModelConfig:
    decoder = DecoderConfig(248_320, *widths, 256, 1e7, 1e-6, tied, qk_norm=True, mrope_sections=(11, 11, 10))
    delta = DeltaConfig(run=3, heads=delta_heads, key_heads=16, key_width=128, value_width=128)
    decoder = replace(decoder, rotated_share=0.25, gated_attention=True, norms_add_one=True, delta=delta)
    return ModelConfig("qwen3_5", decoder, replace(tower, deepstack=()), (248_056, 248_057), (248_046, 248_044))


_KNOWN = {
    "qwen3-vl-2b": _qwen3_vl((2048, 6144, 28, 16, 8), _SMALL_TOWER, tied=True),
    "qwen3-vl-4b": _qwen3_vl((2560, 9728, 36, 32, 8), _SMALL_TOWER, tied=True),
    "qwen3-vl-8b": _qwen3_vl((4096, 12288, 36, 32, 8), _LARGE_TOWER, tied=False),
    "qwen2.5-vl-3b": _qwen2_5_vl(151_936, (2048, 11008, 36, 16, 2), tied=True),
    "qwen2.5-vl-7b": _qwen2_5_vl(152_064, (3584, 18944, 28, 28, 4), tied=False),
    "qwen3.5-0.8b": _qwen3_5((1024, 3584, 24, 8, 2), 16, _LEAST_TOWER, tied=True),
    "qwen3.5-2b": _qwen3_5((2048, 6144, 24, 8, 2), 16, _SMALL_TOWER, tied=True),
    "qwen3.5-4b": _qwen3_5((2560, 9216, 32, 16, 4), 32, _SMALL_TOWER, tied=True),
    "qwen3.5-9b": _qwen3_5((4096, 12288, 32, 16, 4), 32, _LARGE_TOWER, tied=False),
}


def known_config(name: str) -> ModelConfig | None:
    """For a hub name such as Qwen/Qwen3-VL-2B-Instruct."""
    match = re.fullmatch(r"qwen/(.*?)(?:-instruct|-thinking|-base)?", name.lower())
    return _KNOWN.get(match[1]) if match else None
