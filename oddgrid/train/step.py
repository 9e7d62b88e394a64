"""One training step, as the host runs it: collect rollouts, then make updates from them."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import optax

from oddgrid.distributed import chips, hosts
from oddgrid.io.files import Json
from oddgrid.rollout import run_episodes
from oddgrid.train.batching import BatchSplit, Group, TrainingBatch, largest_shape, plan_micro_batches, split_to_fit
from oddgrid.train.env import mean_metrics
from oddgrid.train.methods.base import Method, Rollout, Slot, StepContext
from oddgrid.train.policy import Policy
from oddgrid.train.programs import Programs, Report, TrainState
from oddgrid.train.speed import Meter, step_flops
from oddgrid.train.task import Example
from oddgrid.vlm.model import Weights


@dataclass(frozen=True)
class Rollouts:
    """This host's share of a step. The metrics are of all hosts."""

    updates: Sequence[Sequence[Rollout]]
    metrics: Json
    samples: Sequence[Json]
    logs: Sequence[Json]  # Some whole groups, of any host.
    meter: Meter


class Step:
    """A training step for any method and task. `--plan` runs this same code on devices that are only described."""

    def __init__(
        self, policy: Policy, method: Method, optimizer: optax.GradientTransformation, split: BatchSplit
    ) -> None:
        self.method, self.split, self.programs = method, split, Programs(policy, method, optimizer)
        self.policy, self._settings, placement = policy, method.settings, policy.placement
        self._flops = functools.partial(step_flops, policy.config, self._settings, method.samples, method.has_reference)
        self._most_rows = self._settings.parallel.sample_batch * self._settings.grpo.replies
        self._peak_rate = chips.peak_rate(placement.own_devices[0], policy.config.compute.dtype) * len(
            placement.devices
        )

    def collect(
        self, trainable: Weights, step: int, slots: Sequence[Sequence[Slot]], substitute: Callable[[int, int], Example]
    ) -> Rollouts:
        """`slots` are this host's, for each update. All are collected before the first update."""
        meter, run = Meter(), functools.partial(run_episodes, model=self.policy.model)
        with (
            meter.phase("sample"),
            self.policy.serving(trainable, self._most_rows) if self.method.samples else nullcontext(),
        ):
            every = [slot for update in slots for slot in update]
            rollouts = self.method.collect(every, StepContext(step, run, substitute))
        # The first places of the batch are a fair sample of it, and the same on any number of hosts.
        kept = self._settings.logging.groups
        logs: list[Any] = [
            [slot.place, one.log] for slot, one in zip(every, rollouts, strict=True) if one.log and slot.place < kept
        ]
        each_host = hosts.gather([[rollout.metrics for rollout in rollouts], rollouts[0].samples, logs])
        metrics = mean_metrics(own for metrics, _, _ in each_host for own in metrics)
        logs = sorted((pair for _, _, own in each_host for pair in own), key=lambda pair: pair[0])
        remaining = iter(rollouts)
        updates = [[next(remaining) for _ in update] for update in slots]
        return Rollouts(updates, metrics, each_host[0][1], [log for _, log in logs], meter)

    def learn(self, state: TrainState, rollouts: Rollouts) -> tuple[TrainState, Json]:
        """Makes the step's updates. Donates `state`."""
        placement, programs, frozen, meter = self.policy.placement, self.programs, self.policy.frozen, rollouts.meter
        (trainable, reference, optimizer), reports = state, []
        for number, update in enumerate(rollouts.updates):
            with meter.phase("update"):
                batches = self._micro_batches(update, meter)
                skipped = np.float32(sum(hosts.gather(sum(rollout.skipped for rollout in update))))
            with meter.phase("reference"):
                reference_logp = [programs.reference(reference, frozen, one) if reference else None for one in batches]
                placement.wait(reference_logp)
            with meter.phase("update"):
                so_far = programs.zeros(trainable)
                for batch, logp in zip(batches, reference_logp, strict=True):
                    so_far = programs.gradient(so_far, trainable, frozen, batch, logp, np.bool(number == 0))
                trainable, optimizer, report = programs.update(trainable, optimizer, so_far, skipped)
                del so_far, batches  # Or the next update's would be allocated beside them.
                reports.append(placement.fetch(report))
        meter.work = np.sum(hosts.gather(meter.work.tolist()), axis=0)
        return TrainState(trainable, reference, optimizer), self._metrics(reports) | meter.metrics(self._peak_rate)

    def _micro_batches(self, rollouts: Sequence[Rollout], meter: Meter) -> list[TrainingBatch]:
        """On the devices."""
        policy, batches = self.policy, []
        flops, groups = self._flops, [group for rollout in rollouts for group in rollout.groups]
        if self.method.may_split:
            groups = [part for group in groups for part in split_to_fit(group, self._holds, policy.config)]
        for own, shape in plan_micro_batches(groups, self.split, policy, self._settings.grpo, flops):
            batches.append(policy.placement.split(TrainingBatch.of(own, shape, policy.collate)))
            for group in own:
                depth = statistics.fmean([len(branch.tokens) / 2 for branch in group.branches] or [0])
                useful = (
                    (group.tokens, flops(group.shown.size, group.nodes, depth, group.scored))
                    if group.branches
                    else (0, 0)
                )
                meter.work += *useful, flops(shape.bucket, shape.nodes, depth, shape.scored)
        return batches

    def _holds(self, group: Group) -> bool:
        shape = largest_shape(group, self.policy, self._settings.grpo, self._flops)
        return self.policy.budget.holds(self.split.micro_batch, shape.bucket, shape.nodes)

    def _metrics(self, reports: Sequence[Report]) -> Json:
        totals = {
            name: np.sum([one.totals[name] for one in reports], axis=0, dtype=float) for name in self.method.metrics
        }
        norms = [float(report.gradient_norm) for report in reports]
        return {
            **{name: float(total / weight) if weight else None for name, (total, weight) in totals.items()},
            "gradient_norm": statistics.fmean(norms),
            "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
        }
