"""A decoder's whole cache. A page is a page of each of its mixers."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Int

from oddgrid.vlm.config import ModelConfig
from oddgrid.vlm.delta_net import DeltaNet
from oddgrid.vlm.mixers import KERNEL_PAGE, Attention, Cache, Mixer

_STATE_SHARE = 4  # A page's recurrent states may take so many times the bytes of its keys and values.


@dataclass(frozen=True)
class Mixers:
    """In the order in which their layers take turns. The cache is a tuple with each one's own."""

    each: tuple[Mixer, ...]

    @property
    def page_tokens(self) -> int:
        return self.each[0].page_tokens

    def empty_cache(self, pages: int) -> Cache:
        return tuple(mixer.empty_cache(pages) for mixer in self.each)

    def copy_page(self, cache: Cache, source: Int[Array, ""], target: Int[Array, ""]) -> Cache:
        return tuple(mixer.copy_page(own, source, target) for mixer, own in zip(self.each, cache, strict=True))


def mixers_of(config: ModelConfig) -> Mixers:
    tokens = page_tokens(config)
    return Mixers((*[DeltaNet(config, tokens)] * bool(config.decoder.delta), Attention(config, tokens)))


def page_tokens(config: ModelConfig) -> int:
    """Every page has room for the recurrent states, so a model with large ones gets long pages."""
    decoder, delta = config.decoder, config.decoder.delta
    if not delta:
        return KERNEL_PAGE
    states = 4 * delta.run * delta.heads * delta.key_width * delta.value_width
    per_token = 2 * np.dtype(config.compute.dtype).itemsize * decoder.key_heads * decoder.head_width
    return max(2 ** math.ceil(math.log2(states / per_token / _STATE_SHARE)), KERNEL_PAGE)
