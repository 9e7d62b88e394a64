"""What a LoRA run has trained, as an adapter that the PEFT library loads."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from oddgrid.io.files import write_json
from oddgrid.vlm import adapters
from oddgrid.vlm.config import ModelConfig
from oddgrid.vlm.lora import is_adapter
from oddgrid.vlm.tensors import HEAD, as_theirs, save_tensors


def write_adapter(folder: Path, config: ModelConfig, trained: Mapping[str, Any], base: str) -> None:
    """`trained` has the adapters, and any weights that were trained whole. `base` names the model that they fit."""
    assert config.lora is not None
    tensors, adapted, whole = dict[str, np.ndarray](), set[str](), set[str]()
    for name, weight in trained.items():
        if not is_adapter(name):
            own = as_theirs(config, name, weight)
            if name == "decoder.embedding" and config.decoder.tied:  # PEFT would leave the head as it was.
                own[HEAD] = next(iter(own.values())).copy()
            tensors |= {adapters.PREFIX + key: tensor for key, tensor in own.items()}
            whole |= {key.rpartition(".")[0] for key in own}
            continue
        # Where we fuse several of their layers into one, each gets all of A and its own rows of B.
        module, letter = name[: -len(".lora_a")], name[-1].upper()
        for key, tensor in as_theirs(config, f"{module}.kernel", weight, is_shared=letter == "A").items():
            adapted.add(layer := key.removesuffix(".weight"))
            tensors[f"{adapters.PREFIX}{layer}.lora_{letter}.weight"] = np.ascontiguousarray(tensor)
    save_tensors(folder / adapters.WEIGHTS, tensors)
    # A pattern, since PEFT would take a short list of names for suffixes, which the encoder's layers share.
    pattern = "|".join(sorted({re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(layer)) for layer in adapted}))
    settings = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "r": config.lora.rank,
        "lora_alpha": config.lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": pattern,
        "modules_to_save": sorted(whole) or None,
        "inference_mode": True,
    }
    write_json(folder / adapters.CONFIG, settings)
