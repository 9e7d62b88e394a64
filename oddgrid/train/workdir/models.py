"""Opens a model by its name: a hub name, a model folder, `WORKDIR`, `WORKDIR@best` or `WORKDIR@STEP`."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from oddgrid.distributed import hosts
from oddgrid.distributed.checkpoints import Checkpoints
from oddgrid.distributed.inference import Replicas
from oddgrid.distributed.placement import has_accelerator
from oddgrid.io import files, terminal
from oddgrid.io.contents import CONTENTS
from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.io.paths import PathLike, digest
from oddgrid.rollout import JaxModel
from oddgrid.rollout.jax_model import placement_for
from oddgrid.train.policy.policy import load_weights
from oddgrid.train.settings import TINY, Settings
from oddgrid.train.workdir.folder import Workdir
from oddgrid.train.workdir.progress import MAIN, steps_taken
from oddgrid.vlm import VLM, Compute, ImageOptions, ModelConfig, Pretrained, Processor, open_pretrained
from oddgrid.vlm.flash import kernel_for
from oddgrid.vlm.model import FAMILIES, Weights
from oddgrid.vlm.processor import THINKING
from oddgrid.vlm.unstacked import for_inference

BEST = "best"


class _Restored(NamedTuple):
    base: Pretrained
    config: ModelConfig
    weights: Weights
    placement: Replicas
    notes: Json


@dataclass(frozen=True)
class Trained:
    """One model of a run."""

    workdir: Workdir
    which: str = ""  # "best", a step of the main phase, or empty for the newest.

    @classmethod
    def named(cls, name: PathLike | None) -> "Trained | None":
        """None unless the name is of a run."""
        if name and Workdir.at(name).holds_run():
            return cls(Workdir.at(name))
        folder, _, which = str(name or "").rpartition("@")
        if not folder or not Workdir.at(folder).holds_run():
            return None
        require(which.lower() == BEST or which.isdecimal(), f"{name}: after the @ comes best, or a step.")
        return cls(Workdir.at(folder), which.lower() if which.lower() == BEST else str(int(which)))

    @property
    def name(self) -> str:
        return f"{self.workdir.root}@{self.which}" if self.which else str(self.workdir.root)

    def exported(self) -> epath.Path | None:
        """The export that holds it, if there is a whole one."""
        if self.which == BEST:
            return None
        if self.which not in ("", str(self.workdir.steps_given()[-1])):
            earlier = self.workdir.root / f"export-step{self.which}"
            return earlier if (earlier / "config.json").exists() else None
        if damage := self.workdir.export_damage():
            terminal.warn(f"The export is not whole, so a checkpoint is read instead. {damage}")
        return self.workdir.export if self.workdir.holds_export() and not damage else None

    def restore(self, images: ImageOptions, compute: Compute) -> _Restored:
        """From a checkpoint, with its trained weights in float32."""
        is_best, numbers = hosts.on_lead(self._locate)
        settings = self.workdir.settings()
        base = open_base(settings, self.workdir, compute, images)
        self.workdir.require_model(base.fingerprint())
        placement = placement_for(replace(base.config, compute=replace(compute, dtype="float32")))
        config, frozen, trainable = load_weights(base, settings, placement)
        like = {"trainable": placement.shapes(trainable)}
        del trainable
        checkpoints = Checkpoints(self.workdir.best if is_best else self.workdir.checkpoints)
        saved = checkpoints.restore_newest(lambda _: like, among=numbers)
        assert saved is not None
        return _Restored(base, config, frozen | saved.state.pop("trainable"), placement, saved.notes)

    def _locate(self) -> tuple[bool, list[int]]:
        """Whether it is in the folder of the best weights, and the checkpoints there that would do."""
        root, latest, best = self.workdir.root, Checkpoints(self.workdir.checkpoints), Checkpoints(self.workdir.best)
        if not self.which:
            numbers = latest.numbers()
            require(numbers or best.numbers(), f"{root} has neither an export nor a checkpoint yet.")
            return not numbers, numbers or best.numbers()
        if self.which == BEST:
            require(best.numbers(), f"{root} keeps no best weights. They come from validation in the main phase.")
            return True, best.numbers()[:1]
        kept = {
            steps_taken(notes, self.workdir): (own is best, [number])
            for own in (best, latest)
            for number, notes in own.notes()
            if notes["phase"] == MAIN
        }
        if int(self.which) not in kept:
            steps = ", ".join(map(str, sorted(kept))) or "none"
            raise UserError(f"{root} has not kept step {self.which}. Of the main phase's steps it has {steps}.")
        return kept[int(self.which)]


def trained_settings(name: PathLike | None) -> Settings | None:
    """Those of the run, if the name is of one."""
    return trained.workdir.settings() if (trained := Trained.named(name)) else None


def base_name(settings: Settings, workdir: Workdir) -> PathLike:
    """Of the model that the run starts from."""
    name = settings.model.name
    return workdir.base if name == TINY or workdir.holds_base(name) else name


def pretrained_name(name: PathLike) -> PathLike:
    """A hub name or a model folder, whose model has the shapes of this one."""
    if not (trained := Trained.named(name)):
        return name
    if trained.workdir.holds_export():
        return trained.workdir.export
    return pretrained_name(base_name(trained.workdir.settings(), trained.workdir))


def open_base(settings: Settings, workdir: Workdir, compute: Compute, images: ImageOptions | None = None) -> Pretrained:
    """The model that the run starts from. What is set in `images` overrides the run's."""
    overrides = {key: value for key, value in vars(images or ImageOptions()).items() if value is not None}
    base = open_pretrained(base_name(settings, workdir), replace(settings.model.images, **overrides), compute)
    return base.thinking(THINKING[settings.model.thinking])


