"""`--model` and the flags that go with it."""

import argparse
import contextlib
import json
import os
from typing import TYPE_CHECKING

from oddgrid.cli.command import boolean, literal, positive
from oddgrid.io.errors import require

if TYPE_CHECKING:
    from oddgrid.rollout import Model

ACCELERATOR_MODEL = "Qwen/Qwen3-VL-8B-Instruct"
CPU_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        help=f"a hub name, a Hugging Face folder, WORKDIR[@best|@STEP] or openai:NAME "
        f"(default: {ACCELERATOR_MODEL} on an accelerator, else {CPU_MODEL})",
    )
    add("--batch_size", type=positive, help="the most replies that a device decodes at a time (default: what fits)")
    add(
        "--max_tokens",
        type=positive,
        help="the longest reply to any call, reasoning included (default: each call's own; 64 for SmolVLM on CPU)",
    )
    add("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on an accelerator, else float32")
    add("--thinking", choices=["on", "off"], help="for a chat template with that switch (default: the template's)")
    add("--min_pixels", type=positive, help="the least image area for Qwen")
    add("--max_pixels", type=positive, help="the largest image area for Qwen, InternVL or an endpoint")
    add(
        "--split_images",
        type=boolean,
        nargs="?",
        const=True,
        help="SmolVLM's tiling (default: the checkpoint's; off on CPU)",
    )
    add("--image_side", type=positive, metavar="PX", help="of SmolVLM's tiles (default: the checkpoint's)")
    add("--keep_features", action="store_true", help="keep the vision encoder's output on disk, for later commands")
    add = parser.add_argument_group("endpoint, for --model=openai:NAME").add_argument
    add("--base_url", help="such as http://localhost:8000/v1")
    add(
        "--api_key_env",
        metavar="NAME",
        help="the variable that holds the key (default: OPENAI_API_KEY, for OpenAI or for OPENAI_BASE_URL alone)",
    )
    add("--concurrency", type=positive, default=8, help="calls in flight (default: 8)")
    add("--timeout", type=_seconds, default=300, help="seconds for a whole reply (default: 300)")
    add("--attempts", type=positive, default=5, help="before a call is recorded as failed (default: 5)")
    add("--image_format", choices=["png", "jpeg"], default="png", help="in which images are sent (default: png)")
    add("--boxes_in_pixels", action="store_true", help="the model writes coordinates in pixels, as Qwen2.5-VL does")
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


def open_model(flags: argparse.Namespace, *, raise_limits: bool = True) -> "Model":
    """Without `raise_limits`, each call keeps its own limit on tokens, which the caller has capped."""
    is_endpoint = (flags.model or "").startswith("openai:")
    require(is_endpoint == bool(flags.base_url), "--model=openai:NAME and --base_url go together.")
    return _open_endpoint(flags, raise_limits) if is_endpoint else _open_jax_model(flags, raise_limits)


def takes_tools(flags: argparse.Namespace) -> bool:
    """Whether the model's chat template has a place for tools. An endpoint is assumed to have one."""
    from oddgrid.train.workdir.models import load_processor

    return (flags.model or "").startswith("openai:") or load_processor(_local_name(flags)).takes_tools


def _local_name(flags: argparse.Namespace) -> str:
    from oddgrid.distributed.placement import has_accelerator

    return flags.model or (ACCELERATOR_MODEL if has_accelerator() else CPU_MODEL)


def _open_endpoint(flags: argparse.Namespace, raise_limits: bool) -> "Model":
    from oddgrid.rollout import EndpointModel
    from oddgrid.rollout.secrets import is_openai_key_for

    passed = ("concurrency", "timeout", "attempts", "max_pixels", "image_format", "boxes_in_pixels")
    variable = flags.api_key_env or ("OPENAI_API_KEY" if is_openai_key_for(flags.base_url) else "")
    name, key = flags.model.removeprefix("openai:"), os.environ.get(variable)
    extra_body = dict(flags.extra_body or {})
    if flags.thinking is not None:  # As vLLM and SGLang take it.
        given = extra_body.get("chat_template_kwargs") or {}
        extra_body["chat_template_kwargs"] = given | {"enable_thinking": flags.thinking == "on"}
    return EndpointModel(
        name,
        flags.base_url,
        key,
        max_tokens=flags.max_tokens if raise_limits else None,
        extra_body=extra_body or None,
        **{option: getattr(flags, option) for option in passed},
    )


def _open_jax_model(flags: argparse.Namespace, raise_limits: bool) -> "Model":
    from oddgrid.train.workdir.models import load_model
    from oddgrid.vlm import ImageOptions

    return load_model(
        _local_name(flags),
        ImageOptions(flags.min_pixels, flags.max_pixels, flags.split_images, flags.image_side),
        flags.dtype,
        thinking=flags.thinking and flags.thinking == "on",
        batch_size=flags.batch_size,
        keep_features=flags.keep_features,
        max_tokens=flags.max_tokens,
        raise_limits=raise_limits and bool(flags.max_tokens),
    )
