"""Gathers what a run needs, with the quick checks first and the long work last."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from oddgrid.distributed import chips, hosts
from oddgrid.distributed.placement import STRATEGIES, Strategy
from oddgrid.envs.env import Env, create_env, lacks, load_data, most_turns
from oddgrid.envs.examples import TaskData
from oddgrid.io import files, registry, sources, store
from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.io.paths import PathLike, digest, is_remote
from oddgrid.train.batching.buckets import choose_buckets, measure
from oddgrid.train.batching.listed import ListedReplies
from oddgrid.train.batching.trees import BatchSplit
from oddgrid.train.policy.budget import Budget
from oddgrid.train.policy.policy import Policy, load_weights
from oddgrid.train.settings import TINY, Settings
from oddgrid.train.step import check_loss
from oddgrid.train.teacher import Teacher, room_for_teacher
from oddgrid.train.validation import Validator
from oddgrid.train.workdir.folder import Workdir
from oddgrid.train.workdir.inputs import Digests, admit_inputs, data_fingerprint
from oddgrid.train.workdir.migration import split_as_begun
from oddgrid.train.workdir.models import Trained, base_name, export, open_base, open_teacher, pretrained_name
from oddgrid.vlm import Bucket, ModelConfig, Pretrained, create_tiny
from oddgrid.vlm.messages import transcript
from oddgrid.vlm.model import Weights
from oddgrid.vlm.pretrained import peek_config

_TILE_BYTES = 2**30


@dataclass(frozen=True)
class Run:
    """All that stays the same from the first step to the last."""

    settings: Settings
    base: Pretrained
    policy: Policy
    env: Env
    data: TaskData
    sizes: Sequence[Bucket]  # Of the training examples.
    steps_given: Sequence[int]  # Each value that `grpo.steps` has had, in turn.
    validate: Validator
    workdir: Workdir
    teacher: Teacher | None


def batch_splits(settings: Settings, devices: int) -> tuple[BatchSplit, BatchSplit]:
    """For the warm-up and for the main phase."""
    grpo, micro_batch = settings.grpo, settings.parallel.micro_batch
    split = BatchSplit.of("grpo.prompts", grpo.prompts, grpo.updates, devices, micro_batch)
    if not settings.warmup.steps:
        return split, split
    return BatchSplit.of("warmup.prompts", settings.warmup.prompts, 1, devices, micro_batch), split


@dataclass(frozen=True)
class Inputs:
    env: Env
    data: TaskData
    base: Pretrained
    teacher: Pretrained | None  # If the config names one.
    sizes: list[Bucket]
    validation_sizes: list[Bucket]


def gather_inputs(settings: Settings, workdir: Workdir) -> Inputs:
    """Fetches the model, builds the data and checks that they go together. No weight is loaded."""
    name, compute = settings.model.name, settings.model.compute(jax.local_devices())
    env = hosts.together(lambda: create_env(settings.task))
    hosts.together(lambda: check_loss(settings))
    require(
        not settings.objective.algorithm().has_teacher or settings.objective.teacher or not lacks(env, "hint"),
        f"{settings.objective.name} needs a teacher. Name a model as objective.teacher, or give the task a hint: its "
        "method hint(example), or for your own data the column task.hint.",
    )
    is_copied = hosts.on_lead(lambda: _needs_copy(name, workdir))
    base = None if name == TINY or is_copied else hosts.together(lambda: open_base(settings, workdir, compute))
    hosts.on_lead(lambda: workdir.claim(name, settings.objective.teacher))
    if is_copied:
        export(name, workdir.base)
    data = hosts.together(lambda: load_data(env))
    begun_with = hosts.on_lead(lambda: workdir.inputs()["data"] if workdir.holds_run() else None)
    data = split_as_begun(data, begun_with, data_fingerprint)
    require(data.train and data.validation, "The task needs at least one training and one validation example.")
    if base is None:
        hosts.on_lead(lambda: None if is_copied else _create_base(settings, workdir, data))
        base = open_base(settings, workdir, compute)
    for own in [settings.for_warmup(), settings] if settings.warmup.steps else [settings]:
        ListedReplies(own.objective.algorithm(), env, base.processor, own).check(data.train)
    limit = settings.grpo.max_prompt_tokens
    sizes = (measure(part, base.processor, limit) for part in (data.train, data.validation))
    teacher = open_teacher(settings, workdir, base) if settings.objective.teacher else None
    return Inputs(env, data, base, teacher, *sizes)


def _needs_copy(name: str, workdir: Workdir) -> bool:
    """Whether a new run starts from another's weights. That one may remove or replace them, so it needs a copy."""
    return bool(Trained.named(name)) and not (workdir.holds_run() or workdir.holds_base(name))