def open_teacher(settings: Settings, workdir: Workdir, student: Pretrained) -> Pretrained:
    """`objective.teacher`, which sees images and thinks as the student does."""
    name: PathLike = settings.objective.teacher
    if hosts.on_lead(workdir.holds_teacher):
        name = workdir.teacher
    elif Trained.named(name):  # That run may remove or replace its weights.
        export(name, workdir.teacher)
        name = workdir.teacher
    teacher = hosts.together(lambda: open_pretrained(name, settings.model.images, student.config.compute))
    require(
        teacher.processor.vocabulary == student.processor.vocabulary,
        f"objective.teacher={settings.objective.teacher} has another tokenizer than {settings.model.name}, so it "
        "cannot score that model's tokens.",
    )
    return teacher.thinking(THINKING[settings.model.thinking])


def load_model(
    name: str,
    images: ImageOptions,
    dtype: str | None,
    *,
    is_capped: bool = True,
    thinking: bool | None = None,
    **options: Any,
) -> JaxModel:
    """With the defaults that suit this machine. `is_capped` keeps replies short on a CPU, for models that ramble."""
    on_cpu = not has_accelerator()
    compute = Compute(dtype or ("float32" if on_cpu else "bfloat16"), attention=kernel_for(jax.local_devices()))
    if trained := Trained.named(name):
        return load_trained(trained, images, compute, thinking, **options)
    if on_cpu and images.split_images is None:
        images = replace(images, split_images=False)
    pretrained = open_pretrained(name, images, compute).thinking(thinking)
    if on_cpu and is_capped and not options.get("max_tokens"):
        options["max_tokens"] = FAMILIES[pretrained.config.family].cpu_max_tokens
    return JaxModel.load(pretrained, name, **options)


def load_processor(name: str) -> Processor:
    if trained := Trained.named(name):
        return open_base(trained.workdir.settings(), trained.workdir, Compute()).processor
    return open_pretrained(name).processor


def load_trained(
    trained: Trained, images: ImageOptions, compute: Compute, thinking: bool | None = None, **options: Any
) -> JaxModel:
    """`options` go to `JaxModel`."""
    if folder := hosts.on_lead(lambda: str(trained.exported() or "")):
        return JaxModel.load(open_pretrained(folder, images, compute).thinking(thinking), trained.name, **options)
    base, config, weights, placement, notes = trained.restore(images, compute)
    checkpoint = digest([notes["checksums"], config.lora and config.lora.alpha])
    step = f"step {steps_taken(notes, trained.workdir)} of {notes['phase']}"
    terminal.say(f"{trained.name} is {step}.", stderr=True)
    identity = {"name": trained.name, "weights": step, CONTENTS: base.contents() | {"checkpoint": checkpoint}}
    for name, weight in weights.items():  # One at a time, so that each master is freed before the next is cast.
        own = {name: for_inference(name, weight, compute.dtype)}
        weights[name] = jax.device_put(own, placement.shardings(own))[name]
    return JaxModel(config, weights, base.thinking(thinking).processor, placement, identity=identity, **options)


def export(name: PathLike, out: PathLike) -> None:
    """Writes `WORKDIR`, `WORKDIR@best` or `WORKDIR@STEP` as a folder that transformers loads. It may be unfinished."""
    if not (trained := Trained.named(name)):
        raise UserError(f"{name} is not a workdir.")
    hosts.on_lead(
        lambda: require(not files.visible_names(files.resolve(out)), f"{out} is not empty. Choose another folder.")
    )
    if folder := hosts.on_lead(lambda: str(trained.exported() or "")):
        hosts.on_lead(lambda: open_pretrained(folder).copy_to(out))
        return
    base, config, weights, _, notes = trained.restore(ImageOptions(), Compute())
    terminal.say(f"{trained.name} is step {steps_taken(notes, trained.workdir)} of {notes['phase']}.")
    hosts.on_lead(lambda: base.export(VLM.with_weights(config, jax.tree.map(np.asarray, weights)), out))
