"""OddGrid-GRPO: GRPO with a three-stage curriculum and a distance-aware reward.

    python train.py --config=configs/grpo_curriculum.py[:PRESET]

paper    The paper's recipe on Qwen3-VL-2B, for accelerators. Add --config.task.data=hub (or a folder) to
         train on the released data, with which the authors report 82.64%.
smolvlm  SmolVLM-256M's real weights with LoRA, within an hour on two CPU cores.
cpu      A tiny Qwen3-VL from random weights on small grids, in minutes on two cores. Downloads nothing.

With no preset named: paper on an accelerator, else cpu. docs/training.md has the keys and measured scores.
"""

import dataclasses

from ml_collections import ConfigDict

from oddgrid.bench.ranges import PAPER, SMALL
from oddgrid.grpo import Settings
from oddgrid.runtime.errors import unknown
from oddgrid.runtime.placement import has_accelerator

ACCELERATOR_PRESET = "paper"


def get_config(
    preset: str = "", *, distance: bool = True, curriculum: bool = True, objective: str = "grpo"
) -> ConfigDict:
    """The keywords are for the ablation's configs, which lie beside this file."""
    presets = {"paper": _paper, "smolvlm": _smolvlm, "cpu": _cpu}
    preset = preset or (ACCELERATOR_PRESET if has_accelerator() else "cpu")
    if preset not in presets:
        raise unknown("preset", preset, presets)
    config = ConfigDict(Settings(preset=preset).to_config())
    config.task = ConfigDict(
        {
            "name": "oddgrid",
            "data": "",  # A folder in the released layout, or "hub". If empty, the next four generate it.
            "dataset": "paper",
            "ranges": dataclasses.asdict(PAPER),
            "icons": "",
            "seed": 0,
            "train_images": 0,  # 0 takes the whole split.
            "validation_images": 0,
            "reward": "distance" if distance else "binary",
            "prompt": "short",
            "test_prompt": "long",
            "data_dir": "",
        }
    )
    config.grpo.curriculum, config.objective.name = curriculum, objective
    presets[preset](config)
    return config.lock()


def _paper(config: ConfigDict) -> None:
    config.model.update(name="Qwen/Qwen3-VL-2B-Instruct", dtype="bfloat16", remat=True)
    config.model.update(min_pixels=262_144, max_pixels=1_048_576)
    config.grpo.update(steps=100, prompts=512, replies=3, updates=2, learning_rate=1e-6, max_reply_tokens=1024)
    config.parallel.update(micro_batch=2)


def _smolvlm(config: ConfigDict) -> None:
    config.model.update(name="HuggingFaceTB/SmolVLM-256M-Instruct", lora_rank=16, train_vision=False)
    # Untrained, the model never boxes its answer, so every group would tie at no reward.
    config.warmup.update(steps=30, prompts=4, learning_rate=5e-4, validate_every=30)
    config.grpo.update(
        steps=25, prompts=4, replies=8, updates=1, learning_rate=1e-4, max_reply_tokens=16, validate_every=25
    )
    # One 512-pixel tile becomes 64 tokens: too few for 81 icons with small differences.
    config.task.ranges.update(dataclasses.asdict(SMALL), side=(80, 90), cell=128)
    config.task.update(train_images=700, validation_images=70, test_prompt="short")
    config.parallel.update(micro_batch=4, buckets=1)


def _cpu(config: ConfigDict) -> None:
    config.model.update(name="tiny")
    config.optimizer.update(name="muon", beta2=0.99)
    # From random weights GRPO has nothing to reinforce. The warm-up stops soon after accuracy leaves chance.
    config.warmup.update(
        steps=3000, prompts=32, learning_rate=1e-3, validate_every=20, stop_accuracy=0.3, max_accuracy=0.35
    )
    config.grpo.update(
        steps=400,
        prompts=32,
        replies=8,
        updates=1,
        learning_rate=1e-3,
        schedule="cosine",
        max_reply_tokens=8,
        validate_every=50,
    )
    # Stage 1 has almost no fourth row or column. With the paper's weak KL and long first stage, the model
    # stops sampling "4" for good, and ends near 70%.
    config.objective.update(kl_weight=0.25)
    config.grpo.update(stage_starts=(0.1, 0.4))
    # The tokenizer knows only the short wording.
    config.task.update(dataset="small", ranges=dataclasses.asdict(SMALL), test_prompt="short")
    config.parallel.update(micro_batch=32, validation_batch=64, buckets=1)
    config.checkpoint.update(every=200)
