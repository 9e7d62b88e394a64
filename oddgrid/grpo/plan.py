"""Compiles a step's programs for a TPU slice that is not there, and says what they would need."""

import dataclasses
import functools
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from oddgrid.grpo.batching import decoded_together
from oddgrid.grpo.optimizer import grpo_optimizer
from oddgrid.grpo.policy import cast_program, is_trainable, sampler_kind, state_bytes, weight_shapes
from oddgrid.grpo.programs import Learning, Rollout, Sampling
from oddgrid.grpo.run import batch_splits
from oddgrid.grpo.settings import TINY, Settings
from oddgrid.grpo.speed import step_flops
from oddgrid.runtime import chips, terminal
from oddgrid.runtime.errors import require
from oddgrid.runtime.placement import Kind, Placement, Program, choose_placement
from oddgrid.runtime.threads import cores, map_ahead
from oddgrid.vlm import Bucket, ModelConfig, Prompt, PromptBatch, Replies, collate
from oddgrid.vlm.catalogue import known_config
from oddgrid.vlm.pretrained import peek_config

# The data is not read, so a prompt is taken to have at most this much text beside its image.
_TEXT_TOKENS = 256
_SHORTEST_REPLY = 8
_GRADIENT = "update: gradient"


@dataclass(frozen=True)
class Need:
    """Of one chip, while one program runs."""

    held: int  # The state and whatever else is alive, the program's arguments included.
    own: int | None  # Its temporaries, results and code. None if the compiler ran out of memory.
    kernels: int = 0  # Calls of flash attention.

    def fits(self, limit: int) -> bool:
        return self.own is not None and self.held + self.own <= limit


@dataclass(frozen=True)
class Plan:
    title: str
    limit: int
    needs: dict[str, Need]
    flops: tuple[float, float]  # A step's, with the smallest and with the largest prompts and replies.
    least_seconds: float
    micro_batch: int  # The largest that fits; 0 if none does.
    notes: list[str]

    @property
    def fits(self) -> bool:
        return all(need.fits(self.limit) for need in self.needs.values())

    def table(self) -> terminal.Table:
        def cells(need: Need) -> list[str]:
            sizes = [need.held] if need.own is None else [need.held, need.own, need.held + need.own]
            gigabytes = [*(f"{size / 1e9:.2f}" for size in sizes), "too much", "too much"][:3]
            return [*gigabytes, "yes" if need.fits(self.limit) else "NO", str(need.kernels)]

        notes = [
            *self.notes,
            f"A chip has {self.limit / 1e9:.2f} GB, so this config {'fits' if self.fits else 'does not fit'}.",
            f"The largest parallel.micro_batch that fits is {self.micro_batch}, judged by the gradient's memory."
            if self.micro_batch
            else "No parallel.micro_batch was found to fit. Try a lower one, or a lower parallel.sample_batch.",
            "A step takes {:.3g} to {:.3g} FLOPs, from the smallest prompts and replies to the largest.".format(
                *self.flops
            ),
            f"At the chips' peak rate, the run's steps take at least {timedelta(seconds=round(self.least_seconds))}.",
        ]
        columns = ["program", "held (GB)", "its own", "per chip", "fits", "flash kernels"]
        return terminal.Table(self.title, columns, [[name, *cells(need)] for name, need in self.needs.items()], notes)


