"""Times a whole GRPO step (sampling, reference, update) beside TRL's GRPOTrainer.

    python benchmarks/grpo_step.py --replies=8 --out=step.json
    python benchmarks/grpo_step.py --long --replies=4 --tokens=256 --steps=3 --out=step.json
    python benchmarks/grpo_step.py --alone --prompts=8 --replies=3 --out=step.json    # Qwen3-VL-2B's size
    python benchmarks/grpo_step.py --qwen3_5 --layers=8 --prompts=1 --out=step.json

By default both sides train all of SmolVLM-256M-Instruct in float32 with AdamW and a KL term, on the same unsplit
images and prompts, with every reply exactly `--tokens` long. Every step has new images. Each side runs in a process of
its own, with the same allocator. A side's figure is its fastest step. TRL gets the fastest settings that fit in
memory: no recomputation, and as many replies at a time as fit. With `--policy`, our trees differ in size from step to
step, so give more `--steps` or each may include a compilation.

With `--long` the prompts are those of long_replies.py, and replies end where the model ends them. Steps then differ in
length, so a side's figure is the mean of its timed steps, with whatever ours compile in them. `speedup_compiled`
leaves out the compiler's time, as a run does once it has met each size.

With `--qwen3_5` both sides train a checkpoint of Qwen3.5-0.8B's widths and vocabulary, with random weights, on
images of 400 tokens.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from workload import SMOLVLM, add_photo_flag, grids, photos

from oddgrid.distributed import process

Json = dict[str, Any]

_KL_WEIGHT, _LEARNING_RATE, _LORA_RANK = 0.01, 1e-6, 16
_OUT_OF_MEMORY = 12  # An exit status.


def _settings(flags: argparse.Namespace) -> Any:
    from our_step import LARGE_SETTINGS

    from oddgrid.train import Settings

    grpo = {"prompts": flags.prompts, "replies": flags.replies, "updates": 1, "max_reply_tokens": flags.tokens}
    lora = {"lora_rank": _LORA_RANK, "train_vision": False} if flags.lora else {}
    return Settings.from_config(
        {
            "model": (LARGE_SETTINGS if flags.alone else {}) | lora,
            "grpo": grpo | {"steps": flags.steps, "learning_rate": _LEARNING_RATE},
            "objective": {"kl_weight": _KL_WEIGHT},
            "parallel": {"micro_batch": flags.micro_batch},
        }
    )


def _asked(flags: argparse.Namespace) -> list[Any]:
    count = flags.prompts * (flags.steps + 2)
    asked = photos(flags.images, count) if flags.long else grids(count)
    return [(text, image.resize((640, 640))) for text, image in asked] if flags.qwen3_5 else asked


def _ours(flags: argparse.Namespace) -> Json:
    process.configure()  # As train.py does.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

    from our_step import random_large, time_step

    from oddgrid.vlm import open_pretrained

    settings = _settings(flags)
    if flags.alone:  # Its grids differ in size, so new ones at each step would be compiled for.
        base, asked = random_large(settings, [text for text, _ in grids(8)], flags.layers), grids(flags.prompts)
    else:
        base = open_pretrained(flags.checkpoint or flags.policy or SMOLVLM, settings.model.images)
        asked = _asked(flags)
    figures = time_step(base, settings, asked, flags.steps, flags.profile, may_stop=flags.long or bool(flags.policy))
    means = {key: statistics.fmean(step[key] for step in figures["steps"]) for key in figures["steps"][0]}
    return figures | means if flags.long else figures


def _trl(flags: argparse.Namespace) -> Json:
    process.configure()  # For the allocator.

    import peft
    import their_step
    import torch
    import transformers
    import trl

    name, settings, clock = flags.checkpoint or flags.policy or SMOLVLM, _settings(flags), their_step.Clock()
    asked = _asked(flags)[flags.prompts :]  # Those of our timed steps.
    rows = [{"prompt": [{"role": "user", "content": text}], "image": image} for text, image in asked]
    adapters = peft.LoraConfig(
        r=_LORA_RANK, lora_alpha=settings.model.lora_alpha, target_modules=r".*text_model.*_proj"
    )
    if flags.qwen3_5:
        processor = their_step.ImagesOnly.of(Path(name))
    else:
        processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False, padding_side="left")
    with tempfile.TemporaryDirectory() as folder:
        config = their_step.config_like(
            settings,
            folder,
            per_device_train_batch_size=flags.at_a_time,
            gradient_accumulation_steps=flags.prompts * flags.replies // flags.at_a_time,
            generation_kwargs={"min_new_tokens": 0 if flags.policy or flags.long else flags.tokens},
            shuffle_dataset=False,
        )
        trainer = trl.GRPOTrainer(
            name,
            lambda completions, **_: [float(len(reply[0]["content"])) for reply in completions],
            config,
            their_step.rows_of(len(rows), rows.__getitem__),
            processing_class=processor,
            callbacks=[clock],
            peft_config=adapters if flags.lora else None,
        )
        try:
            trainer.train()
        except torch.OutOfMemoryError:
            sys.exit(_OUT_OF_MEMORY)
    return {
        "seconds": (statistics.fmean if flags.long else min)(clock.seconds),
        "reply_tokens": trainer.state.log_history[0]["completions/mean_length"],
        "at_a_time": flags.at_a_time,
        "device_peak_gb": torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_available() else 0,
        "version": trl.__version__,
    }


def _in_own_process(*arguments: str) -> Json | None:
    """A side's figures, with its peak memory. None if it ran out, where it is ended before the machine suffers."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "side.json")
        child = subprocess.Popen([sys.executable, *sys.argv, *arguments, f"--out={out}"], stdout=sys.stderr)
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            if psutil.virtual_memory().available < 2**30:
                child.kill()
                child.wait()
                return None
            time.sleep(0.1)
        if status := os.waitstatus_to_exitcode(ended[1]):
            return None if status in (-signal.SIGKILL, _OUT_OF_MEMORY) else sys.exit(f"{arguments[0]} failed.")
        figures = json.loads(out.read_text())
    return figures | {"peak_gb": figures.pop("device_peak_gb") or ended[2].ru_maxrss * 1024 / 1e9}


