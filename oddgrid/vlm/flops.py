"""The arithmetic of a forward pass, counted from shapes: two operations for each multiply-add of a matrix product."""

from typing import NamedTuple

import numpy as np

from oddgrid.vlm.config import ModelConfig


class Flops(NamedTuple):
    tower: float
    decoder: float


def forward_flops(config: ModelConfig, image_tokens: int, prompt_tokens: int, reply_lengths: np.ndarray) -> Flops:
    """For one prompt, computed once, and its replies."""
    return Flops(_tower(config, image_tokens), _decoder(config, prompt_tokens, np.asarray(reply_lengths, float)))


def _tower(config: ModelConfig, image_tokens: int) -> float:
    vision, out = config.vision, config.decoder.width
    patches, joined = image_tokens * vision.merge**2, vision.width * vision.merge**2
    if config.family == "idefics3":  # Tiles attend within themselves, and one matrix joins the patches.
        seen, merging = vision.position_side**2, joined * out
    else:
        seen, merging = patches, (1 + len(vision.deepstack)) * joined * (joined + out)
    block = vision.width * (4 * vision.width + 2 * vision.mlp_width + 2 * seen)
    return 2.0 * (patches * (3 * vision.patch**2 * vision.width + vision.layers * block) + image_tokens * merging)


def _decoder(config: ModelConfig, prompt: int, replies: np.ndarray) -> float:
    decoder = config.decoder
    matrices = decoder.width * (2 * decoder.head_width * (decoder.heads + decoder.key_heads) + 3 * decoder.mlp_width)
    pairs = prompt**2 / 2 + np.sum(replies * (prompt + replies / 2))
    layer = (prompt + replies.sum()) * matrices + 2 * pairs * decoder.heads * decoder.head_width
    return float(2 * (decoder.layers * layer + replies.sum() * decoder.width * decoder.vocabulary))
