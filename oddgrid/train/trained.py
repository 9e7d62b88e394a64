"""Opens a hub name, a model folder or a workdir as a model."""

from dataclasses import replace
from typing import Any

import jax

from oddgrid.distributed import hosts
from oddgrid.distributed.checkpoints import Checkpoints
from oddgrid.distributed.placement import has_accelerator
from oddgrid.io import terminal
from oddgrid.io.contents import CONTENTS
from oddgrid.io.errors import UserError
from oddgrid.io.paths import digest
from oddgrid.rollout import JaxModel
from oddgrid.rollout.jax_model import placement_for
from oddgrid.train.policy import load_weights
from oddgrid.train.run import open_base
from oddgrid.train.workdir import Workdir
from oddgrid.vlm import Compute, ImageOptions, Processor, open_pretrained
from oddgrid.vlm.flash import kernel_for
from oddgrid.vlm.model import FAMILIES
from oddgrid.vlm.unstacked import for_inference


def load_model(
    name: str, images: ImageOptions, dtype: str | None, *, is_capped: bool = True, **options: Any
) -> JaxModel:
    """With the defaults that suit this machine. `is_capped` keeps replies short on a CPU, for models that ramble."""
    on_cpu = not has_accelerator()
    compute = Compute(dtype or ("float32" if on_cpu else "bfloat16"), attention=kernel_for(jax.local_devices()))
    if Workdir.at(name).holds_run():
        return load_trained(Workdir.at(name), images, compute, **options)
    if on_cpu and images.split_images is None:
        images = replace(images, split_images=False)
    pretrained = open_pretrained(name, images, compute)
    if on_cpu and is_capped and not options.get("max_tokens"):
        options["max_tokens"] = FAMILIES[pretrained.config.family].cpu_max_tokens
    return JaxModel.load(pretrained, name, **options)


def load_processor(name: str) -> Processor:
    workdir = Workdir.at(name)
    return (
        open_base(workdir.settings(), workdir, Compute()) if workdir.holds_run() else open_pretrained(name)
    ).processor


def load_trained(workdir: Workdir, images: ImageOptions, compute: Compute, **options: Any) -> JaxModel:
    """The export of a finished run; else the newest checkpoint. `options` go to `JaxModel`."""
    if damage := hosts.on_lead(workdir.export_damage):
        terminal.warn(f"The export is not whole, so the newest checkpoint is read instead. {damage}")
    elif hosts.on_lead(workdir.holds_export):
        return JaxModel.load(open_pretrained(workdir.export, images, compute), str(workdir.root), **options)
    settings = workdir.settings()
    base = open_base(settings, workdir, compute, images)
    workdir.require_model(base.fingerprint())
    placement = placement_for(replace(base.config, compute=replace(compute, dtype="float32")))  # As the masters are.
    config, frozen, trainable = load_weights(base, settings, placement)
    like = {"trainable": placement.shapes(trainable)}
    del trainable
    if not (saved := Checkpoints(workdir.checkpoints).restore_newest(lambda _: like)):
        raise UserError(f"{workdir.root} has neither an export nor a checkpoint yet.")
    identity = {
        "name": str(workdir.root),
        "weights": f"step {saved.notes['step']} of {saved.notes['phase']}",
        CONTENTS: base.contents()
        | {"checkpoint": digest([saved.notes["checksums"], config.lora and config.lora.alpha])},
    }
    weights = frozen | saved.state.pop("trainable")
    del frozen
    for name, weight in weights.items():  # One at a time, so that each master is freed before the next is cast.
        own = {name: for_inference(name, weight, compute.dtype)}
        weights[name] = jax.device_put(own, placement.shardings(own))[name]
    return JaxModel(config, weights, base.processor, placement, identity=identity, **options)
