"""The arithmetic of a forward pass, counted from shapes: two operations for each multiply-add of a matrix product."""

from typing import NamedTuple

from oddgrid.vlm.config import ModelConfig
from oddgrid.vlm.model import FAMILIES
from oddgrid.vlm.prompts import Bucket


class Flops(NamedTuple):
    encoder: float
    connector: float
    decoder: float


def forward_flops(config: ModelConfig, size: Bucket, nodes: int, depth: float, scored: int = 0) -> Flops:
    """For one prompt and the nodes of its tree, whose mean depth is given. `scored` of them need logits; 0 is all."""
    vision, decoder = config.vision, config.decoder
    attended, connecting = FAMILIES[config.family].vision_work(config, size.image_tokens)
    block = vision.width * (4 * vision.width + 2 * vision.mlp_width + 2 * attended)
    per_patch = 3 * vision.patch**2 * vision.width + vision.layers * block
    matrices = decoder.width * (2 * decoder.head_width * (decoder.heads + decoder.key_heads) + 3 * decoder.mlp_width)
    pairs = size.tokens**2 / 2 + nodes * (size.tokens + depth)
    layer = (size.tokens + nodes) * matrices + 2 * pairs * decoder.heads * decoder.head_width
    return Flops(
        encoder=2.0 * size.image_tokens * vision.merge**2 * per_patch,
        connector=2.0 * size.image_tokens * connecting,
        decoder=2.0 * (decoder.layers * layer + (scored or nodes) * decoder.width * decoder.vocabulary),
    )
