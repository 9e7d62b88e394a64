"""TRL's GRPOTrainer, set up to compute what our trainer computes, as fast as it can."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from oddgrid.io.files import Json
from oddgrid.train import Settings


class Clock(transformers.TrainerCallback):
    """Keeps each step's seconds."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._began)


class ImagesOnly(transformers.Qwen3VLProcessor):
    """Qwen3-VL's processor without its part for videos, which cannot be loaded without torchvision."""

    def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> Any:
        return argument and super().check_argument_for_proper_class(argument_name, argument)

    @classmethod
    def of(cls, folder: Path) -> "ImagesOnly":
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
        images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        return cls(images, tokenizer, chat_template=tokenizer.chat_template)


class Muon(torch.optim.AdamW):
    """Torch's Muon for the weights that we give to Optax's, and AdamW for the rest, at a constant rate."""

    def __init__(self, model: Any, settings: Settings) -> None:
        layers = (one for one in model.model.modules() if isinstance(one, torch.nn.Linear | torch.nn.Conv3d))
        # Torch's Muon takes only matrices, so it gets views. That of the patch kernel has its frames side by side.
        self._views = {layer.weight: layer.weight.detach().flatten(1) for layer in layers}
        optimizer = settings.optimizer
        both: Any = {"lr": settings.grpo.learning_rate, "weight_decay": optimizer.weight_decay}
        others = [weight for weight in model.parameters() if weight not in self._views]
        super().__init__(others, betas=(optimizer.beta1, optimizer.beta2), fused=True, **both)
        self._muon = torch.optim.Muon(
            self._views.values(), momentum=optimizer.beta1, adjust_lr_fn="match_rms_adamw", **both
        )

    def step(self, closure: None = None) -> None:
        for weight, view in self._views.items():
            view.grad = weight.grad.flatten(1)
        self._muon.step()
        super().step()


def config_like(settings: Settings, folder: str, **more: Any) -> trl.GRPOConfig:
    """For one update a step, by AdamW at a constant rate. `more` are TRL's own settings, and come last."""
    grpo, optimizer = settings.grpo, settings.optimizer
    alike = {
        "seed": settings.seed,
        "max_steps": grpo.steps,
        "num_generations": grpo.replies,
        "per_device_train_batch_size": grpo.prompts * grpo.replies,
        "max_completion_length": grpo.max_reply_tokens,
        "temperature": grpo.temperature,
        "loss_type": "dapo",  # TRL's name for a mean over all the step's tokens.
        "beta": settings.objective.kl_weight,
        "use_bias_correction_kl": False,
        "learning_rate": grpo.learning_rate,
        "lr_scheduler_type": "constant",
        "adam_beta1": optimizer.beta1,
        "adam_beta2": optimizer.beta2,
        "weight_decay": optimizer.weight_decay,
        "max_grad_norm": optimizer.clip_norm,
    }
    fast = {
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "model_init_kwargs": {"dtype": torch.float32, "attn_implementation": "sdpa"},
        "bf16": False,
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "logging_steps": grpo.steps,
        "report_to": "none",
        "disable_tqdm": True,
    }
    return trl.GRPOConfig(folder, **alike | fast | more)


def rows_of(count: int, row: Callable[[int], Json]) -> datasets.Dataset:
    """Each row is made when TRL asks for it, and has its `index`."""

    def columns(batch: dict[str, Sequence[int]]) -> Json:
        rows = [row(index) | {"index": index} for index in batch["index"]]
        return {key: [own[key] for own in rows] for key in rows[0]}

    return datasets.Dataset.from_dict({"index": range(count)}).with_transform(columns)
