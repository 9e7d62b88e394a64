"""The compiled parts of a training step. Each is written for one device's rows; the placement spreads it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from oddgrid.grpo.losses import loss_sums, token_mask
from oddgrid.grpo.policy import cast_program
from oddgrid.grpo.settings import Settings
from oddgrid.runtime.placement import Kind, Placement
from oddgrid.vlm import VLM, ModelConfig, PromptBatch, Replies, score
from oddgrid.vlm.generation import Prefix, decode, prefill
from oddgrid.vlm.model import Weights
from oddgrid.vlm.prompts import Features

SHARED, WHOLE, BATCH, PARTIAL = Kind.SHARED, Kind.WHOLE, Kind.BATCH, Kind.PARTIAL


class TrainState(NamedTuple):
    """What a checkpoint holds. Frozen weights are read from the base model instead."""

    trainable: Weights  # Float32 masters.
    reference: Weights  # `trainable` as GRPO found it, in the compute dtype. Empty if there is no KL term.
    optimizer: optax.OptState


class Sums(NamedTuple):
    """Added up over an update's micro-batches. The first four are weighted as the objective has it."""

    loss: Array
    kl: Array
    clipped: Array
    weight: Array
    entropy: Array
    gap: Array  # |sampler's log-probability - trainer's|
    tokens: Array


class Accumulator(NamedTuple):
    gradients: Weights
    sums: Sums


class Report(NamedTuple):
    sums: Sums
    gradient_norm: Array
    skipped: Array


# From the gradient of the tower's features to that of the weights. It is a pytree of the tower's activations.
Pullback = Callable[[Features], tuple[Weights]]


class Rollout(NamedTuple):
    replies: Replies
    advantages: Float[Array, "prompts replies"]
    pullback: Pullback | None = None  # Set if the prompts hold features that were made for sampling.


class Sampling:
    """Prompts are read in micro-batches, each in its own bucket, and several of those are decoded together."""

    def __init__(self, config: ModelConfig, settings: Settings, placement: Placement, kind: Kind, longest: int) -> None:
        """`kind` is that of the sampler's weights, and `longest` the tokens of the largest bucket."""
        self._config, self._settings, self._longest = config, settings, longest
        self.see = placement.program(self._see, [kind, BATCH], BATCH)
        self.prefill = placement.program(self._prefill, [kind, BATCH], BATCH)
        self.decode = placement.program(self._decode, [kind, BATCH, BATCH, WHOLE], BATCH)

    def _see(self, weights: Weights, prompts: PromptBatch) -> PromptBatch:
        return VLM.with_weights(self._config, weights).see(prompts)

    def _prefill(self, weights: Weights, prompts: PromptBatch) -> Prefix:
        return prefill(VLM.with_weights(self._config, weights), prompts, self._longest - 1)

    def _decode(
        self, weights: Weights, prefixes: Sequence[Prefix], places: Sequence[Int[Array, " prompts"]], step: Array
    ) -> list[Replies]:
        grpo, step_key = self._settings.grpo, jax.random.fold_in(jax.random.key(self._settings.seed), step)
        keys = jax.vmap(lambda place: jax.random.split(jax.random.fold_in(step_key, place), grpo.replies))
        replies = decode(
            VLM.with_weights(self._config, weights),
            Prefix.concatenate(prefixes),
            keys(jnp.concatenate(places)),
            max_tokens=grpo.max_reply_tokens,
            temperature=grpo.temperature,
        )
        parts = jax.tree.map(lambda x: jnp.split(x, len(prefixes)), replies)
        return jax.tree.transpose(jax.tree.structure(replies), None, parts)


