"""Gathers what a run needs, with the quick checks first and the long work last."""

import inspect
from dataclasses import dataclass, replace

from oddgrid.grpo.batching import Batcher, Split, measure
from oddgrid.grpo.policy import Policy, load_policy, state_bytes
from oddgrid.grpo.settings import TINY, Settings
from oddgrid.grpo.step import Judge
from oddgrid.grpo.task import Task, TaskData
from oddgrid.grpo.validation import Validator
from oddgrid.grpo.workdir import Workdir
from oddgrid.runtime import registry
from oddgrid.runtime.errors import UserError, require, unknown
from oddgrid.runtime.files import Json, digest
from oddgrid.runtime.placement import DataParallel
from oddgrid.vlm import Compute, ImageOptions, ModelConfig, Pretrained, create_tiny, open_pretrained
from oddgrid.vlm.model import Weights
from oddgrid.vlm.pretrained import peek_config


@dataclass(frozen=True)
class Run:
    """All that stays the same from the first step to the last."""

    settings: Settings
    base: Pretrained
    policy: Policy
    description: str
    batcher: Batcher
    warmup_split: Split
    grpo_split: Split
    judge: Judge
    validate: Validator


def create_task(options: Json) -> Task:
    options = dict(options)
    factory = registry.find("task", options.pop("name"))
    parameters = inspect.signature(factory).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in options.keys() - parameters.keys():
            raise unknown("config key", f"task.{key}", [f"task.{known}" for known in parameters])
    return factory(**options)


def batch_splits(settings: Settings, devices: int) -> tuple[Split, Split]:
    """For the warm-up and for GRPO."""
    grpo, micro_batch = settings.grpo, settings.parallel.micro_batch
    split = Split.of("grpo.prompts", grpo.prompts, grpo.updates, devices, micro_batch)
    if not settings.warmup.steps:
        return split, split
    return Split.of("warmup.prompts", settings.warmup.prompts, 1, devices, micro_batch), split


def open_base(
    settings: Settings, workdir: Workdir, images: ImageOptions | None = None, compute: Compute | None = None
) -> Pretrained:
    """The model that the run starts from. What is set in `images` and `compute` overrides the run's."""
    model = settings.model
    overrides = {key: value for key, value in vars(images or ImageOptions()).items() if value is not None}
    name = workdir.base if model.name == TINY else model.name
    return open_pretrained(name, replace(model.images, **overrides), compute or model.compute)


def assemble(settings: Settings, workdir: Workdir, placement: DataParallel) -> tuple[Run, Weights]:
    """The run, and the first values of its trainable weights."""
    splits = batch_splits(settings, len(placement.devices))
    if settings.model.name != TINY:
        _check_memory(peek_config(settings.model.name), settings, placement)
    task = create_task(settings.task)
    base = None if settings.model.name == TINY else open_base(settings, workdir)
    data = task.load()
    require(data.train and data.validation, "The task needs at least one training and one validation example.")
    if base is None:
        if not workdir.holds_run():
            texts = (text for example in data.train for text in (example.prompt, example.target))
            create_tiny(workdir.claim_base(), texts, settings.model.tiny, settings.seed)
        base = open_base(settings, workdir)

    sizes, validation_sizes = (
        measure(part, base.processor, settings.grpo.max_prompt_tokens) for part in (data.train, data.validation)
    )
    if settings.warmup.steps:
        _check_targets(data, base, settings.grpo.max_reply_tokens)
    policy, trainable = load_policy(base, settings.model, settings.seed, placement)
    workdir.begin(settings, {"model": base.fingerprint(), "data": _fingerprint(data)})
    judge = Judge(task)
    batcher = Batcher(data.train, sizes, settings.parallel.buckets, policy.processor, policy.config)
    validate = Validator(data.validation, validation_sizes, policy, settings, judge)
    return Run(settings, base, policy, data.description, batcher, *splits, judge, validate), trainable


def _check_memory(config: ModelConfig, settings: Settings, placement: DataParallel) -> None:
    needed, limit = state_bytes(config, settings), placement.memory_limit()
    if limit and needed > limit:
        raise UserError(
            f"Training {settings.model.name} needs {needed / 1e9:.1f} GB on each device before activations, and "
            f"these have {limit / 1e9:.1f} GB. Train adapters instead, with --config.model.lora_rank=16."
        )


def _check_targets(data: TaskData, base: Pretrained, limit: int) -> None:
    for target, name in {example.target: example.id for example in data.train}.items():
        length = len(base.processor.encode_reply(target))
        require(
            length <= limit,
            f"The target of example {name!r} has {length} tokens, more than grpo.max_reply_tokens ({limit}).",
        )


def _fingerprint(data: TaskData) -> str:
    return digest([data.identity, [(e.id, e.target, e.image_sizes) for e in [*data.train, *data.validation]]])
