"""The one model of a device's memory. It counts bytes from shapes, for the engine, the trainer and `--plan` alike.

The activations' factors were fitted to XLA's figures for a GPU, and tests/train/test_gpu_plan.py holds them to those.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from oddgrid.distributed.sharding import inference_axis
from oddgrid.vlm.cache import mixers_of
from oddgrid.vlm.config import ModelConfig
from oddgrid.vlm.delta_rule import BLOCK
from oddgrid.vlm.model import VLM
from oddgrid.vlm.scoring import LOGIT_BLOCK

FLOAT32 = 4


@dataclass(frozen=True)
class Memory:
    """Bytes on one device, of the `config.compute.shards` that hold a model. It assumes flash attention."""

    config: ModelConfig

    @property
    def itemsize(self) -> int:
        return np.dtype(self.config.compute.dtype).itemsize

    def values(self, chosen: Callable[[str], bool] = lambda _: True) -> int:
        """How many numbers the chosen weights have."""
        return sum(size for name, size in self._sizes.items() if chosen(name))

    @property
    def weights(self) -> int:
        return self.itemsize * self.values()

    @property
    def decoding_weights(self) -> int:
        """Those that every decoding step reads. Of an embedding that is not also the head, it reads a few rows."""
        unread = () if self.config.decoder.tied else ("decoder.embedding",)
        return self.itemsize * self.values(lambda name: name.startswith("decoder.") and name not in unread)

    @property
    def page_tokens(self) -> int:
        return mixers_of(self.config).page_tokens

    @property
    def page(self) -> int:
        return sum(self._page_by_mixer)

    def cache_traffic(self, attended: int, decoded: int) -> int:
        """Decoding reads the keys and values of every token attended to, and for each new one rewrites any states."""
        *states, keys_and_values = self._page_by_mixer
        return attended * keys_and_values // self.page_tokens + 2 * decoded * sum(states)

    def features(self, image_tokens: int) -> int:
        return self.itemsize * image_tokens * self.config.levels * self.config.decoder.width

    def encoding(self, image_tokens: int) -> int:
        """The vision tower's activations."""
        vision = self.config.vision
        taps = 2 * self.config.levels * vision.width
        return self.itemsize * image_tokens * vision.merge**2 * (self._in_vision_layer + taps)

    def prefill(self, tokens: int, context: int) -> int:
        """A chunk's activations, its mask, and one layer's keys and values for it."""
        decoder = self.config.decoder
        keys_and_values = 2 * context * decoder.key_heads * decoder.head_width
        values = 2 * tokens * (self._in_decoder_layer + context) + keys_and_values
        return self.itemsize * values + FLOAT32 * tokens * self._in_delta_rule + self.features(tokens)

    def decoding(self, rows: int) -> int:
        return FLOAT32 * rows * (4 * self.config.decoder.vocabulary + 2 * self._state)

    def backward(self, prompt_tokens: int, nodes: int, image_tokens: int) -> int:
        """The activations of one token tree's gradient. `image_tokens` are those whose encoder learns."""
        decoder, vision, row = self.config.decoder, self.config.vision, prompt_tokens + nodes
        patches = image_tokens * vision.merge**2

        def saved(width: int, in_layer: int) -> int:
            return width if self.config.compute.remat else width + in_layer

        values = row * decoder.layers * saved(decoder.width, self._in_decoder_layer)
        values += patches * vision.layers * saved(vision.width, self._in_vision_layer)
        # A layer's values and their gradients, with the float32 copies that norms and activations make.
        layer = 4 * self.itemsize * max(row * self._in_decoder_layer, patches * self._in_vision_layer)
        layer += 2 * FLOAT32 * row * self._in_delta_rule
        mask = (1 + self.itemsize) * nodes * row
        logits = 4 * FLOAT32 * min(nodes, LOGIT_BLOCK) * decoder.vocabulary
        return self.itemsize * values + mask + max(layer, logits)

    @functools.cached_property
    def _page_by_mixer(self) -> list[int]:
        cache = jax.eval_shape(functools.partial(mixers_of(self.config).empty_cache, 1))
        return [sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(own)) for own in cache]

    @functools.cached_property
    def _sizes(self) -> dict[str, int]:
        shards, weights = self.config.compute.shards, VLM(self.config).weights()
        return {name: x.size // (shards if inference_axis(name, x.shape, shards) else 1) for name, x in weights.items()}

    @property
    def _in_decoder_layer(self) -> int:
        """The outputs of a layer's attention and matrices, for one token."""
        decoder = self.config.decoder
        return max(decoder.mixer_parameters) // decoder.width + 2 * (decoder.mlp_width + decoder.width)

    @property
    def _state(self) -> int:
        """The numbers of one DeltaNet layer's state."""
        delta = self.config.decoder.delta
        return delta.heads * delta.key_width * delta.value_width if delta else 0

    @property
    def _in_delta_rule(self) -> int:
        """The float32 values of one DeltaNet layer, for one token."""
        delta = self.config.decoder.delta
        return delta.heads * (10 * delta.value_width + 3 * BLOCK) + self._state // BLOCK if delta else 0

    @property
    def _in_vision_layer(self) -> int:
        return 6 * self.config.vision.width + self.config.vision.mlp_width
