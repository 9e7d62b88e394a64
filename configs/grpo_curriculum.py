"""OddGrid-GRPO: GRPO with a three-stage curriculum and a distance-aware reward.

    python train.py --config=configs/grpo_curriculum.py[:PRESET]

paper    The paper's recipe on Qwen3-VL-2B, for accelerators. Add --config.task.data=hub (or a folder) to
         train on the released data, with which the authors report 82.64%.
24gb     The same with LoRA adapters, for one GPU of 24 GB. It has not been run.
smolvlm  SmolVLM-256M's real weights on 4 x 4 grids, by SFT and then the exact method: about 90%, within an hour
         on two CPU cores.
cpu      A tiny Qwen3-VL from random weights on small grids, in minutes on two cores. Downloads nothing.

With no preset named: paper on an accelerator, else cpu. docs/training.md has the keys, and docs/results.md the scores.
"""

import dataclasses

from ml_collections import ConfigDict

from oddgrid.bench.ranges import PAPER, SMALL
from oddgrid.bench.reward import BETA, FORMAT_WEIGHT, SIGMA
from oddgrid.distributed.placement import has_accelerator
from oddgrid.io.errors import unknown
from oddgrid.train import Settings

ACCELERATOR_PRESET = "paper"


def get_config(preset: str = "", *, distance: bool = True, curriculum: bool = True, objective: str = "") -> ConfigDict:
    """The keywords are for the ablation's configs, which lie beside this file."""
    presets = {"paper": _paper, "24gb": _24gb, "smolvlm": _smolvlm, "cpu": _cpu}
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
            "sigma": SIGMA,
            "beta": BETA,
            "format_weight": FORMAT_WEIGHT,
            "prompt": "short",
            "test_prompt": "strict",
            "data_dir": "",
        }
    )
    presets[preset](config)
    config.grpo.curriculum, config.objective.name = curriculum, objective or config.objective.name
    return config.lock()


def _paper(config: ConfigDict) -> None:
    config.model.update(name="Qwen/Qwen3-VL-2B-Instruct", dtype="bfloat16", remat=True)
    config.model.update(min_pixels=262_144, max_pixels=1_048_576)
    config.grpo.update(steps=100, prompts=512, replies=3, updates=2, learning_rate=1e-6, max_reply_tokens=1024)
    config.parallel.update(micro_batch=2)


def _24gb(config: ConfigDict) -> None:
    _paper(config)
    config.model.update(lora_rank=32)
    config.grpo.update(learning_rate=1e-5)  # Adapters usually take ten times the rate of whole weights.


def _smolvlm(config: ConfigDict) -> None:
    # At 256 px an image is 16 tokens, one for each cell, and the frozen encoder's output for it is kept.
    config.model.update(name="HuggingFaceTB/SmolVLM-256M-Instruct", image_side=256, lora_rank=16, train_vision=False)
    config.model.connector.update(train="whole", lr_scale=0.5)
    config.optimizer.update(name="muon", beta2=0.98)
    # The warm-up teaches the reply's form, and how to name a cell, which it finds soonest on easy grids.
    config.warmup.update(steps=150, prompts=8, learning_rate=1e-3, validate_every=150, easiest=0.25)
    config.objective.update(name="exact", kl_weight=0.0)
    config.grpo.update(steps=300, prompts=8, replies=8, updates=1, learning_rate=5e-4, schedule="cosine")
    config.grpo.update(max_reply_tokens=16, stage_starts=(0.2, 0.6), validate_every=100)
    config.task.ranges.update(dataclasses.asdict(SMALL), grid=(4, 4), side=(42, 48), cell=64)
    config.task.update(train_images=2800, validation_images=210, prompt="bare", test_prompt="bare")
    config.parallel.update(micro_batch=8, buckets=1)
    config.checkpoint.update(every=50)


def _cpu(config: ConfigDict) -> None:
    config.model.update(name="tiny")
    config.optimizer.update(name="muon", beta2=0.99)
    # From random weights GRPO has nothing to reinforce. The warm-up stops soon after accuracy leaves chance.
    config.warmup.update(steps=3000, prompts=32, learning_rate=1e-3, validate_every=20, stop_accuracy=0.3)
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
    config.parallel.update(micro_batch=32, buckets=1)
    config.checkpoint.update(every=200)