def plan(settings: Settings, topology: str) -> Plan:
    """Needs no weights, and for the Qwen3-VL checkpoints no network."""
    name, grpo = settings.model.name, settings.grpo
    require(name != TINY, "--plan is for a pretrained model. Name the paper preset, or --config.model.name.")
    devices = chips.described_slice(topology)
    config = known_config(name) or peek_config(name)
    config = dataclasses.replace(config, lora=settings.model.lora, compute=settings.model.compute("tpu"))
    limit = chips.memory(devices[0]) or 0
    placement = choose_placement(settings.parallel.strategy, state_bytes(config, settings), devices)
    micro_batch = batch_splits(settings, len(devices))[1].rows // len(devices)
    smallest, largest = _prompt_sizes(config, settings)
    kind = sampler_kind(config, settings, placement, limit)
    step = _AbstractStep(config, settings, placement, kind, largest)
    share = grpo.prompts // grpo.updates // len(devices)
    sizes = [size for size in range(1, share + 1) if share % size == 0]
    jobs = step.sampling(micro_batch) | step.learning(micro_batch)
    # The gradient decides how large a micro-batch can be. A second size shows how its memory grows.
    other = min((size for size in sizes if size != micro_batch), default=None)
    needs = _compile(jobs | ({"other": step.gradient(other)} if other else {}))
    gradients = {micro_batch: needs[_GRADIENT]} | ({other: needs.pop("other")} if other else {})
    least, most = (
        grpo.prompts * step_flops(config, settings, size, [tokens] * grpo.replies)
        for size, tokens in ((smallest, min(_SHORTEST_REPLY, grpo.max_reply_tokens)), (largest, grpo.max_reply_tokens))
    )
    notes = [
        f"Compiled for prompts of {largest.tokens:,} tokens ({largest.image_tokens:,} of them image) and replies of "
        f"{grpo.max_reply_tokens:,}, {micro_batch} prompt(s) to a chip.",
        *[
            "Sampling gathers the weights once a step."
            if kind is Kind.WHOLE
            else "Sampling gathers weights at every token."
        ]
        * (placement.strategy == "fsdp"),
    ]
    return Plan(
        f"{name} on {topology}: {placement.strategy} over {len(devices)} x {devices[0].device_kind}",
        limit,
        needs,
        (least, most),
        grpo.steps * least / (len(devices) * chips.peak_rate(devices[0], config.compute.dtype)),
        _largest(sizes, gradients, limit) * all(needs[name].fits(limit) for name in needs if name != _GRADIENT),
        notes,
    )


def _largest(sizes: list[int], compiled: dict[int, Need], limit: int) -> int:
    """Memory is taken to grow in a straight line through the sizes that were compiled."""
    totals = {size: need.held + need.own for size, need in compiled.items() if need.own is not None}
    if len(totals) == 2:
        slope, intercept = np.polyfit(list(totals), list(totals.values()), 1)
        totals = {size: intercept + slope * size for size in sizes if slope > 0} | totals
    return max((size for size, total in totals.items() if total <= limit), default=0)


