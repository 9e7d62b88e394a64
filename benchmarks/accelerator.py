"""Checks this machine's attention kernels against plain attention, and times GRPO steps at Qwen3-VL-2B's size.

    python benchmarks/accelerator.py --out=runs/accelerator
    python benchmarks/accelerator.py --out=runs/accelerator-long --prompts=64 --tokens=500

The weights are random and the images are noise, so nothing is downloaded. The folder gets figures.json and a profile
of one step. The exit status is 1 if a kernel is wrong. On a card of under 80 GB, add --lora_rank=32.
"""

import argparse
import functools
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
from oddgrid.vlm.attention import self_attention, tree_attention
from oddgrid.vlm.flash import flash_attention, kernel_for
from oddgrid.vlm.paged import paged_attention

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
    errors = {name: _error(kernel, *use) for name, use in uses.items()}
    return errors | {"nodes": _node_error(kernel), "decoding": _decoding_error(kernel)}


def _error(kernel: str, key_heads: int, width: int, options: dict[str, Any]) -> float:
    q, k, v = qkv = _heads(key_heads, width)
    if flash_attention(q, k, v, **options, kernel=kernel) is None:
        sys.exit(f"The {kernel} kernel refuses {key_heads} key heads of width {width}.")
    return _largest_error(functools.partial(self_attention, **options), kernel, qkv)


def _node_error(kernel: str) -> float:
    """Three replies of 256 tokens, after a prompt with some padding."""
    visible, ends = jnp.arange(_LENGTH - 768)[None] < 700, jnp.arange(768)[None] // 256 * 256 + 256

    def attend(*qkv: jax.Array, kernel: str) -> jax.Array:
        return tree_attention(qkv[0], qkv[1], qkv[2], visible, ends, kernel)[:, -768:]

    return _largest_error(attend, kernel, _heads(8, 128))


def _decoding_error(kernel: str) -> float:
    q = jax.random.normal(jax.random.key(0), (16, 16, 128), jnp.bfloat16)
    k, v = jax.random.normal(jax.random.key(1), (2, 8, 100, 64, 128), jnp.bfloat16)
    tables, lengths = jax.random.randint(jax.random.key(2), (16, 64), 0, 100), 1 + 250 * jnp.arange(16)
    expected = paged_attention(
        q.astype(jnp.float32), k.astype(jnp.float32), v.astype(jnp.float32), tables, lengths, "plain"
    )
    return _relative(paged_attention(q, k, v, tables, lengths, kernel), expected)


def _heads(key_heads: int, width: int) -> list[jax.Array]:
    keys, counts = jax.random.split(jax.random.key(0), 3), (16, key_heads, key_heads)
    return [jax.random.normal(key, (1, _LENGTH, n, width), jnp.bfloat16) for key, n in zip(keys, counts, strict=True)]


def _largest_error(attend: Callable[..., jax.Array], kernel: str, qkv: list[jax.Array]) -> float:
    def results(kernel: str, dtype: Any) -> list[jax.Array]:
        out, back = jax.vjp(jax.jit(functools.partial(attend, kernel=kernel)), *(x.astype(dtype) for x in qkv))
        return [out, *back(jax.random.normal(jax.random.key(1), out.shape, jnp.bfloat16).astype(out.dtype))]

    return float(np.max(list(map(_relative, results(kernel, jnp.bfloat16), results("plain", jnp.float32)))))


def _relative(found: jax.Array, true: jax.Array) -> float:
    return float(jnp.linalg.norm(found.astype(jnp.float32) - true) / jnp.linalg.norm(true))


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
    add("--bandwidth_gb", type=float, help="a second, of one device by its data sheet, for decoding's share of it")
    flags = parser.parse_args()
    if flags.out.exists():
        parser.error(f"{flags.out} exists")
    process.configure()
    flags.out.mkdir(parents=True)

    kernel, count = kernel_for(jax.local_devices()), flags.prompts * jax.device_count()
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
    figures["mfu"] = step["flops"] / step["seconds"] / peak
    if flags.bandwidth_gb:  # Prefill and rewards are in this time too, so the share is a lower bound.
        figures["share_of_bandwidth"] = step["decoding_bytes"] / step["sample_seconds"] / (flags.bandwidth_gb * 1e9)
    files.write_json(flags.out / "figures.json", figures | {"step": step})
    print((flags.out / "figures.json").read_text())


if __name__ == "__main__":
    main()