class Learning:
    """`frozen` and one of `state.trainable` or `state.reference` together make a model."""

    def __init__(
        self, config: ModelConfig, settings: Settings, optimizer: optax.GradientTransformation, placement: Placement
    ) -> None:
        self._config, self._settings, self._optimizer, self._placement = config, settings, optimizer, placement
        compile = placement.program
        self.start = compile(optimizer.init, [SHARED], SHARED)
        self.copy_as_reference = cast_program(placement, config.compute.dtype, SHARED)
        self.see = compile(self._see, [SHARED, SHARED, BATCH], BATCH)
        self.score = compile(self._score, [SHARED, SHARED, BATCH, BATCH], BATCH)
        self.zeros = compile(self._zeros, [SHARED], PARTIAL)
        self.imitate = compile(self._imitate, [PARTIAL, SHARED, SHARED, BATCH, BATCH], PARTIAL, donate=[0])
        self.reinforce = compile(
            self._reinforce, [PARTIAL, SHARED, SHARED, BATCH, BATCH, BATCH, WHOLE], PARTIAL, donate=[0]
        )
        self.apply = compile(self._apply, [SHARED, SHARED, PARTIAL], (SHARED, SHARED, WHOLE), donate=[0, 1])

    def state_shapes(self, trainable: Weights, *, with_reference: bool) -> TrainState:
        reference = {name: jax.ShapeDtypeStruct(x.shape, self._config.compute.dtype) for name, x in trainable.items()}
        optimizer = jax.eval_shape(self._optimizer.init, trainable)
        return self._placement.shapes(TrainState(trainable, reference if with_reference else {}, optimizer))

    def _model(self, weights: Weights, frozen: Weights) -> VLM:
        return VLM.with_weights(self._config, frozen | weights)

    def _see(self, trainable: Weights, frozen: Weights, prompts: PromptBatch) -> tuple[PromptBatch, Pullback]:
        """One pass through the tower, for both sampling and the gradient."""
        own = {name: weight for name, weight in trainable.items() if name.startswith("tower.")}
        features, pullback = jax.vjp(lambda own: self._model(trainable | own, frozen).see(prompts).images, own)
        return dataclasses.replace(prompts, images=features), pullback

    def _score(self, weights: Weights, frozen: Weights, prompts: PromptBatch, replies: Replies) -> Array:
        return score(self._model(weights, frozen), prompts, replies.tokens, self._settings.grpo.temperature)[0]

    def _zeros(self, trainable: Weights) -> Accumulator:
        return Accumulator(jax.tree.map(jnp.zeros_like, trainable), Sums(*jnp.zeros(len(Sums._fields))))

    def _imitate(
        self, so_far: Accumulator, trainable: Weights, frozen: Weights, prompts: PromptBatch, targets: Replies
    ) -> Accumulator:
        """Adds the gradient of the targets' cross-entropy."""
        real, zero = token_mask(targets.lengths, targets.tokens.shape[-1]), jnp.zeros(())

        def sums(trainable: Weights, prompts: PromptBatch) -> Sums:
            logp, entropy = score(self._model(trainable, frozen), prompts, targets.tokens)
            return Sums(-logp.sum(where=real), zero, zero, real.sum(), entropy.sum(where=real), zero, real.sum())

        return self._add_gradient(so_far, sums, trainable, prompts)

    def _reinforce(
        self,
        so_far: Accumulator | None,
        trainable: Weights,
        frozen: Weights,
        prompts: PromptBatch,
        rollout: Rollout,
        reference_logp: Float[Array, "prompts replies tokens"] | None,
        on_policy: Array,
    ) -> Accumulator:
        """Adds the gradient of the GRPO or GSPO loss."""
        replies, objective = rollout.replies, self._settings.objective
        real = token_mask(replies.lengths, replies.tokens.shape[-1])

        def sums(trainable: Weights, prompts: PromptBatch) -> Sums:
            logp, entropy = score(
                self._model(trainable, frozen), prompts, replies.tokens, self._settings.grpo.temperature
            )
            fixed = jax.lax.stop_gradient(logp)
            # In a step's first update the ratio is exactly 1, whatever rounding lies between the two passes.
            old_logp = jnp.where(on_policy, fixed, replies.logp)
            reference = fixed if reference_logp is None else reference_logp
            terms = loss_sums(logp, old_logp, reference, rollout.advantages, replies.lengths, objective)
            loss, gap = (
                terms.policy + objective.kl_weight * terms.kl,
                jnp.abs(fixed - replies.logp).sum(where=real),
            )
            return Sums(loss, terms.kl, terms.clipped, terms.weight, entropy.sum(where=real), gap, real.sum())

        return self._add_gradient(so_far, sums, trainable, prompts, rollout.pullback)

    def _apply(
        self, trainable: Weights, optimizer: optax.OptState, so_far: Accumulator
    ) -> tuple[Weights, optax.OptState, Report]:
        """One update from the accumulated gradient, or none if that is not finite."""
        gradients, sums = self._placement.total(so_far)
        norm = optax.tree.norm(gradients) / sums.weight
        # Averaging and clipping as one factor, which fuses into the optimiser's passes over memory.
        scale = jnp.minimum(self._settings.optimizer.clip_norm / norm, 1) / sums.weight

        def update(trainable: Weights, optimizer: optax.OptState) -> tuple[Weights, optax.OptState]:
            changes, optimizer = self._optimizer.update(optax.tree.scale(scale, gradients), optimizer, trainable)
            return optax.apply_updates(trainable, changes), optimizer

        trainable, optimizer = jax.lax.cond(jnp.isfinite(norm), update, lambda *old: old, trainable, optimizer)
        return trainable, optimizer, Report(sums, norm, ~jnp.isfinite(norm))

    def _add_gradient(
        self,
        so_far: Accumulator | None,
        sums: Callable[[Weights, PromptBatch], Sums],
        trainable: Weights,
        prompts: PromptBatch,
        pullback: Pullback | None = None,
    ) -> Accumulator:
        def loss(trainable: Weights, features: Features | None) -> tuple[Array, Sums]:
            own = sums(trainable, dataclasses.replace(prompts, images=features or prompts.images))
            return own.loss, own

        features = prompts.images if pullback else None
        (gradients, to_features), own = jax.grad(loss, (0, 1), has_aux=True)(trainable, features)
        if pullback:
            gradients |= pullback(to_features)[0]
        terms = self._placement.contribute(Accumulator(gradients, own))
        return terms if so_far is None else jax.tree.map(jnp.add, so_far, terms)
