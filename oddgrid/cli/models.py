"""`--model` and the flags that go with it."""

import argparse
from typing import TYPE_CHECKING

from oddgrid.cli.command import boolean, positive

if TYPE_CHECKING:
    from oddgrid.evaluation import Model

ACCELERATOR_MODEL = "Qwen/Qwen3-VL-8B-Instruct"
CPU_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_CPU_MAX_TOKENS = 64


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        help=f"a hub name, a Hugging Face folder or a training workdir "
        f"(default: {ACCELERATOR_MODEL} on an accelerator, else {CPU_MODEL})",
    )
    add("--batch_size", type=positive, default=8, help="prompts on a device at a time (default: 8)")
    add(
        "--max_tokens",
        type=positive,
        help=f"a cap on replies (default: the benchmark's; {_CPU_MAX_TOKENS} for SmolVLM on CPU)",
    )
    add("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on an accelerator, else float32")
    add("--min_pixels", type=positive, help="Qwen3-VL's least image area (default: the checkpoint's)")
    add("--max_pixels", type=positive, help="Qwen3-VL's largest image area (default: the checkpoint's)")
    add(
        "--split_images",
        type=boolean,
        nargs="?",
        const=True,
        help="SmolVLM's tiling (default: the checkpoint's; off on CPU)",
    )


def open_model(flags: argparse.Namespace) -> "Model":
    from oddgrid.evaluation import JaxModel
    from oddgrid.grpo.trained import load_trained
    from oddgrid.grpo.workdir import Workdir
    from oddgrid.runtime.placement import has_accelerator
    from oddgrid.vlm import Compute, ImageOptions, open_pretrained

    on_cpu = not has_accelerator()
    name = flags.model or (CPU_MODEL if on_cpu else ACCELERATOR_MODEL)
    compute = Compute(flags.dtype or ("float32" if on_cpu else "bfloat16"))
    if Workdir.at(name).holds_run():
        images = ImageOptions(flags.min_pixels, flags.max_pixels, flags.split_images)
        return load_trained(Workdir.at(name), images, compute, batch_size=flags.batch_size, max_tokens=flags.max_tokens)
    split = False if on_cpu and flags.split_images is None else flags.split_images
    pretrained = open_pretrained(name, ImageOptions(flags.min_pixels, flags.max_pixels, split), compute)
    cap = _CPU_MAX_TOKENS if on_cpu and pretrained.config.family == "idefics3" else None
    return JaxModel.load(pretrained, name, batch_size=flags.batch_size, max_tokens=flags.max_tokens or cap)
