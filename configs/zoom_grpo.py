"""Teaches a model where to zoom, by GRPO over whole conversations, or to answer the search's tiles.

    python train.py --config=configs/zoom_grpo.py[:PRESET] [--config.task.data=BUILT_BENCHMARK]
    python train.py --config=configs/zoom_grpo.py --config.task.agent=search --config.task.data=BUILT_BENCHMARK

cpu      A tiny Qwen3-VL from random weights, on drawn scenes that need two zooms. It takes minutes on two cores,
         and downloads nothing.
smolvlm  SmolVLM-256M on your labelled scenes. SFT teaches it to zoom by naming cells. For the search it counts.
qwen     Qwen3-VL-2B, for accelerators. It zooms with its own tool, and for the search it gives boxes.

With no preset named: qwen on an accelerator, else cpu, or for the search smolvlm. docs/zoom.md has the keys,
docs/survey.md is the guide for the search, and docs/results.md has the scores.
"""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType

from ml_collections import ConfigDict

from map_agent.agent.search.sweep import SweepSettings
from map_agent.agent.zoom import ZoomSettings
from oddgrid.distributed.placement import has_accelerator
from oddgrid.io.errors import unknown
from oddgrid.train import Settings

ACCELERATOR_PRESET = "qwen"


def get_config(preset: str = "", *, flags: Mapping[str, str] = MappingProxyType({})) -> ConfigDict:
    is_search = flags.get("task.agent") == "search"
    presets = {"cpu": _cpu, "smolvlm": _smolvlm, "qwen": _qwen}
    if is_search:
        presets |= {"smolvlm": _smolvlm_search, "qwen": _qwen_search}
    preset = preset or (ACCELERATOR_PRESET if has_accelerator() else "smolvlm" if is_search else "cpu")
    if preset not in presets:
        raise unknown("preset", preset, presets)
    config = ConfigDict(Settings(preset=preset).to_config())
    config.task = ConfigDict(
        {
            "name": "zoom",
            "data": "",  # A folder in UHR-Micro's layout, "hub" for the released data, or "roofs" for drawn scenes.
            "agent": "search" if is_search else "zoom",  # Or "direct", for answers in one call.
            "zoom": dataclasses.asdict(ZoomSettings()),
            "zoom_weight": 0.5,  # Of the distance reward for the zooms. The answer's score has weight 1.
            "sweep": dataclasses.asdict(SweepSettings(tile_answer="boxes")),
            "objects": "",  # The classes that the search is taught, if not all.
            "tiles": 4096,  # How many it is taught on, at most.
            "hint": "auto",  # What the teacher gets under `distill`: "crop", "place", or as a control "wrong_crop".
            "tasks": "",
            "max_boxes": 0,  # Questions whose answer lists more are left out. 0 keeps all.
            "validation_limit": 256,
            "bands": "",
            "seed": 0,
        }
    )
    config.grpo.update(replies=8, updates=1, schedule="cosine")
    presets[preset](config)
    if flags.get("model.lora_rank") == "0" and config.model.connector.train == "lora":
        config.model.connector.update(train="whole")
    if config.warmup.turns and flags.get("objective.name", "sft") != "sft":
        # A method that samples needs a model that already answers, and smaller steps.
        config.warmup.update(turns=0)
        config.grpo.update(steps=20, prompts=4, learning_rate=2e-4, curriculum=True, validate_every=20)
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
    config.model.update(name="HuggingFaceTB/SmolVLM-256M-Instruct", lora_rank=16, train_vision=False)
    config.model.connector.update(train="lora")
    config.task.update(tasks="BasicGrounding,ComplexGrounding", validation_limit=66)
    config.task.zoom.update(action="cell", zooms=1)
    config.task.sweep.update(tile=512, tile_answer="count")
    config.optimizer.update(name="muon", beta2=0.98)
    # The warm-up teaches the zoom alone, whose two digits would drown among a box's twelve.
    config.warmup.update(steps=400, prompts=8, learning_rate=1e-3, validate_every=200, turns=1)
    # A sampled zoom needs its own crop encoded, so on a CPU a step of GRPO costs several of SFT.
    config.objective.update(name="sft", kl_weight=0.0)
    config.grpo.update(steps=160, prompts=8, learning_rate=1e-3, max_reply_tokens=32, validate_every=80)
    config.grpo.update(curriculum=False)
    config.parallel.update(micro_batch=4, buckets=1)
    config.checkpoint.update(every=20)


def _smolvlm_search(config: ConfigDict) -> None:
    config.model.update(name="HuggingFaceTB/SmolVLM-256M-Instruct", lora_rank=16, train_vision=False)
    config.task.update(tiles=560, validation_limit=72)
    config.task.sweep.update(tile=512, tile_answer="count")
    config.warmup.update(steps=140, prompts=8, learning_rate=3e-4, validate_every=70)
    config.objective.update(kl_weight=0.0)
    config.grpo.update(steps=40, prompts=8, learning_rate=1e-4, max_reply_tokens=8, validate_every=20)
    config.parallel.update(micro_batch=8, buckets=1)
    config.checkpoint.update(every=20)


def _qwen(config: ConfigDict) -> None:
    # Views of at most 576 tokens keep a group's tree, with its 16 crops, to about 10,000 tokens.
    config.model.update(name="Qwen/Qwen3-VL-2B-Instruct", dtype="bfloat16", remat=True, train_vision=False)
    config.model.update(max_pixels=768 * 768)
    config.task.update(max_boxes=8)  # More would not fit a reply.
    config.task.zoom.update(action="box", zooms=2, side=768)
    config.warmup.update(steps=20, prompts=64, learning_rate=1e-5, validate_every=20)
    config.grpo.update(steps=200, prompts=64, learning_rate=1e-6, max_reply_tokens=512, validate_every=20)


def _qwen_search(config: ConfigDict) -> None:
    config.model.update(name="Qwen/Qwen3-VL-2B-Instruct", dtype="bfloat16", remat=True, train_vision=False)
    config.model.update(max_pixels=1024 * 1024)  # A tile's, so that none is shrunk.
    config.task.update(max_boxes=24)  # More would not fit a reply.
    config.warmup.update(steps=20, prompts=64, learning_rate=1e-5, validate_every=20)
    config.grpo.update(steps=200, prompts=64, learning_rate=1e-6, max_reply_tokens=1024, validate_every=20)
