"""Teaches a model where to zoom, by GRPO over whole conversations.

    python train.py --config=configs/zoom_grpo.py[:PRESET] [--config.task.data=BUILT_BENCHMARK]

cpu      A tiny Qwen3-VL from random weights, on drawn scenes that need two zooms. It takes minutes on two cores,
         and downloads nothing.
smolvlm  SmolVLM-256M, which names cells, on windows of your labelled scenes.
qwen     Qwen3-VL-2B with its own zoom tool, for accelerators.

With no preset named: qwen on an accelerator, else cpu. docs/zoom.md has the keys, and docs/results.md the scores.
"""

import dataclasses

from ml_collections import ConfigDict

from map_agent.agent.zoom import ZoomSettings
from oddgrid.distributed.placement import has_accelerator
from oddgrid.io.errors import unknown
from oddgrid.train import Settings

ACCELERATOR_PRESET = "qwen"


def get_config(preset: str = "") -> ConfigDict:
    presets = {"cpu": _cpu, "smolvlm": _smolvlm, "qwen": _qwen}
    preset = preset or (ACCELERATOR_PRESET if has_accelerator() else "cpu")
    if preset not in presets:
        raise unknown("preset", preset, presets)
    config = ConfigDict(Settings(preset=preset).to_config())
    config.task = ConfigDict(
        {
            "name": "zoom",
            "data": "",  # A folder in UHR-Micro's layout, "hub" for the released data, or "roofs" for drawn scenes.
            "agent": "zoom",  # Or "direct", for answers in one call.
            "zoom": dataclasses.asdict(ZoomSettings()),
            "zoom_weight": 0.5,  # Of the distance reward for the zooms. The answer's score has weight 1.
            "tasks": "",
            "max_boxes": 0,  # Questions whose answer lists more are left out. 0 keeps all.
            "validation_limit": 256,
            "bands": "",
            "seed": 0,
        }
    )
    config.grpo.update(replies=8, updates=1, schedule="cosine")
    presets[preset](config)
    return config.lock()


def _cpu(config: ConfigDict) -> None:
    # A view is 16 tokens, one for each cell.
    config.model.update(name="tiny", max_pixels=32 * 32)
    config.model.tiny.update(patch=8)
    config.task.update(data="roofs", zoom_weight=2.0)
    config.task.zoom.update(action="cell", zooms=2, side=32, margin=0.0)
    config.optimizer.update(name="muon", beta2=0.99)
    config.warmup.update(steps=1000, prompts=16, learning_rate=1e-3, validate_every=10, stop_accuracy=0.52)
    config.objective.update(kl_weight=0.0)
    config.grpo.update(steps=200, prompts=16, learning_rate=4e-4, max_reply_tokens=8, validate_every=25)
    config.parallel.update(micro_batch=16, buckets=1)
    config.checkpoint.update(every=100)


def _smolvlm(config: ConfigDict) -> None:
    config.model.update(name="HuggingFaceTB/SmolVLM-256M-Instruct", image_side=256, lora_rank=16, train_vision=False)
    config.model.connector.update(train="whole", lr_scale=0.5)
    config.task.update(tasks="BasicGrounding,ComplexGrounding", validation_limit=32)
    config.task.zoom.update(action="cell", zooms=2, side=256)
    config.optimizer.update(name="muon", beta2=0.98)
    config.warmup.update(steps=160, prompts=8, learning_rate=1e-3, validate_every=160, easiest=0.5)
    config.objective.update(kl_weight=0.0)
    config.grpo.update(steps=6, prompts=4, learning_rate=2e-4, max_reply_tokens=32, validate_every=6)
    config.parallel.update(micro_batch=4, buckets=1)
    config.checkpoint.update(every=25)


def _qwen(config: ConfigDict) -> None:
    # Views of at most 576 tokens keep a group's tree, with its 16 crops, to about 10,000 tokens.
    config.model.update(name="Qwen/Qwen3-VL-2B-Instruct", dtype="bfloat16", remat=True, train_vision=False)
    config.model.update(max_pixels=768 * 768)
    config.task.update(max_boxes=8)  # More would not fit a reply.
    config.task.zoom.update(action="box", zooms=2, side=768)
    config.warmup.update(steps=20, prompts=64, learning_rate=1e-5, validate_every=20)
    config.grpo.update(steps=200, prompts=64, learning_rate=1e-6, max_reply_tokens=512, validate_every=20)