def prepare(config: Any, workdir: PathLike) -> None:
    """Does the downloading and building that a run starts with. A workdir in a bucket gets a copy of the model."""
    folder = Workdir.at(workdir)
    settings = folder.admit(config)
    with files.exclusive(folder.root):
        inputs = gather_inputs(settings, folder)
        if is_remote(folder.root) and not folder.holds_base(settings.model.name):
            inputs.base.copy_to(folder.base)
        if is_remote(folder.root) and inputs.teacher and not folder.holds_teacher():
            inputs.teacher.copy_to(folder.teacher)


def assemble(settings: Settings, workdir: Workdir, *, accept_changes: bool = False) -> tuple[Run, Weights]:
    """The run, and the first values of its trainable weights."""
    batch_splits(settings, jax.device_count())
    # From the config alone, so that a model that cannot fit is refused before it is fetched.
    config = None if settings.model.name == TINY else peek_config(pretrained_name(base_name(settings, workdir)))
    teacher_name = workdir.teacher if workdir.holds_teacher() else settings.objective.teacher
    placement = _place(settings, config, peek_config(pretrained_name(teacher_name)) if teacher_name else None)
    inputs = gather_inputs(settings, workdir)
    base, data = inputs.base, inputs.data
    fingerprints = {"model": base.fingerprint(), "data": data_fingerprint(data)}
    code = sources.digests(registry.place_named("task", settings.task["name"]), *settings.objective.places)
    code |= {"the teacher": digest(inputs.teacher.contents())} if inputs.teacher else {}
    digests = Digests.of(base.contents(), code, data)
    _require_alike(fingerprints | {"config": digest(settings.to_config()), "code": digest(digests.contents)})
    config, frozen, trainable = load_weights(base, settings, placement)
    if settings.model.training("encoder") == "frozen":
        base.processor.remember_tiles(_TILE_BYTES)
    buckets = choose_buckets(inputs.sizes, settings.parallel.buckets)
    policy = Policy(config, base.processor, frozen, placement, settings, buckets, most_turns(settings.task))
    hosts.on_lead(lambda: workdir.begin(settings, fingerprints))
    hosts.on_lead(lambda: admit_inputs(workdir, fingerprints, digests, accept_changes=accept_changes))
    given = [*hosts.on_lead(workdir.steps_given), settings.grpo.steps]
    validate = Validator(data.validation, inputs.validation_sizes, policy, inputs.env, settings.parallel)
    has_teacher = settings.objective.algorithm().has_teacher
    teacher = Teacher(settings, inputs.env, policy, inputs.teacher) if has_teacher else None
    return Run(settings, base, policy, inputs.env, data, inputs.sizes, given, validate, workdir, teacher), trainable


def _create_base(settings: Settings, workdir: Workdir, data: TaskData) -> None:
    if not workdir.holds_run():
        store.remove_folder(workdir.base)
        texts = (text for example in data.train for text in (transcript(example.prompt), example.target))
        with files.staged_folder(workdir.base, last="config.json") as folder:
            create_tiny(folder, [*texts, *data.texts], settings.model.tiny, settings.seed)


def _place(settings: Settings, config: ModelConfig | None, teacher: ModelConfig | None) -> Strategy:
    """A new tiny model has no config yet, and fits anywhere."""
    if config is None:
        return STRATEGIES[settings.parallel.strategy.replace("auto", "pmap")](jax.devices())
    limit = chips.memory(jax.local_devices()[0])
    budget = Budget(config, settings, jax.device_count(), jax.local_device_count(), limit)
    placement, needed = STRATEGIES[budget.strategy](jax.devices()), budget.state
    if limit and needed > limit:
        raise UserError(
            f"By {placement.describe()}, {settings.model.name} needs {needed / 1e9:.1f} GB on each device before "
            f"activations, and these have {limit / 1e9:.1f} GB. Shard it over more devices, or set "
            "model.lora_rank."
        )
    if teacher:
        room_for_teacher(teacher, budget)
    return placement


def _require_alike(fingerprints: Json) -> None:
    lead, *others = hosts.gather(fingerprints)
    for host, own in enumerate(others, 1):
        unlike = [name for name in lead if own[name] != lead[name]]
        require(
            not unlike,
            f"Host {host} has another {' and '.join(unlike)} than host 0. Run the same command on all hosts.",
        )
