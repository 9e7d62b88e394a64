"""The compiled parts of an update. Each is written for one device's rows; the placement spreads it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from oddgrid.distributed.placement import Spread
from oddgrid.train.batching import TrainingBatch
from oddgrid.train.methods.base import Method, Scores
from oddgrid.train.policy import Policy
from oddgrid.vlm import VLM, score_tree
from oddgrid.vlm.model import Weights, part_of
from oddgrid.vlm.scoring import PerToken

SHARED, WHOLE, BATCH, PARTIAL = Spread.SHARED, Spread.WHOLE, Spread.BATCH, Spread.PARTIAL

Totals = dict[str, Float[Array, " 2"]]  # A method's `Sums`, each as one array.


class TrainState(NamedTuple):
    """What a checkpoint holds. Frozen weights are read from the base model instead."""

    trainable: Weights  # Float32 masters.
    reference: Weights  # `trainable` as the phase found it, in the compute dtype. Empty if there is no KL term.
    optimizer: optax.OptState


class Accumulator(NamedTuple):
    gradients: Weights
    totals: Totals


class Report(NamedTuple):
    totals: Totals
    gradient_norm: Array  # Not finite if the update was skipped for that.


class Programs:
    """The one gradient path, for every method. `frozen` and either `trainable` or `reference` make a model."""

    def __init__(self, policy: Policy, method: Method, optimizer: optax.GradientTransformation) -> None:
        self._config, self._placement, self._method, self._optimizer = (
            policy.config,
            policy.placement,
            method,
            optimizer,
        )
        compile = policy.placement.program
        self._start_optimizer = compile(optimizer.init, [SHARED], SHARED)
        self._copy = compile(self._copy_weights, [SHARED], SHARED)
        self.reference = compile(self._reference, [SHARED, SHARED, BATCH], BATCH)
        self.zeros = compile(self._zeros, [SHARED], PARTIAL)
        self.gradient = compile(self._gradient, [PARTIAL, SHARED, SHARED, BATCH, BATCH, WHOLE], PARTIAL, donate=[0])
        self.update = compile(self._update, [SHARED, SHARED, PARTIAL, WHOLE], (SHARED, SHARED, WHOLE), donate=[0, 1])

    def start(self, trainable: Weights) -> TrainState:
        reference = self._copy(trainable) if self._method.has_reference else {}
        return TrainState(trainable, reference, self._start_optimizer(trainable))

    def shapes(self, trainable: Weights) -> TrainState:
        """What `start` would give, with nothing allocated."""
        reference = {name: jax.ShapeDtypeStruct(x.shape, self._config.compute.dtype) for name, x in trainable.items()}
        optimizer = jax.eval_shape(self._optimizer.init, trainable)
        return self._placement.shapes(TrainState(trainable, reference if self._method.has_reference else {}, optimizer))

    def _copy_weights(self, weights: Weights) -> Weights:
        return {name: jnp.array(weight, self._config.compute.dtype, copy=True) for name, weight in weights.items()}

    def _score(self, weights: Weights, batch: TrainingBatch) -> tuple[PerToken, PerToken]:
        return score_tree(VLM.with_weights(self._config, weights), batch.prompts, batch.tree, self._method.temperature)

    def _reference(self, reference: Weights, frozen: Weights, batch: TrainingBatch) -> PerToken:
        return self._score(frozen | reference, batch)[0]

    def _zeros(self, trainable: Weights) -> Accumulator:
        return Accumulator(jax.tree.map(jnp.zeros_like, trainable), dict.fromkeys(self._method.metrics, jnp.zeros(2)))

    def _gradient(
        self,
        so_far: Accumulator,
        trainable: Weights,
        frozen: Weights,
        batch: TrainingBatch,
        reference_logp: PerToken | None,
        on_policy: Array,
    ) -> Accumulator:
        """Adds a micro-batch's gradient and sums."""

        def loss(trainable: Weights) -> tuple[Array, Totals]:
            logp, entropy = self._score(frozen | trainable, batch)
            reference = jax.lax.stop_gradient(logp) if reference_logp is None else reference_logp
            sums = self._method.loss(Scores(logp, entropy, reference), batch, on_policy)
            totals = {name: jnp.array(pair, jnp.float32) for name, pair in sums.items()}
            return totals["loss"][0], totals

        terms = self._placement.contribute(Accumulator(*jax.grad(loss, has_aux=True)(trainable)))
        return jax.tree.map(jnp.add, so_far, terms)

    def _update(
        self, trainable: Weights, optimizer: optax.OptState, so_far: Accumulator, skipped: Array
    ) -> tuple[Weights, optax.OptState, Report]:
        """One update from the accumulated gradient, or none if that is not finite or no token had a loss."""
        settings = self._method.settings
        gradients, totals = self._placement.total(so_far)
        totals["loss"] = totals["loss"].at[1].add(skipped)
        weight = totals["loss"][1]
        norm = jnp.where(weight > 0, optax.tree.norm(gradients) / weight, 0)
        # Averaging and clipping as one factor, which fuses into the optimiser's passes over memory.
        scale = jnp.minimum(settings.optimizer.clip_norm / norm, 1) / weight

        changes, new_optimizer = self._optimizer.update(optax.tree.scale(scale, gradients), optimizer, trainable)
        # Scaled here and not in the optimiser, whose state then has the same paths for any rates.
        rates = {name: settings.model.part(part_of(name, self._config)).lr_scale for name in changes}
        updated = optax.apply_updates(trainable, jax.tree.map(jnp.multiply, rates, changes)), new_optimizer
        # A select works in place. Around `lax.cond`, XLA would copy the whole state.
        is_sound = jnp.isfinite(norm) & (weight > 0)
        trainable, optimizer = optax.tree.where(is_sound, updated, (trainable, optimizer))
        return trainable, optimizer, Report(totals, norm)
