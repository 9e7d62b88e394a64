"""Opens a workdir as a model."""

from typing import Any

from oddgrid.evaluation import JaxModel
from oddgrid.evaluation.jax_model import placement_for
from oddgrid.grpo.policy import load_policy
from oddgrid.grpo.run import open_base
from oddgrid.grpo.workdir import Workdir
from oddgrid.runtime import hosts
from oddgrid.runtime.checkpoints import Checkpoints
from oddgrid.runtime.errors import UserError
from oddgrid.vlm import Compute, ImageOptions, open_pretrained


def load_trained(workdir: Workdir, images: ImageOptions, compute: Compute, **options: Any) -> JaxModel:
    """The export of a finished run; else the newest checkpoint. `options` go to `JaxModel`."""
    if hosts.on_lead(workdir.holds_export):
        return JaxModel.load(open_pretrained(workdir.export, images, compute), str(workdir.root), **options)
    settings = workdir.settings()
    base = open_base(settings, workdir, compute, images)
    workdir.check_inputs({"model": base.fingerprint()})
    policy, trainable = load_policy(base, settings, placement_for(base.config, "float32"))
    like = {"trainable": policy.placement.shapes(trainable)}
    del trainable
    if not (saved := Checkpoints(workdir.checkpoints).restore_newest(lambda _: like)):
        raise UserError(f"{workdir.root} has neither an export nor a checkpoint yet.")
    identity = {"name": str(workdir.root), "weights": f"step {saved.notes['step']} of {saved.notes['phase']}"}
    weights = policy.frozen | saved.state["trainable"]
    return JaxModel(policy.config, weights, policy.processor, policy.placement, identity=identity, **options)