def _write_qwen3_5(flags: argparse.Namespace) -> Json:
    from workload import write_qwen3_5

    write_qwen3_5(flags.checkpoint, [text for text, _ in grids(8)], flags.layers)
    return {"device_peak_gb": 0}


def _compare(flags: argparse.Namespace) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        own = [f"--checkpoint={folder}"] if flags.qwen3_5 else []
        if own:
            _in_own_process("--side=checkpoint", *own)
        return _compare_on(flags, own)


def _compare_on(flags: argparse.Namespace, own: list[str]) -> Json:
    ours = _in_own_process("--side=ours", *own) or sys.exit("Our side does not fit in memory.")
    figures = {key: getattr(flags, key) for key in ("prompts", "replies", "tokens", "lora", "policy", "long")}
    shapes = "Qwen3.5-0.8B" if flags.qwen3_5 else "Qwen3-VL-2B" if flags.alone else ""
    figures |= {"model": f"{shapes}'s shapes, random weights" if shapes else SMOLVLM, "layers": flags.layers}
    figures |= {"share_of_peak_rate": ours["flops"] / ours["seconds"] / ours["peak_rate"], "oddgrid": ours}
    if flags.alone:
        return figures
    total = flags.prompts * flags.replies
    sizes = (size for size in range(total, 0, -1) if total % size == 0)
    tries = (_in_own_process("--side=trl", f"--at_a_time={size}", *own) for size in sizes)
    trl = next(filter(None, tries), None) or sys.exit("TRL does not fit in memory.")
    return {
        "speedup": trl["seconds"] / ours["seconds"],
        **({"speedup_compiled": trl["seconds"] / (ours["seconds"] - ours["compile_seconds"])} if flags.long else {}),
        "memory_ratio": ours["peak_gb"] / trl["peak_gb"],
        **figures,
        "trl": trl,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--replies", type=int, default=8, help="to each prompt")
    add("--prompts", type=int, default=2, help="in a step")
    add("--tokens", type=int, default=16, help="in every reply")
    add("--steps", type=int, default=2, help="timed on each side, after one of ours that compiles")
    add("--micro_batch", type=int, default=1, help="our prompts on a device at a time")
    add("--long", action="store_true", help="open questions about photos, with replies of up to --tokens")
    add_photo_flag(parser)
    add("--lora", action="store_true", help="adapters on the decoder, and a frozen encoder and connector")
    add("--policy", metavar="DIR", help="the export of a trained SmolVLM, whose replies end where it ends them")
    add("--alone", action="store_true", help="our side only, at Qwen3-VL-2B's size, in bfloat16, with random weights")
    add("--qwen3_5", action="store_true", help="Qwen3.5-0.8B's shapes, with random weights")
    add("--checkpoint", help=argparse.SUPPRESS)
    add("--layers", type=int, help="with --alone or --qwen3_5, fewer layers in the tower and the decoder")
    add("--same_allocator", action="store_true", help="has no effect: both sides always have the same glibc settings")
    add("--profile", metavar="DIR", help="record one more step of ours")
    add("--out", type=Path, metavar="FILE")
    add("--side", choices=["ours", "trl", "checkpoint"], help=argparse.SUPPRESS)
    add("--at_a_time", type=int, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.replies < 2 or flags.steps < 1:
        parser.error("--replies must be at least 2, and --steps at least 1")
    if flags.alone and flags.policy:
        parser.error("--alone has random weights, so it takes no --policy")
    sides = {"ours": _ours, "trl": _trl, "checkpoint": _write_qwen3_5, None: _compare}
    text = json.dumps(sides[flags.side](flags), indent=1)
    if flags.out:
        flags.out.write_text(text + "\n")
    if not flags.side:
        print(text)


if __name__ == "__main__":
    main()
