"""An update on the devices: the gradient of a loss over micro-batches of token trees, and the optimiser's step."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from oddgrid.distributed import chips, hosts
from oddgrid.distributed.placement import Spread
from oddgrid.io.files import Json
from oddgrid.rollout.workers import blaming
from oddgrid.train.algorithms import Algorithm, Scores
from oddgrid.train.algorithms.losses import PerToken, Sums
from oddgrid.train.batching.micro_batches import TrainingBatch, largest_shape, plan_micro_batches
from oddgrid.train.batching.trees import BatchSplit, Tree, split_to_fit
from oddgrid.train.metrics.speed import Meter, step_flops
from oddgrid.train.policy.policy import Policy
from oddgrid.train.settings import Settings
from oddgrid.vlm import VLM, score_tree
from oddgrid.vlm.model import Weights, part_of

SHARDED, WHOLE, BATCH, PARTIAL = Spread.SHARDED, Spread.WHOLE, Spread.BATCH, Spread.PARTIAL

Totals = dict[str, Float[Array, " 2"]]  # A loss's `Sums`, each as one array.


class TrainState(NamedTuple):
    """What a checkpoint holds. Frozen weights are read from the base model instead."""

    trainable: Weights  # Float32 masters.
    reference: Weights  # `trainable` as the phase found it, in the compute dtype. Empty if nothing needs it.
    optimizer: optax.OptState


class _Accumulator(NamedTuple):
    gradients: Weights
    totals: Totals


class Report(NamedTuple):
    totals: Totals
    gradient_norm: Array  # Not finite if the update was skipped for that.


class Updater:
    """The one gradient path, for every algorithm. Each program is written for one device; the placement spreads it."""

    def __init__(
        self,
        settings: Settings,
        algorithm: Algorithm,
        policy: Policy,
        loss: Callable[[Scores], Sums],
        optimizer: optax.GradientTransformation,
        split: BatchSplit,
    ) -> None:
        self._settings, self._algorithm, self._policy, self._split = settings, algorithm, policy, split
        self._loss, self._optimizer = loss, optimizer
        self._has_kl, self._has_reference = settings.objective.kl_weight > 0, settings.objective.keeps_reference
        self._temperature = settings.grpo.temperature if algorithm.advantages else 1.0
        self._flops = functools.partial(step_flops, policy.config, settings, algorithm.samples, self._has_kl)
        self._metric_names = metric_names(loss) + (["sampler_gap"] if algorithm.samples else [])

        program = policy.placement.program
        self._start_optimizer = program(optimizer.init, [SHARDED], SHARDED)
        self._copy = program(self._copy_weights, [SHARDED], SHARDED)
        self._score_reference = program(self._reference, [SHARDED, SHARDED, BATCH], BATCH)
        self._start_sums = program(self._zeros, [SHARDED], PARTIAL)
        self._add = program(self._gradient, [PARTIAL, SHARDED, SHARDED, BATCH, BATCH, WHOLE], PARTIAL, donate=[0])
        self._apply = program(
            self._update, [SHARDED, SHARDED, PARTIAL, WHOLE], (SHARDED, SHARDED, WHOLE), donate=[0, 1]
        )

    def start(self, trainable: Weights) -> TrainState:
        reference = self._copy(trainable) if self._has_reference else {}
        return TrainState(trainable, reference, self._start_optimizer(trainable))

    def shapes(self, trainable: Weights) -> TrainState:
        """What `start` would give, with nothing allocated."""
        dtype = self._policy.config.compute.dtype
        reference = {name: jax.ShapeDtypeStruct(x.shape, dtype) for name, x in trainable.items() if self._has_reference}
        optimizer = jax.eval_shape(self._optimizer.init, trainable)
        return self._policy.placement.shapes(TrainState(trainable, reference, optimizer))

    def update(
        self, state: TrainState, trees: Sequence[Tree], skipped: float, meter: Meter, *, on_policy: bool
    ) -> tuple[TrainState, Report]:
        """Donates `state`. `skipped` is added to the loss's divisor. `on_policy` says that it sampled the trees."""
        (trainable, reference, optimizer), frozen, placement = state, self._policy.frozen, self._policy.placement
        with meter.phase("update"):
            batches = self._micro_batches(trees, meter)
            all_skipped = np.float32(sum(hosts.gather(skipped)))
        with meter.phase("reference"):
            reference_logp = [
                self._score_reference(reference, frozen, one) if self._has_kl else None for one in batches
            ]
            placement.wait(reference_logp)
        with meter.phase("update"):
            so_far = self._start_sums(trainable)
            for batch, logp in zip(batches, reference_logp, strict=True):
                so_far = self._add(so_far, trainable, frozen, batch, logp, np.bool(on_policy))
            trainable, optimizer, report = self._apply(trainable, optimizer, so_far, all_skipped)
            return TrainState(trainable, reference, optimizer), placement.fetch(report)

    def metrics(self, reports: Sequence[Report], meter: Meter) -> Json:
        """Of a step's updates together, on all hosts."""
        placement, means = self._policy.placement, {}
        for name in self._metric_names:
            total, divisor = np.sum([report.totals[name] for report in reports], axis=0, dtype=float)
            means[name] = float(total / divisor) if divisor else None
        norms = [float(report.gradient_norm) for report in reports]
        meter.work = np.sum(hosts.gather(meter.work.tolist()), axis=0)
        peak_rate = chips.peak_rate(placement.own_devices[0], self._policy.config.compute.dtype)
        return {
            **means,
            "gradient_norm": statistics.fmean(norms),
            "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
            **meter.metrics(peak_rate * len(placement.devices)),
        }

    def _micro_batches(self, trees: Sequence[Tree], meter: Meter) -> list[TrainingBatch]:
        """On the devices."""
        policy, batches = self._policy, []
        if not self._algorithm.group_loss:
            trees = [part for tree in trees for part in split_to_fit(tree, self._holds, policy.config)]
        for rows, shape in plan_micro_batches(trees, self._split, policy, self._settings.grpo, self._flops):
            batches.append(policy.placement.split(TrainingBatch.of(rows, shape, policy.collate)))
            for tree in rows:
                depth = statistics.fmean([len(branch.tokens) / 2 for branch in tree.branches] or [0])
                useful = self._flops(tree.shown.size, tree.nodes, depth, tree.scored) if tree.branches else 0
                padded = self._flops(shape.bucket, shape.nodes, depth, shape.scored)
                meter.work += (tree.tokens if tree.branches else 0), useful, padded
        return batches

    def _holds(self, tree: Tree) -> bool:
        shape = largest_shape(tree, self._policy, self._settings.grpo, self._flops)
        return self._policy.budget.holds(self._split.micro_batch, shape.bucket, shape.nodes)

    # The rest is compiled. `frozen` and either `trainable` or `reference` make a model.

    def _copy_weights(self, weights: Weights) -> Weights:
        return {name: jnp.array(x, self._policy.config.compute.dtype, copy=True) for name, x in weights.items()}

    def _score(self, weights: Weights, batch: TrainingBatch) -> tuple[PerToken, PerToken]:
        return score_tree(VLM.with_weights(self._policy.config, weights), batch.prompts, batch.tree, self._temperature)

    def _reference(self, reference: Weights, frozen: Weights, batch: TrainingBatch) -> PerToken:
        return self._score(frozen | reference, batch)[0]

    def _zeros(self, trainable: Weights) -> _Accumulator:
        return _Accumulator(jax.tree.map(jnp.zeros_like, trainable), dict.fromkeys(self._metric_names, jnp.zeros(2)))

    def _gradient(
        self,
        so_far: _Accumulator,
        trainable: Weights,
        frozen: Weights,
        batch: TrainingBatch,
        reference_logp: PerToken | None,
        on_policy: Array,
    ) -> _Accumulator:
        """Adds a micro-batch's gradient and sums."""

        def loss(trainable: Weights) -> tuple[Array, Totals]:
            logp, entropy = self._score(frozen | trainable, batch)
            fixed = jax.lax.stop_gradient(logp)
            # In a step's first update the ratio is exactly 1, whatever rounding lies between the two passes.
            old_logp = jnp.where(on_policy | (not self._algorithm.samples), fixed, batch.sampler_logp)
            scores = _scores(logp, old_logp, reference_logp, entropy, batch)
            if self._algorithm.has_teacher:
                # The teacher's are the engine's, as the sampler's are. So rounding gives an equal teacher no lead.
                scores = scores._replace(teacher_logp=scores.old_logp + (batch.teacher_logp - batch.sampler_logp))
            sums = self._loss(scores)
            gap = jnp.abs(fixed - batch.sampler_logp).sum(where=batch.mask)
            sums = sums | {"sampler_gap": (on_policy * gap, on_policy * batch.mask.sum())}
            totals = {name: jnp.array(sums[name], jnp.float32) for name in self._metric_names}
            return totals["loss"][0], totals

        terms = self._policy.placement.contribute(_Accumulator(*jax.grad(loss, has_aux=True)(trainable)))
        return jax.tree.map(jnp.add, so_far, terms)

    def _update(
        self, trainable: Weights, optimizer: optax.OptState, so_far: _Accumulator, skipped: Array
    ) -> tuple[Weights, optax.OptState, Report]:
        """One update from the accumulated gradient, or none if that is not finite or no token had a loss."""
        settings, config = self._settings, self._policy.config
        gradients, totals = self._policy.placement.total(so_far)
        totals["loss"] = totals["loss"].at[1].add(skipped)
        divisor = totals["loss"][1]
        norm = jnp.where(divisor > 0, optax.tree.norm(gradients) / divisor, 0)
        # Averaging and clipping as one factor, which fuses into the optimiser's passes over memory.
        scale = jnp.minimum(settings.optimizer.clip_norm / norm, 1) / divisor

        changes, new_optimizer = self._optimizer.update(optax.tree.scale(scale, gradients), optimizer, trainable)
        # Scaled here and not in the optimiser, whose state then has the same paths for any rates.
        rates = {name: settings.model.part(part_of(name, config)).lr_scale for name in changes}
        updated = optax.apply_updates(trainable, jax.tree.map(jnp.multiply, rates, changes)), new_optimizer
        # A select works in place. Around `lax.cond`, XLA would copy the whole state.
        is_sound = jnp.isfinite(norm) & (divisor > 0)
        trainable, optimizer = optax.tree.where(is_sound, updated, (trainable, optimizer))
        return trainable, optimizer, Report(totals, norm)


