"""Times a whole GRPO step (sampling, reference, update) beside TRL's GRPOTrainer.

    python benchmarks/grpo_step.py --replies=8 --out=step.json
    python benchmarks/grpo_step.py --alone --prompts=8 --replies=3 --out=step.json    # Qwen3-VL-2B's size

Both sides train all of SmolVLM-256M-Instruct in float32 with AdamW and a KL term, on the same unsplit images and
prompts, with every reply exactly `--tokens` long. Each runs in a process of its own, with the same allocator. A side's
figure is its fastest step. TRL gets the fastest settings that fit in memory: no recomputation, and as many replies at a
time as fit.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from workload import SMOLVLM, grids

from oddgrid.distributed import process

Json = dict[str, Any]

_KL_WEIGHT, _LEARNING_RATE = 0.01, 1e-6
_OUT_OF_MEMORY = 12  # An exit status.


def _ours(flags: argparse.Namespace) -> Json:
    process.configure()  # As train.py does.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

    from our_step import LARGE_SETTINGS, random_large, time_step

    from oddgrid.train import Settings
    from oddgrid.vlm import open_pretrained

    grpo = {"prompts": flags.prompts, "replies": flags.replies, "updates": 1, "max_reply_tokens": flags.tokens}
    settings = Settings.from_config(
        {
            "model": LARGE_SETTINGS if flags.alone else {},
            "grpo": grpo | {"learning_rate": _LEARNING_RATE},
            "objective": {"kl_weight": _KL_WEIGHT},
            "parallel": {"micro_batch": flags.micro_batch},
        }
    )
    if flags.alone:
        base = random_large(settings, [text for text, _ in grids(8)], flags.layers)
    else:
        base = open_pretrained(SMOLVLM, settings.model.images)
    return time_step(base, settings, grids(flags.prompts), flags.steps, flags.profile)


def _trl(flags: argparse.Namespace) -> Json:
    process.configure()  # For the allocator.

    import datasets
    import torch
    import transformers
    import trl

    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter() - self.began)

    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False, padding_side="left")
    rows = [{"prompt": [{"role": "user", "content": text}], "image": image} for text, image in grids(flags.prompts)]
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            max_steps=flags.steps,
            num_generations=flags.replies,
            per_device_train_batch_size=flags.at_a_time,
            gradient_accumulation_steps=flags.prompts * flags.replies // flags.at_a_time,
            max_completion_length=flags.tokens,
            generation_kwargs={"min_new_tokens": flags.tokens},
            beta=_KL_WEIGHT,
            learning_rate=_LEARNING_RATE,
            optim="adamw_torch_fused",
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": torch.float32, "attn_implementation": "sdpa"},
            bf16=False,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            logging_steps=flags.steps,
            report_to="none",
        )
        trainer = trl.GRPOTrainer(
            SMOLVLM,
            lambda completions, **_: [float(len(reply[0]["content"])) for reply in completions],
            config,
            datasets.Dataset.from_list(rows * flags.steps),
            processing_class=processor,
            callbacks=[Clock()],
        )
        try:
            trainer.train()
        except torch.OutOfMemoryError:
            sys.exit(_OUT_OF_MEMORY)
    return {
        "seconds": min(times),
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


def _compare(flags: argparse.Namespace) -> Json:
    ours = _in_own_process("--side=ours") or sys.exit("Our side does not fit in memory.")
    figures = {key: getattr(flags, key) for key in ("prompts", "replies", "tokens")}
    figures |= {"model": "Qwen3-VL-2B's shapes, random weights" if flags.alone else SMOLVLM, "layers": flags.layers}
    figures |= {"share_of_peak_rate": ours["flops"] / ours["seconds"] / ours["peak_rate"], "oddgrid": ours}
    if flags.alone:
        return figures
    total = flags.prompts * flags.replies
    tries = (_in_own_process("--side=trl", f"--at_a_time={size}") for size in range(total, 0, -1) if total % size == 0)
    trl = next(filter(None, tries), None) or sys.exit("TRL does not fit in memory.")
    return {
        "speedup": trl["seconds"] / ours["seconds"],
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
    add("--alone", action="store_true", help="our side only, at Qwen3-VL-2B's size, in bfloat16, with random weights")
    add("--layers", type=int, help="with --alone, fewer layers in the tower and the decoder")
    add("--same_allocator", action="store_true", help="has no effect: both sides always have the same glibc settings")
    add("--profile", metavar="DIR", help="record one more step of ours")
    add("--out", type=Path, metavar="FILE")
    add("--side", choices=["ours", "trl"], help=argparse.SUPPRESS)
    add("--at_a_time", type=int, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.replies < 2 or flags.steps < 1:
        parser.error("--replies must be at least 2, and --steps at least 1")
    text = json.dumps({"ours": _ours, "trl": _trl, None: _compare}[flags.side](flags), indent=1)
    if flags.out:
        flags.out.write_text(text + "\n")
    if not flags.side:
        print(text)


if __name__ == "__main__":
    main()
