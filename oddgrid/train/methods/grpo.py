"""GRPO and its variants: sample a group of episodes for each prompt, and favour those that beat the group's mean."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from oddgrid.io.files import Json
from oddgrid.io.threads import in_groups
from oddgrid.rollout import Outcome, Sampling
from oddgrid.train.advantages import centred_rewards, group_advantages
from oddgrid.train.batching import Branch, Group, TrainingBatch, group_turns
from oddgrid.train.env import Grades, grade, own_metrics
from oddgrid.train.losses import loss_sums, loss_weight
from oddgrid.train.methods.base import Method, Rollout, Scores, Slot, StepContext, Sums
from oddgrid.train.task import Example
from oddgrid.vlm.messages import transcript

_QUOTED_REPLIES = 4


class _Sampled(NamedTuple):
    example: Example
    outcomes: Sequence[Outcome]
    grades: Grades

    @property
    def tied(self) -> bool:
        return not np.ptp(self.grades.rewards)


class Grpo(Method):
    samples = True
    metrics = ("loss", "kl", "entropy", "clipped", "sampler_gap")

    def collect(self, slots: Sequence[Slot], context: StepContext) -> list[Rollout]:
        """A skipped zero-variance group gets no forward or backward pass, but still counts in the loss's mean.

        The first group of each update is never skipped, so that the loss metrics always have a value.
        """
        objective, grpo, rollouts = self.settings.objective, self.settings.grpo, []
        may_skip = objective.skip_zero_variance or not objective.kl_weight
        for slot, sampled in zip(slots, self._sample(slots, context), strict=True):
            rollout = self._rollout(sampled)
            if may_skip and sampled.tied and slot.place % (grpo.prompts // grpo.updates):
                lengths = np.array([len(branch.tokens) for group in rollout.groups for branch in group.branches])
                weight = float(loss_weight(lengths, grpo.max_reply_tokens, objective))
                rollout = dataclasses.replace(rollout, groups=[], skipped=weight)
            rollouts.append(rollout)
        return rollouts

    def loss(self, scores: Scores, batch: TrainingBatch, on_policy: Array) -> Sums:
        objective, real, fixed = self.settings.objective, batch.mask, jax.lax.stop_gradient(scores.logp)
        # In a step's first update the ratio is exactly 1, whatever rounding lies between the two passes.
        old_logp = jnp.where(on_policy, fixed, batch.sampler_logp)
        terms = loss_sums(scores.logp, old_logp, scores.reference_logp, batch.weights, batch.lengths, objective)
        return {
            "loss": (terms.policy + objective.kl_weight * terms.kl, terms.weight),
            "kl": (terms.kl, terms.weight),
            "entropy": (scores.entropy.sum(where=real), real.sum()),
            "clipped": (terms.clipped, terms.weight),
            "sampler_gap": (on_policy * jnp.abs(fixed - batch.sampler_logp).sum(where=real), on_policy * real.sum()),
        }

    def _advantages(self, rewards: Float[np.ndarray, "prompts replies"]) -> Float[Array, "prompts replies"]:
        return group_advantages(rewards)

    def _carries_loss(self, outcome: Outcome) -> bool:
        return True

    def _sample(self, slots: Sequence[Slot], context: StepContext, attempt: int = 0) -> list[_Sampled]:
        grpo, episodes = self.settings.grpo, []
        for place, example in slots:
            episode = self.env.episode(example)
            keys = _keys(self.settings.seed, context.step, place + attempt * grpo.prompts, grpo.replies)
            for high, low in np.asarray(keys).tolist():
                episodes.append(dataclasses.replace(episode, sampling=Sampling(grpo.temperature, high << 32 | low)))
        groups = in_groups(context.run_episodes(episodes), grpo.replies)
        return [
            _Sampled(example, outcomes, grade(self.env, example, outcomes))
            for (_, example), outcomes in zip(slots, groups, strict=True)
        ]

    def _rollout(self, sampled: _Sampled) -> Rollout:
        example, outcomes, grades = sampled
        metrics: dict[str, Any] = {
            "reward": grades.rewards,
            **{f"reward_{name}": part for name, part in grades.parts.items() if len(grades.parts) > 1},
            "accuracy": grades.accuracies,
            "flat_groups": sampled.tied,
            "reply_tokens": [sum(turn.reply.reply_tokens for turn in outcome.turns) for outcome in outcomes],
            "cut_off": [any(turn.reply.is_cut_off for turn in outcome.turns) for outcome in outcomes],
        }
        samples = [
            {"id": example.id, "target": example.target, "reply": outcome.response, "reward": round(reward, 4)}
            for outcome, reward in zip(outcomes[:_QUOTED_REPLIES], grades.rewards.tolist(), strict=False)
        ]
        means = {name: float(np.mean(values, dtype=float)) for name, values in metrics.items()}
        return Rollout(
            self._groups(sampled), means | own_metrics(self.env, example, outcomes), samples, self._log(sampled)
        )

    def _log(self, sampled: _Sampled) -> Json:
        example, outcomes, grades = sampled
        advantages = np.asarray(self._advantages(grades.rewards[None]))[0]
        replies = [
            {
                "reply": outcome.response,
                **({"turns": [turn.reply.text for turn in outcome.turns]} if len(outcome.turns) > 1 else {}),
                "reward": round(grades.rewards[n].item(), 6),
                "parts": {name: round(part[n].item(), 6) for name, part in grades.parts.items()},
                "advantage": round(advantages[n].item(), 6),
                "tokens": sum(turn.reply.reply_tokens for turn in outcome.turns),
                "finish_reason": outcome.turns[-1].reply.finish_reason if outcome.turns else "",
            }
            for n, outcome in enumerate(outcomes)
        ]
        return {"id": example.id, "prompt": transcript(example.prompt), "target": example.target, "replies": replies}

    def _groups(self, sampled: _Sampled) -> list[Group]:
        """Every reply of an episode has the episode's advantage. A call for the probabilities of choices has none."""
        advantages = np.asarray(self._advantages(sampled.grades.rewards[None]))[0].tolist()
        turns = [
            (reply.prompt, Branch(reply.tokens, advantage, logp=reply.logp))
            for outcome, advantage in zip(sampled.outcomes, advantages, strict=True)
            for reply in (turn.reply for turn in outcome.turns)
            if reply.prompt and self._carries_loss(outcome)
        ]
        return group_turns(sampled.example.id, turns, self.processor.config)


