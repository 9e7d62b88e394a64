"""`--model` and the flags that go with it."""

import argparse
import contextlib
import json
import os
from typing import TYPE_CHECKING

from oddgrid.cli.command import boolean, literal, positive
from oddgrid.io.errors import require

if TYPE_CHECKING:
    from oddgrid.evaluation import Model

ACCELERATOR_MODEL = "Qwen/Qwen3-VL-8B-Instruct"
CPU_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        help=f"a hub name, a Hugging Face folder, a training workdir or openai:NAME "
        f"(default: {ACCELERATOR_MODEL} on an accelerator, else {CPU_MODEL})",
    )
    add("--batch_size", type=positive, default=8, help="prompts on a device at a time (default: 8)")
    add(
        "--max_tokens",
        type=positive,
        help="the longest reply to any call, reasoning included (default: each call's own; 64 for SmolVLM on CPU)",
    )
    add("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on an accelerator, else float32")
    add("--min_pixels", type=positive, help="the least image area for Qwen3-VL")
    add("--max_pixels", type=positive, help="the largest image area for Qwen3-VL or an endpoint")
    add(
        "--split_images",
        type=boolean,
        nargs="?",
        const=True,
        help="SmolVLM's tiling (default: the checkpoint's; off on CPU)",
    )
    add("--image_side", type=positive, metavar="PX", help="of SmolVLM's tiles (default: the checkpoint's)")
    add = parser.add_argument_group("endpoint, for --model=openai:NAME").add_argument
    add("--base_url", help="such as http://localhost:8000/v1")
    add("--api_key_env", default="OPENAI_API_KEY", metavar="NAME", help="the variable that holds the key")
    add("--concurrency", type=positive, default=8, help="calls in flight (default: 8)")
    add("--timeout", type=_seconds, default=300, help="seconds for a whole reply (default: 300)")
    add("--attempts", type=positive, default=5, help="before a call is recorded as failed (default: 5)")
    add("--image_format", choices=["png", "jpeg"], default="png")
    add("--extra_body", type=_json_object, metavar="JSON", help="merged into each request; null removes a field")


def _seconds(text: str) -> float:
    if not isinstance(value := literal(text), int | float) or value <= 0:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return value


def _json_object(text: str) -> dict[str, object]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError("expected a JSON object")


def open_model(flags: argparse.Namespace) -> "Model":
    is_endpoint = (flags.model or "").startswith("openai:")
    require(is_endpoint == bool(flags.base_url), "--model=openai:NAME and --base_url go together.")
    return _open_endpoint(flags) if is_endpoint else _open_jax_model(flags)


def _open_endpoint(flags: argparse.Namespace) -> "Model":
    from oddgrid.evaluation import EndpointModel

    passed = ("concurrency", "timeout", "attempts", "max_tokens", "max_pixels", "image_format", "extra_body")
    name, key = flags.model.removeprefix("openai:"), os.environ.get(flags.api_key_env)
    return EndpointModel(name, flags.base_url, key, **{option: getattr(flags, option) for option in passed})


def _open_jax_model(flags: argparse.Namespace) -> "Model":
    import jax

    from oddgrid.distributed.placement import has_accelerator
    from oddgrid.evaluation import JaxModel
    from oddgrid.train.trained import load_trained
    from oddgrid.train.workdir import Workdir
    from oddgrid.vlm import Compute, ImageOptions, open_pretrained
    from oddgrid.vlm.flash import kernel_for
    from oddgrid.vlm.model import FAMILIES

    on_cpu = not has_accelerator()
    name = flags.model or (CPU_MODEL if on_cpu else ACCELERATOR_MODEL)
    compute = Compute(flags.dtype or ("float32" if on_cpu else "bfloat16"), attention=kernel_for(jax.default_backend()))
    options = {"batch_size": flags.batch_size, "raise_limits": bool(flags.max_tokens)}
    if Workdir.at(name).holds_run():
        images = ImageOptions(flags.min_pixels, flags.max_pixels, flags.split_images, flags.image_side)
        return load_trained(Workdir.at(name), images, compute, max_tokens=flags.max_tokens, **options)
    split = False if on_cpu and flags.split_images is None else flags.split_images
    pretrained = open_pretrained(
        name, ImageOptions(flags.min_pixels, flags.max_pixels, split, flags.image_side), compute
    )
    cap = FAMILIES[pretrained.config.family].cpu_max_tokens if on_cpu else None
    return JaxModel.load(pretrained, name, max_tokens=flags.max_tokens or cap, **options)
