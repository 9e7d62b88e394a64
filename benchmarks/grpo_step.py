"""Times a whole GRPO step (sampling, reference, update) beside TRL's GRPOTrainer.

    python benchmarks/grpo_step.py --replies=8 --out=step.json
    python benchmarks/grpo_step.py --alone --prompts=8 --replies=3 --out=step.json    # Qwen3-VL-2B's size

Both sides train all of SmolVLM-256M-Instruct in float32 with AdamW and a KL term, on the same unsplit images and
prompts, with every reply exactly `--tokens` long. Each runs in a process of its own. A side's figure is its fastest
step. TRL gets the fastest settings that fit in memory: no recomputation, and as many replies at a time as fit.
"""

import argparse
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
from workload import SMOLVLM, grids

from oddgrid.distributed import process

Json = dict[str, Any]

_LARGE = "Qwen/Qwen3-VL-2B-Instruct"
_KL_WEIGHT, _LEARNING_RATE = 0.01, 1e-6
_OUT_OF_MEMORY = 12  # An exit status.


class _ByLength:
    """A reward that differs between replies and costs nothing."""

    def parse(self, example: object, reply: str) -> Sequence[float]:
        return (len(reply),)

    def reward(self, parsed: Any) -> Any:
        return parsed[..., 0]

    def score(self, example: object, reply: str) -> float:
        return 0


def _ours(flags: argparse.Namespace) -> Json:
    process.configure()  # As train.py does.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

    import jax

    from oddgrid.distributed import chips
    from oddgrid.distributed.placement import choose_placement
    from oddgrid.train import Example, Settings
    from oddgrid.train.batching import BatchSplit
    from oddgrid.train.buckets import choose_buckets, measure
    from oddgrid.train.env import TaskEnv
    from oddgrid.train.methods import Grpo
    from oddgrid.train.methods.base import Slot
    from oddgrid.train.optimizer import main_optimizer
    from oddgrid.train.policy import Policy, load_weights, state_bytes
    from oddgrid.train.step import Step
    from oddgrid.vlm import open_pretrained

    large = {"dtype": "bfloat16", "remat": True, "min_pixels": 262_144, "max_pixels": 1_048_576}
    grpo = {"prompts": flags.prompts, "replies": flags.replies, "updates": 1, "max_reply_tokens": flags.tokens}
    settings = Settings.from_config(
        {
            "model": large if flags.alone else {},
            "grpo": grpo | {"learning_rate": _LEARNING_RATE},
            "objective": {"kl_weight": _KL_WEIGHT},
            "parallel": {"micro_batch": flags.micro_batch},
        }
    )
    compute = settings.model.compute(jax.default_backend())
    base = _random_large(settings, flags.layers) if flags.alone else open_pretrained(SMOLVLM, settings.model.images)
    base = dataclasses.replace(base, config=dataclasses.replace(base.config, compute=compute, stop_tokens=()))
    placement = choose_placement("auto", state_bytes(base.config, settings))
    config, frozen, trainable = load_weights(base, settings, placement)
    examples = [
        Example(str(n), text, (image.copy,), (image.size,), "") for n, (text, image) in enumerate(grids(flags.prompts))
    ]
    sizes = measure(examples, base.processor, 4096)
    policy = Policy(config, base.processor, frozen, placement, settings, choose_buckets(sizes, 8))
    method = Grpo(settings, TaskEnv(_ByLength()), base.processor)  # type: ignore[arg-type]
    split = BatchSplit.of("--prompts", flags.prompts, 1, len(placement.devices), flags.micro_batch)
    step = Step(policy, method, main_optimizer(settings.grpo, settings.optimizer), split)
    slots = [[Slot(place, examples[place]) for place in update] for update in split.deal(sizes, *placement.host)]
    state, rows = step.programs.start(trainable), []
    del trainable
    for number in range(1 + flags.steps):  # The first compiles.
        if profiled := flags.profile and number == flags.steps:
            jax.profiler.start_trace(flags.profile, create_perfetto_trace=True)
        began = time.perf_counter()
        rollouts = step.collect(state.trainable, number, slots, lambda place, _: examples[place])
        state, metrics = step.learn(state, rollouts)
        rows.append(metrics | rollouts.metrics | {"seconds": time.perf_counter() - began})
        flops = rollouts.meter.flops
        if profiled:
            jax.profiler.stop_trace()
    best, device = min(rows[1:], key=lambda row: row["seconds"]), placement.own_devices[0]
    return {
        **{key: value for key, value in best.items() if key.endswith("seconds") or key in ("reply_tokens", "padding")},
        "compile_seconds": rows[0]["seconds"] - best["seconds"],
        "flops": flops,
        "peak_rate": chips.peak_rate(device, compute.dtype) * len(placement.devices),
        "device_peak_gb": (device.memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e9,
        "placement": placement.describe(),
    }


def _random_large(settings: Any, layers: int | None) -> Any:
    """A checkpoint of the large model's shapes, with random weights and a byte-level tokenizer."""
    from oddgrid.vlm import Pretrained, TinySize, create_tiny, open_pretrained
    from oddgrid.vlm.catalogue import known_config
    from oddgrid.vlm.tiny import random_weights

    class Random(Pretrained):
        def weights(self, place: Any = None) -> Json:
            return {name: place(name, weight) for name, weight in random_weights(self.config, seed=0).items()}

    with tempfile.TemporaryDirectory() as folder:
        create_tiny(folder, [text for text, _ in grids(8)], TinySize(merge=2))
        tiny = open_pretrained(folder, settings.model.images)
    config = known_config(_LARGE)
    assert config is not None
    decoder = dataclasses.replace(config.decoder, layers=layers or config.decoder.layers)
    vision = dataclasses.replace(config.vision, layers=layers or config.vision.layers)
    config = dataclasses.replace(config, decoder=decoder, vision=vision, placeholders=tiny.config.placeholders)
    return Random(tiny.folder, config, tiny.processor)


def _trl(flags: argparse.Namespace) -> Json:
    if flags.same_allocator:
        process.configure()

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
    figures |= {"model": f"{_LARGE}'s shapes, random weights" if flags.alone else SMOLVLM, "layers": flags.layers}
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
    add("--prompts", type=int, default=1, help="in a step")
    add("--tokens", type=int, default=16, help="in every reply")
    add("--steps", type=int, default=2, help="timed on each side, after one of ours that compiles")
    add("--micro_batch", type=int, default=1, help="our prompts on a device at a time")
    add("--alone", action="store_true", help="our side only, at Qwen3-VL-2B's size, in bfloat16, with random weights")
    add("--layers", type=int, help="with --alone, fewer layers in the tower and the decoder")
    add("--same_allocator", action="store_true", help="give TRL's process the glibc settings that ours has")
    add("--profile", metavar="DIR", help="record our last step")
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
