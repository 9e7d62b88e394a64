"""`--plan`: compiles a training step for a TPU slice, with no TPU attached, and reports the memory it would need."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import jax
import numpy as np

from oddgrid.distributed import chips
from oddgrid.distributed.described import Launch, Ledger, described
from oddgrid.distributed.placement import choose_placement
from oddgrid.io import terminal
from oddgrid.io.threads import cores, map_ahead
from oddgrid.train.env import most_turns
from oddgrid.train.estimate import planned_config
from oddgrid.train.methods import METHODS
from oddgrid.train.methods.base import Slot
from oddgrid.train.optimizer import main_optimizer
from oddgrid.train.policy import Policy, is_trainable, state_bytes
from oddgrid.train.run import batch_splits
from oddgrid.train.settings import Settings
from oddgrid.train.speed import step_flops
from oddgrid.train.stand_ins import StandInEnv, StandInProcessor, prompt_sizes
from oddgrid.train.step import Step
from oddgrid.vlm import VLM, ModelConfig

_SHORTEST_REPLY = 8
_GRADIENT = "gradient"


@dataclass(frozen=True)
class Need:
    """The memory that one chip needs while one program runs, in bytes."""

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
    return plan_on(settings, chips.described_slice(topology), topology)


def plan_on(settings: Settings, devices: Sequence[jax.Device], topology: str) -> Plan:
    model, grpo, limit = settings.model, settings.grpo, chips.memory(devices[0]) or 0
    config = dataclasses.replace(planned_config(settings), compute=model.compute(devices[0].platform))
    step, flops, launches = dry_run(config, settings, devices)
    share, micro_batch = grpo.prompts // grpo.updates // len(devices), step.split.micro_batch
    sizes = [size for size in range(1, share + 1) if share % size == 0]
    # The gradient decides how large a micro-batch can be. A second size shows how its memory grows.
    if other := min((size for size in sizes if size != micro_batch), default=None):
        resized = dataclasses.replace(settings, parallel=dataclasses.replace(settings.parallel, micro_batch=other))
        launches["other"] = dry_run(config, resized, devices).launches[_GRADIENT]
    needs = _compile(launches)
    gradients = {micro_batch: needs[_GRADIENT]} | ({other: needs.pop("other")} if other else {})

    (smallest, largest), method, policy = prompt_sizes(config, settings), step.method, step.policy
    shortest = min(_SHORTEST_REPLY, grpo.max_reply_tokens)
    least = grpo.prompts * step_flops(
        config, settings, method.samples, method.has_reference, smallest, shortest, shortest / 2
    )
    notes = [
        f"Compiled for prompts of {largest.tokens:,} tokens ({largest.image_tokens:,} of them image) and the longest "
        f"replies, which share no token, with {micro_batch} prompt(s) on each chip."
    ]
    if method.samples and policy.placement.strategy == "fsdp":
        when = "once a step" if policy.on_host.strategy == "pmap" else "at every token, within each host"
        notes.append(f"Sampling gathers the weights {when}.")
    return Plan(
        f"{model.name} on {topology}: {policy.placement.strategy} over {len(devices)} x {devices[0].device_kind}",
        limit,
        needs,
        (least, flops),
        grpo.steps * least / (len(devices) * chips.peak_rate(devices[0], config.compute.dtype)),
        _largest(sizes, gradients, limit) * all(needs[name].fits(limit) for name in needs if name != _GRADIENT),
        notes,
    )


class DryRun(NamedTuple):
    step: Step
    flops: float
    launches: dict[str, Launch]


def dry_run(config: ModelConfig, settings: Settings, devices: Sequence[jax.Device]) -> DryRun:
    """Takes one step of the main phase as the first host would, and gives the programs that it launched."""
    ledger, strategy = (
        Ledger(),
        choose_placement(settings.parallel.strategy, state_bytes(config, settings), devices).strategy,
    )
    placement, largest = described(strategy, devices, ledger), prompt_sizes(config, settings)[1]
    shapes = VLM(config).weights()
    trainable = placement.put({name: x for name, x in shapes.items() if is_trainable(name, config, settings.model)})
    frozen = placement.put(
        {
            name: jax.ShapeDtypeStruct(x.shape, config.compute.dtype)
            for name, x in shapes.items()
            if name not in trainable
        }
    )
    env = StandInEnv(settings.grpo.prompts, most_turns(settings.task))
    processor: Any = StandInProcessor(config, largest, settings.grpo.max_reply_tokens)
    step = Step(
        Policy(config, processor, frozen, placement, settings, [largest]),
        METHODS[settings.objective.name](settings, env, processor),
        main_optimizer(settings.grpo, settings.optimizer),
        batch_splits(settings, len(devices))[1],
    )
    examples, state = env.load().train, step.programs.start(trainable)
    dealt = step.split.deal([largest] * len(examples), *placement.host)
    slots = [[Slot(place, examples[place]) for place in update] for update in dealt]
    ledger.launches.clear()  # Those of the start, which needs less than any step.
    step.learn(state, rollouts := step.collect(trainable, 0, slots, lambda place, _: examples[place]))
    launches = {name.strip("_").replace("_", " "): launch for name, launch in ledger.launches.items()}
    return DryRun(step, rollouts.meter.flops * placement.host[1], launches)


def _largest(sizes: list[int], compiled: dict[int, Need], limit: int) -> int:
    """Memory is taken to grow in a straight line through the sizes that were compiled."""
    totals = {size: need.held + need.own for size, need in compiled.items() if need.own is not None}
    if len(totals) == 2:
        slope, intercept = np.polyfit(list(totals), list(totals.values()), 1)
        totals = {size: intercept + slope * size for size in sizes if slope > 0} | totals
    return max((size for size, total in totals.items() if total <= limit), default=0)


def _compile(jobs: dict[str, Launch]) -> dict[str, Need]:
    needs = {}
    with terminal.progress("compiling", len(jobs)) as advance:
        for name, need in zip(jobs, map_ahead(_need, jobs.values(), workers=cores(), ahead=len(jobs)), strict=True):
            needs[name] = need
            advance(len(needs))
    return needs


def _need(job: Launch) -> Need:
    lowered, held, _ = job
    kernels = lowered.as_text().count("@tpu_custom_call")
    try:
        memory: Any = lowered.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or "hbm" not in str(error).lower():
            raise
        return Need(held, None, kernels)
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Need(held, memory.temp_size_in_bytes + results + memory.generated_code_size_in_bytes, kernels)
