"""A vision tower and the decoder, joined."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from oddgrid.vlm.config import ModelConfig
from oddgrid.vlm.decoder import Decoder, Head
from oddgrid.vlm.internvl import INTERNVL
from oddgrid.vlm.prompts import Encoded, Features, Patches, PromptBatch
from oddgrid.vlm.qwen2_5_vl import QWEN2_5_VL
from oddgrid.vlm.qwen3_5 import QWEN3_5
from oddgrid.vlm.qwen3_vl import QWEN3_VL
from oddgrid.vlm.smolvlm import SMOLVLM

# By `model_type` in config.json.
FAMILIES = {
    "qwen3_5": QWEN3_5,
    "qwen3_vl": QWEN3_VL,
    "qwen2_5_vl": QWEN2_5_VL,
    "internvl": INTERNVL,
    "idefics3": SMOLVLM,
    "smolvlm": SMOLVLM,
}

Weights = dict[str, Any]  # Arrays by dotted path, such as "decoder.layers.q.kernel".


def part_of(name: str, config: ModelConfig) -> str:
    """Which of `PARTS` a weight belongs to."""
    if name.startswith(FAMILIES[config.family].connector):
        return "connector"
    return "encoder" if name.startswith("tower.") else "decoder"


class VLM(nnx.Module):
    """A pytree, so it passes through `jit` and `grad`. `VLM(config)` has shapes but no values."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.tower = FAMILIES[config.family].tower(config)
        self.decoder = Decoder(config)

    @classmethod
    def with_weights(cls, config: ModelConfig, weights: Mapping[str, Any]) -> "VLM":
        model = cls(config)
        for name, param in model._params().items():
            param.set_value(weights[name])
        return model

    def _params(self) -> dict[str, nnx.Param]:
        return {".".join(map(str, path)): node for path, node in nnx.iter_graph(self) if isinstance(node, nnx.Param)}

    def weights(self) -> Weights:
        return {name: param.get_value() for name, param in self._params().items()}

    @jax.named_scope("tower")
    def encode_images(self, images: Patches | Encoded | Features) -> Features:
        """Runs what is left of the vision tower: the frozen part of it may have run already."""
        if isinstance(images, Patches):
            if not images.pixels.shape[1]:
                return Features(
                    jnp.zeros((len(images.pixels), 1, 1, self.config.decoder.width), self.config.compute.dtype)
                )
            images = Encoded(self.tower.encode(images))
        return Features(self.tower.connect(images.levels)) if isinstance(images, Encoded) else images

    def see(self, prompts: PromptBatch) -> PromptBatch:
        """The prompts with their images encoded, for several passes to share."""
        return dataclasses.replace(prompts, images=self.encode_images(prompts.images))

    def embed(
        self, prompts: PromptBatch
    ) -> tuple[Float[Array, "prompts length width"], Float[Array, "levels prompts length width"]]:
        """The decoder's input and its DeepStack levels. Features go in by position, never by token value."""
        features = self.encode_images(prompts.images)
        is_image = prompts.slots[..., None] >= 0
        levels = jax.vmap(lambda own, slots: own[:, slots], out_axes=1)(features.levels, prompts.slots)
        return jnp.where(is_image, levels[0], self.decoder.embed(prompts.tokens)), jnp.where(is_image, levels[1:], 0)

    def log_probabilities(
        self, hidden: Float[Array, "*batch width"], temperature: ArrayLike, head: Head | None = None
    ) -> Float[Array, "*batch vocabulary"]:
        """The policy's distribution. The sampler and the scorer both use it, so they cannot disagree."""
        logits = self.decoder.logits(hidden, head) / temperature
        banned = jnp.isin(jnp.arange(logits.shape[-1]), jnp.array(self.config.placeholders))
        # Finite, so that entropy and its gradient have no 0 x inf.
        return jax.nn.log_softmax(jnp.where(banned, -1e9, logits))
