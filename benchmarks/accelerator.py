"""Checks this machine's flash kernel against plain attention, and times GRPO steps at Qwen3-VL-2B's size.

    python benchmarks/accelerator.py --out=runs/accelerator

The weights are random and the images are noise, so nothing is downloaded. The folder gets figures.json and a profile
of one step. The exit status is 1 if the kernel is wrong. On a card of under 80 GB, add --lora_rank=32.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from our_step import LARGE_SETTINGS, random_large, time_step
from PIL import Image

from oddgrid.distributed import process
from oddgrid.io import files
from oddgrid.train import Settings
from oddgrid.vlm.attention import self_attention
from oddgrid.vlm.flash import flash_attention, kernel_for

_QUESTION = "One icon in this grid differs from the others. Give its row and its column."
_LENGTH = 1536
_TOLERANCE = 0.02  # Of a result's norm. bfloat16 rounds each value by up to 0.4%.


def kernel_errors(kernel: str) -> dict[str, float]:
    """For each use of attention, the largest relative error of its result and its three gradients."""
    images = np.searchsorted([1000, 1200], np.arange(_LENGTH), side="right")[None]
    uses: dict[str, tuple[int, int, dict[str, Any]]] = {
        "vision encoder": (16, 64, {"causal": False, "segments": images}),
        "decoder": (8, 128, {"causal": True, "segments": None}),
    }
    return {name: _error(kernel, *use) for name, use in uses.items()}


def _error(kernel: str, key_heads: int, width: int, options: dict[str, Any]) -> float:
    q, cotangent = jax.random.normal(jax.random.key(0), (2, 1, _LENGTH, 16, width), jnp.bfloat16)
    k, v = jax.random.normal(jax.random.key(1), (2, 1, _LENGTH, key_heads, width), jnp.bfloat16)
    if flash_attention(q, k, v, **options, kernel=kernel) is None:
        sys.exit(f"The {kernel} kernel refuses {key_heads} key heads of width {width}.")

    def results(kernel: str, dtype: Any) -> list[np.ndarray]:
        attend: Callable[..., jax.Array] = jax.jit(lambda *qkv: self_attention(*qkv, **options, kernel=kernel))
        out, back = jax.vjp(attend, *(x.astype(dtype) for x in (q, k, v)))
        return [np.asarray(x, np.float32) for x in (out, *back(cotangent.astype(out.dtype)))]

    with jax.default_matmul_precision("highest"):
        expected = results("plain", jnp.float32)
    pairs = zip(results(kernel, jnp.bfloat16), expected, strict=True)
    return float(np.max([np.linalg.norm(found - true) / np.linalg.norm(true) for found, true in pairs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    add("--prompts", type=int, default=16, help="for each device, in a step")
    add("--micro_batch", type=int, default=4, help="prompts on a device at a time")
    add("--replies", type=int, default=3, help="to each prompt")
    add("--tokens", type=int, default=16, help="in every reply")
    add("--side", type=int, default=768, help="of the images, in pixels")
    add("--steps", type=int, default=3, help="timed, after one that compiles")
    add("--lora_rank", type=int, default=0, help="0 trains all weights")
    add("--layers", type=int, help="fewer layers in the vision encoder and the decoder, to try it on a CPU")
    add("--peak_tflops", type=float, help="of one device by its data sheet; by default a GPU's is measured")
    flags = parser.parse_args()
    if flags.out.exists():
        parser.error(f"{flags.out} exists")
    process.configure()
    flags.out.mkdir(parents=True)

    kernel, count = kernel_for(jax.default_backend()), flags.prompts * jax.device_count()
    errors = {} if kernel == "plain" else kernel_errors(kernel)
    figures: dict[str, Any] = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    figures |= {"flags": vars(flags) | {"out": str(flags.out)}, "kernel": kernel, "kernel_errors": errors}
    files.write_json(flags.out / "figures.json", figures)  # Kept, should the step fail.
    if not all(error <= _TOLERANCE for error in errors.values()):
        sys.exit(f"The {kernel} kernel differs from plain attention: {errors}")

    settings = Settings.from_config(
        {
            "model": LARGE_SETTINGS | {"lora_rank": flags.lora_rank, "min_pixels": 32 * 32},
            "grpo": {"prompts": count, "replies": flags.replies, "updates": 1, "max_reply_tokens": flags.tokens},
            "parallel": {"micro_batch": flags.micro_batch},
        }
    )
    noise = np.random.default_rng(0).integers(0, 256, (count, flags.side, flags.side, 3), np.uint8)
    prompts = [(_QUESTION, Image.fromarray(pixels)) for pixels in noise]
    base = random_large(settings, [_QUESTION], flags.layers)
    step = time_step(base, settings, prompts, flags.steps, str(flags.out / "profile"))
    peak = flags.peak_tflops * 1e12 * jax.device_count() if flags.peak_tflops else step["peak_rate"]
    files.write_json(
        flags.out / "figures.json", figures | {"mfu": step["flops"] / step["seconds"] / peak, "step": step}
    )
    print((flags.out / "figures.json").read_text())


if __name__ == "__main__":
    main()
