"""Low-rank adapters: their first values, and folding them into the weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from oddgrid.vlm.config import ModelConfig
from oddgrid.vlm.model import VLM, Weights


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def new_adapters(config: ModelConfig, seed: int) -> Weights:
    """Adapters that change nothing yet: A is random and B is zero."""
    random = np.random.default_rng(seed)
    shapes = {name: weight.shape for name, weight in VLM(config).weights().items() if is_adapter(name)}
    return {
        name: np.float32(random.normal(0, shape[-2] ** -0.5 * name.endswith("a"), shape))
        for name, shape in shapes.items()
    }


def merge_lora(config: ModelConfig, weights: Mapping[str, Any]) -> Weights:
    """Weights of the same model without adapters. The sums are made on the host, in float32."""
    merged = {name: weight for name, weight in weights.items() if not is_adapter(name)}
    for module in (name.removesuffix(".lora_a") for name in weights if name.endswith(".lora_a")):
        assert config.lora is not None
        kernel, a, b = (np.asarray(weights[f"{module}.{leaf}"], np.float32) for leaf in ("kernel", "lora_a", "lora_b"))
        merged[f"{module}.kernel"] = kernel + config.lora.alpha / config.lora.rank * (a @ b)
    return merged
