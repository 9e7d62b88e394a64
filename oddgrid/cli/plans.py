"""`--plan`, for training and for evaluation."""

import argparse
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from oddgrid.cli.models import ACCELERATOR_MODEL
from oddgrid.io import terminal
from oddgrid.io.errors import require

if TYPE_CHECKING:
    from oddgrid.distributed.chips import Machine
    from oddgrid.planning.estimate import Estimate
    from oddgrid.planning.programs import Plan
    from oddgrid.train import Settings

_REPLY_TOKENS = 1024  # The longest that a shipped benchmark or agent asks for.


def add_plan_flags(add: Callable[..., object], parser: argparse.ArgumentParser) -> None:
    """`add` takes `--plan`, which may exclude other flags."""
    add(
        "--plan", metavar="MACHINE", help="only compile for it, and say what fits: h100, 8xh100, a100, l4, 24gb, v5e-16"
    )
    parser.add_argument("--estimate_only", action="store_true", help="with --plan, stop before compiling")


def leave_accelerators_alone(flags: argparse.Namespace) -> None:
    """Call it before JAX starts."""
    os.environ["JAX_PLATFORMS"], flags.num_hosts = "cpu", 1
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Only the device itself could read such entries back.


def show_training_plan(settings: "Settings", flags: argparse.Namespace) -> None:
    from oddgrid.distributed.chips import Machine
    from oddgrid.planning.estimate import estimate_training
    from oddgrid.planning.training import plan_training

    machine = Machine.named(flags.plan)
    estimate = estimate_training(settings, machine)
    _show(estimate, machine, flags, lambda devices, chip: plan_training(settings, devices, machine.name, chip))


def show_evaluation_plan(flags: argparse.Namespace) -> None:
    from oddgrid.distributed.chips import Machine
    from oddgrid.planning.estimate import estimate_evaluation, planned_config
    from oddgrid.planning.evaluation import largest_prompt, plan_evaluation
    from oddgrid.vlm import Compute, ImageOptions
    from oddgrid.vlm.flash import kernel_for

    name, machine = flags.model or ACCELERATOR_MODEL, Machine.named(flags.plan)
    require(not (name.startswith("openai:") or flags.predictions), "--plan is for a model that runs in JAX.")
    config = planned_config(name, flags.image_side, Compute(flags.dtype or "bfloat16"))
    images = ImageOptions(flags.min_pixels, flags.max_pixels, flags.split_images, flags.image_side)
    prompt = largest_prompt(name, config, images)
    max_tokens = flags.max_tokens or _REPLY_TOKENS

    def plan(devices: Sequence[Any], chip: Any) -> "Plan":
        compute = dataclasses.replace(config.compute, attention=kernel_for(devices))
        on_host, title = devices[: machine.host_devices], f"{name} on {machine.name}"
        return plan_evaluation(title, dataclasses.replace(config, compute=compute), prompt, max_tokens, on_host, chip)

    _show(estimate_evaluation(name, config, prompt, max_tokens, machine), machine, flags, plan)


def _show(
    estimate: "Estimate", machine: "Machine", flags: argparse.Namespace, plan: Callable[[Sequence[Any], Any], "Plan"]
) -> None:
    """What is too large by the estimate is not compiled, since no engine could be sized for it."""
    from oddgrid.distributed.topologies import described_devices

    terminal.show(estimate.table())
    require(estimate.fits, f"By this estimate, it does not fit {machine.name}. {estimate.remedy}")
    if machine.chip and not flags.estimate_only:
        compiled = plan(described_devices(machine), machine.chip)
        terminal.show(compiled.table())
        require(compiled.fits, f"It does not fit {machine.name}. {estimate.remedy}")