def _scores(
    logp: PerToken, old_logp: PerToken, reference_logp: PerToken | None, entropy: PerToken, batch: TrainingBatch
) -> Scores:
    """Padding is set to 0 before any loss sees it, or it could make a gradient 0 x inf."""
    reference_logp = jax.lax.stop_gradient(logp) if reference_logp is None else reference_logp
    return Scores(
        logp=jnp.where(batch.mask, logp, 0),
        old_logp=jnp.where(batch.mask, old_logp, 0),
        reference_logp=jnp.where(batch.mask, reference_logp, 0),
        entropy=jnp.where(batch.mask, entropy, 0),
        advantages=batch.advantages[..., None],
        mask=batch.mask,
        accuracies=batch.accuracies,
        teacher_logp=batch.teacher_logp,
    )


def metric_names(loss: Callable[[Scores], Sums]) -> list[str]:
    """Traces the loss alone, so that a mistake in a user's shows at once and names its line."""
    tokens, replies = np.zeros((2, 3, 5), np.float32), np.zeros((2, 3), np.float32)
    scores = Scores._make([tokens, tokens, tokens, tokens, replies[..., None], tokens > 0, replies, tokens])
    with blaming("The algorithm's loss"):
        return list(jax.eval_shape(lambda own: loss(own), scores))
