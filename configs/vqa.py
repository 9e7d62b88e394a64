"""GRPO with LoRA on your own images, questions and answers.

    python train.py --config=configs/vqa.py[:PRESET] --config.task.train=DATA [--config.task.reward=FILE.py:FUNCTION]

smolvlm  SmolVLM-256M, for a laptop.
qwen     Qwen3-VL-2B, for accelerators.

With no preset named: qwen on an accelerator, else smolvlm. docs/your-data.md is the guide.
"""

from collections.abc import Mapping
from types import MappingProxyType

from ml_collections import ConfigDict

from oddgrid.distributed.placement import has_accelerator
from oddgrid.io.errors import unknown
from oddgrid.train import Settings

ACCELERATOR_PRESET = "qwen"


def get_config(preset: str = "", *, flags: Mapping[str, str] = MappingProxyType({})) -> ConfigDict:
    presets = {"smolvlm": _smolvlm, "qwen": _qwen}
    preset = preset or (ACCELERATOR_PRESET if has_accelerator() else "smolvlm")
    if preset not in presets:
        raise unknown("preset", preset, presets)
    config = ConfigDict(Settings(preset=preset).to_config())
    config.task = ConfigDict(
        {
            "name": "vqa",
            "train": "",  # A file, a folder or a hub name, with :SPLIT if needed.
            "validation": "",  # If empty, the data's validation split, or else a share that is held out.
            "reward": "auto",
            "columns": {"prompt": "", "answer": "", "images": ""},  # Those that are empty are guessed.
            "template": "",
            "system": "",
            "image_root": "",
            "validation_share": 0.1,
            "validation_limit": 256,
            "split_by": "",
            "group_by": "",
            "difficulty": "",
            "first_index": "",  # 0 or 1, if the answers are indices of options and do not show which.
            "hint": "",  # The column of text that only the teacher sees, under `distill`.
            "seed": 0,
        }
    )
    config.model.update(lora_rank=16, train_vision=False)
    config.grpo.update(replies=8, updates=1, schedule="cosine")
    presets[preset](config)
    if flags.get("model.lora_rank") == "0" and config.model.connector.train == "lora":
        config.model.connector.update(train="whole")
    return config.lock()


def _smolvlm(config: ConfigDict) -> None:
    config.model.update(name="HuggingFaceTB/SmolVLM-256M-Instruct")
    config.model.connector.update(train="lora")
    config.optimizer.update(name="muon", beta2=0.98)
    config.warmup.update(prompts=8, learning_rate=5e-4, validate_every=25)
    config.objective.update(kl_weight=0.0)  # A step then needs no reference pass, and skips the groups that tie.
    config.grpo.update(steps=50, prompts=8, replies=16, learning_rate=4e-4, max_reply_tokens=64, validate_every=25)
    config.parallel.update(micro_batch=2, buckets=2)
    config.checkpoint.update(every=25)


def _qwen(config: ConfigDict) -> None:
    config.model.update(name="Qwen/Qwen3-VL-2B-Instruct", dtype="bfloat16", remat=True, max_pixels=1_048_576)
    config.warmup.update(prompts=64, learning_rate=1e-4)
    config.grpo.update(steps=200, prompts=64, learning_rate=1e-5, max_reply_tokens=512, validate_every=20)
