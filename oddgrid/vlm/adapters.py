"""Reads a PEFT adapter, which is merged into its base model's tensors as they are loaded."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oddgrid.io import files
from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.vlm.known_settings import Known

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."

_KNOWN = Known(
    {"base_model_name_or_path", "r", "lora_alpha", "alpha_pattern", "rank_pattern", "use_rslora", "target_modules"}
    | {
        "exclude_modules",
        "modules_to_save",
        "layers_to_transform",
        "layers_pattern",
        "lora_dropout",
        "bias",
        "revision",
    }
    | {"inference_mode", "task_type", "auto_mapping", "peft_version", "megatron_core", "qalora_group_size"}
    | {"loftq_config", "eva_config", "ensure_weight_tying", "init_lora_weights", "lora_dtype", "lorap_lr_ratio"}
    | {"lorap_emb_lr"},
    {"peft_type": "LORA"} | dict.fromkeys(("use_dora", "use_qalora", "fan_in_fan_out", "lora_bias"), False),
)
_LEAVE_BASE_ALONE = (True, False, "gaussian", "eva", "orthogonal")  # Other first values are taken out of the base.


@dataclass(frozen=True)
class Adapter:
    folder: Path
    settings: Json

    @classmethod
    def read(cls, folder: Path) -> "Adapter":
        settings = files.read_object(folder / CONFIG)
        try:
            _KNOWN.check(settings, "")
        except UserError as error:
            raise UserError(
                f"{folder / CONFIG}: {error}. Or merge the adapter with PEFT's merge_and_unload."
            ) from error
        require(
            settings.get("init_lora_weights", True) in _LEAVE_BASE_ALONE,
            f"{folder / CONFIG}: this init_lora_weights changes the base model. Merge the adapter with PEFT.",
        )
        require("lora_alpha" in settings, f"{folder / CONFIG} lacks lora_alpha.")
        return cls(folder, settings)

    @property
    def base(self) -> str:
        """The model that it fits. A relative path may start from the adapter's folder or the one above."""
        name = str(self.settings.get("base_model_name_or_path") or "")
        require(name, f"{self.folder / CONFIG} does not name its base model.")
        near = (place / name for place in (Path(), self.folder.parent, self.folder))
        return str(next((place for place in near if place.is_dir()), name))

    def update(self, module: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """What its two matrices add to the module's weight."""
        patterns = (self.settings.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        rank = math.sqrt(len(a)) if self.settings.get("use_rslora") else len(a)
        return next(own, self.settings["lora_alpha"]) / rank * (b.astype(np.float32) @ a.astype(np.float32))
