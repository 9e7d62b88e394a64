"""Opens a workdir as a model."""

import contextlib
from typing import Any

from oddgrid.evaluation import JaxModel
from oddgrid.grpo.policy import load_policy
from oddgrid.grpo.run import open_base
from oddgrid.grpo.workdir import Workdir
from oddgrid.runtime.checkpoints import Checkpoints
from oddgrid.runtime.errors import UserError
from oddgrid.runtime.placement import DataParallel
from oddgrid.vlm import Compute, ImageOptions, open_pretrained


def load_trained(workdir: Workdir, images: ImageOptions, compute: Compute, **options: Any) -> JaxModel:
    """The export of a finished run; else the newest checkpoint. `options` go to `JaxModel`."""
    if workdir.export.exists():
        return JaxModel.load(open_pretrained(workdir.export, images, compute), str(workdir.root), **options)
    if not any(workdir.checkpoints.glob("*[0-9]")):
        raise UserError(f"{workdir.root} has neither an export nor a checkpoint yet.")
    settings = workdir.settings()
    base = open_base(settings, workdir, images, compute)
    workdir.check_inputs({"model": base.fingerprint()})
    policy, trainable = load_policy(base, settings.model, settings.seed, DataParallel())
    with contextlib.closing(Checkpoints(workdir.checkpoints, read_only=True)) as checkpoints:
        saved = checkpoints.latest()
        assert saved is not None
        weights = policy.frozen | checkpoints.restore(saved, {"trainable": trainable})["trainable"]
    identity = {"name": str(workdir.root), "weights": f"step {saved.notes['step']} of {saved.notes['phase']}"}
    return JaxModel(policy.config, weights, policy.processor, policy.placement, identity=identity, **options)
