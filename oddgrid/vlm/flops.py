"""The arithmetic of a forward pass, counted from shapes: two operations for each multiply-add of a matrix product."""

from typing import NamedTuple

from oddgrid.vlm.config import ModelConfig
from oddgrid.vlm.delta_rule import BLOCK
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
    (attention, recurrent), delta = decoder.mixer_parameters, decoder.delta
    if delta:
        recurrent += delta.heads * (3 * delta.key_width * delta.value_width + 2 * BLOCK * delta.key_width)
    per_token = decoder.layers * 3 * decoder.width * decoder.mlp_width
    per_token += decoder.attention_layers * attention + decoder.delta_layers * recurrent
    pairs = decoder.attention_layers * (size.tokens**2 / 2 + nodes * (size.tokens + depth))
    layers = (size.tokens + nodes) * per_token + 2 * pairs * decoder.heads * decoder.head_width
    return Flops(
        encoder=2.0 * size.image_tokens * vision.merge**2 * per_patch,
        connector=2.0 * size.image_tokens * connecting,
        decoder=2.0 * (layers + (scored or nodes) * decoder.width * decoder.vocabulary),
    )