def _prompt_sizes(config: ModelConfig, settings: Settings) -> tuple[Bucket, Bucket]:
    model, vision, limit = settings.model, config.vision, settings.grpo.max_prompt_tokens
    area = (vision.patch * vision.merge) ** 2
    if config.family == "idefics3":
        least = (vision.position_side // vision.merge) ** 2
        most = max((limit - _TEXT_TOKENS) // least, 1) * least if model.split_images else least
    else:
        least, most = max(model.min_pixels // area, 1), min(model.max_pixels // area or limit, limit - 1)
    return Bucket(least, least + 1), Bucket(most, max(min(most + _TEXT_TOKENS, limit), most + 1))


class _Job(NamedTuple):
    lowered: jax.stages.Lowered
    held: int


def _job(program: Program, held: int, *arguments: Any) -> _Job:
    return _Job(program.lower(*arguments), held)


class _AbstractStep:
    """Follows `GrpoStep`, with shapes for arrays."""

    def __init__(self, config: ModelConfig, settings: Settings, placement: Placement, kind: Kind, size: Bucket) -> None:
        self._config, self._settings, self._placement, self._kind, self._size = config, settings, placement, kind, size
        self._sampling = Sampling(config, settings, placement, kind, size.tokens)
        self._learning = Learning(config, settings, grpo_optimizer(settings), placement)
        weights = weight_shapes(config, settings.model)
        self._cast = {name: jax.ShapeDtypeStruct(x.shape, config.compute.dtype) for name, x in weights.items()}
        trainable = {name: x for name, x in weights.items() if is_trainable(name, settings.model)}
        self._frozen = placement.shapes({name: x for name, x in self._cast.items() if name not in trainable})
        self._state = self._learning.state_shapes(trainable, with_reference=bool(settings.objective.kl_weight))
        inputs = self._bytes(self._prompts(settings.grpo.prompts // len(placement.devices)), Kind.BATCH)
        self._always = self._bytes((self._state, self._frozen)) + inputs

    def sampling(self, micro_batch: int) -> dict[str, _Job]:
        placement, settings = self._placement, self._settings
        weights = placement.shapes(self._cast, self._kind)
        copied = self._cast if self._kind is Kind.WHOLE else {name: self._cast[name] for name in self._state.trainable}
        held = self._always + self._bytes(copied, self._kind)
        count = settings.grpo.prompts // len(placement.devices) // micro_batch
        together = decoded_together(count, micro_batch, settings.parallel.sample_batch)
        prompts = self._prompts(micro_batch)
        prefix = self._result(self._sampling.prefill, weights, prompts)
        held += together * self._bytes(prefix, Kind.BATCH)
        decoding = weights, [prefix] * together, [prompts.lengths] * together, self._scalar(np.int32)
        return {
            "sample: prefill": _job(self._sampling.prefill, held, weights, prompts),
            "sample: decode": _job(self._sampling.decode, held, *decoding),
        }

    def gradient(self, micro_batch: int) -> _Job:
        prompts, rollout = self._experience(micro_batch)
        anchor = rollout.replies.logp if self._state.reference else None
        arguments = self._so_far, self._state.trainable, self._frozen, prompts, rollout, anchor, self._scalar(np.bool)
        return _job(self._learning.reinforce, self._held_in_update, *arguments)

    def learning(self, micro_batch: int) -> dict[str, _Job]:
        (trainable, reference, optimizer), programs = self._state, self._learning
        prompts, rollout = self._experience(micro_batch)
        cast = cast_program(self._placement, self._config.compute.dtype, self._kind)
        if self._kind is Kind.WHOLE:  # An array at a time. At worst the largest comes when all others are there.
            name, largest = max((self._frozen | trainable).items(), key=lambda item: item[1].size)
            others = self._bytes({key: x for key, x in self._cast.items() if key != name}, Kind.WHOLE)
            copying = _job(cast, self._always + others, {name: largest})
        else:
            copying = _job(cast, self._always, trainable)
        scoring = reference, self._frozen, prompts, rollout.replies
        return {
            "sample: copy weights": copying,
            **({"reference": _job(programs.score, self._always, *scoring)} if reference else {}),
            _GRADIENT: self.gradient(micro_batch),
            "update: optimiser": _job(programs.apply, self._held_in_update, trainable, optimizer, self._so_far),
        }

    @functools.cached_property
    def _so_far(self) -> PyTree:
        return self._result(self._learning.zeros, self._state.trainable, kind=Kind.PARTIAL)

    @property
    def _held_in_update(self) -> int:
        return self._always + self._bytes(self._so_far, Kind.PARTIAL)

    def _experience(self, micro_batch: int) -> tuple[PromptBatch, Rollout]:
        grpo, prompts = self._settings.grpo, self._prompts(micro_batch)
        if not self._settings.model.train_vision:
            prompts = self._result(self._sampling.see, self._placement.shapes(self._cast, self._kind), prompts)
        tokens = np.zeros((grpo.replies, grpo.max_reply_tokens), np.int32)
        replies = Replies(tokens, tokens[:, 0], np.float32(tokens))  # type: ignore[arg-type]
        return prompts, self._batch(Rollout(replies, replies.logp[:, 0]), micro_batch)

    def _prompts(self, rows: int) -> PromptBatch:
        one = collate([Prompt(np.zeros(2, np.int32), (), Bucket(0, 2))], self._config, self._size)
        return self._batch(jax.tree.map(lambda x: x[0], one), rows)

    def _batch(self, row: PyTree, rows: int) -> PyTree:
        lead = len(self._placement.devices), rows
        return self._placement.shapes(
            jax.tree.map(lambda x: jax.ShapeDtypeStruct(lead + x.shape, x.dtype), row), Kind.BATCH
        )

    def _scalar(self, dtype: type) -> jax.ShapeDtypeStruct:
        return self._placement.shapes(jax.ShapeDtypeStruct((), dtype), Kind.WHOLE)

    def _result(self, program: Program, *arguments: Any, kind: Kind = Kind.BATCH) -> PyTree:
        return self._placement.shapes(program.lower(*arguments).out_info, kind)

    def _bytes(self, tree: PyTree, kind: Kind = Kind.SHARED) -> int:
        return self._placement.bytes_per_device(tree, kind)


def _compile(jobs: dict[str, _Job]) -> dict[str, Need]:
    needs = {}
    with terminal.progress("compiling", len(jobs)) as advance:
        for name, need in zip(jobs, map_ahead(_need, jobs.values(), workers=cores(), ahead=len(jobs)), strict=True):
            needs[name] = need
            advance(len(needs))
    return needs


def _need(job: _Job) -> Need:
    lowered, held = job
    kernels = lowered.as_text().count("@tpu_custom_call")
    try:
        memory: Any = lowered.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or "hbm" not in str(error).lower():
            raise
        return Need(held, None, kernels)
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Need(held, memory.temp_size_in_bytes + results + memory.generated_code_size_in_bytes, kernels)