class DrGrpo(Grpo):
    """Advantages are not divided by the group's deviation. `loss_sums` has the other difference."""

    def _advantages(self, rewards: Float[np.ndarray, "prompts replies"]) -> Float[Array, "prompts replies"]:
        return centred_rewards(rewards)

    def loss(self, scores: Scores, batch: TrainingBatch, on_policy: Array) -> Sums:
        sums = super().loss(scores, batch, on_policy)
        return sums | {name: (sums[name][0], batch.mask.sum()) for name in ("kl", "clipped")}  # Logged per real token.


class Dapo(Grpo):
    """Replaces each zero-variance group with a new prompt's, and leaves cut-off episodes out of the loss."""

    def collect(self, slots: Sequence[Slot], context: StepContext) -> list[Rollout]:
        """The metrics describe the prompts before resampling, since the groups that are kept are a biased sample.

        The group that is logged is the one that is trained on.
        """
        first = self._sample(slots, context)
        kept, attempts = list(first), [0] * len(slots)
        for attempt in range(1, self.settings.objective.max_resamples + 1):
            if not (tied := [index for index, sampled in enumerate(kept) if sampled.tied]):
                break
            others = [Slot(place := slots[index].place, context.substitute(place, attempt)) for index in tied]
            for index, sampled in zip(tied, self._sample(others, context, attempt), strict=True):
                kept[index], attempts[index] = sampled, attempt
        rollouts = []
        for before, last, count in zip(first, kept, attempts, strict=True):
            rollout = self._rollout(last)
            metrics = (self._rollout(before) if count else rollout).metrics
            metrics = metrics | {"resamples": count, "dropped_groups": last.tied}
            rollouts.append(dataclasses.replace(rollout, groups=[] if last.tied else rollout.groups, metrics=metrics))
        return rollouts

    def _carries_loss(self, outcome: Outcome) -> bool:
        return all(turn.reply.finish_reason != "length" for turn in outcome.turns)


@functools.partial(jax.jit, static_argnames="replies")
def _keys(seed: int, step: int, place: int, replies: int) -> UInt32[Array, "replies 2"]:
    key = functools.reduce(jax.random.fold_in, (step, place), jax.random.key(seed, impl="threefry2x32"))
    return jax.random.key_data(jax.random.split(key, replies))
