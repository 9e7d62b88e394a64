"""One training step, as the host runs it: sample, reward, then update."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from oddgrid.grpo.advantages import group_advantages
from oddgrid.grpo.batching import MicroBatch, reply_bucket
from oddgrid.grpo.optimizer import grpo_optimizer, warmup_optimizer
from oddgrid.grpo.policy import Policy
from oddgrid.grpo.programs import Programs, Report, Rollout, TrainState
from oddgrid.grpo.settings import Settings
from oddgrid.grpo.task import Example, Task
from oddgrid.runtime.errors import require
from oddgrid.runtime.files import Json
from oddgrid.vlm import PromptBatch, Replies
from oddgrid.vlm.model import Weights

Updates = Sequence[Sequence[MicroBatch]]


class Judge:
    """A task's reward and score for groups of replies."""

    def __init__(self, task: Task) -> None:
        self._task, self._reward = task, jax.jit(task.reward)

    def __call__(self, examples: Sequence[Example], groups: Sequence[Sequence[str]]) -> tuple[np.ndarray, np.ndarray]:
        def each(judge: Callable[[Example, str], object]) -> np.ndarray:
            return np.array(
                [[judge(example, reply) for reply in group] for example, group in zip(examples, groups, strict=True)],
                np.float32,
            )

        rewards = np.asarray(self._reward(each(self._task.parse)))
        for example, own in zip(examples, np.isfinite(rewards).all(axis=1), strict=True):
            require(own, f"The task gave a reward that is not finite, for example {example.id!r}.")
        return rewards, each(self._task.score)


class WarmupStep:
    """Supervised learning on the examples' targets."""

    def __init__(self, policy: Policy, settings: Settings) -> None:
        self._policy, self._limit = policy, settings.grpo.max_reply_tokens
        self._programs = Programs(policy.config, settings, warmup_optimizer(settings), policy.placement)
        self._encode = functools.lru_cache(maxsize=4096)(policy.processor.encode_reply)

    def start(self, trainable: Weights) -> TrainState:
        return TrainState(trainable, {}, self._programs.start(trainable))

    def __call__(self, state: TrainState, updates: Updates) -> tuple[TrainState, Json]:
        """Donates `state`."""
        programs, frozen, split = self._programs, self._policy.frozen, self._policy.placement.split
        (batches,) = updates
        so_far = programs.zeros(state.trainable)
        for batch in batches:
            so_far = programs.imitate(so_far, state.trainable, frozen, *split((batch.prompts, self._targets(batch))))
        trainable, optimizer, report = programs.apply(state.trainable, state.optimizer, so_far)
        metrics = _update_metrics([report])
        return TrainState(trainable, {}, optimizer), {
            k: metrics[k] for k in ("loss", "entropy", "gradient_norm", "skipped_updates")
        }

    def _targets(self, batch: MicroBatch) -> Replies:
        targets = [self._encode(example.target) for example in batch.examples]
        lengths = np.array([[len(target)] for target in targets], np.int32)
        tokens = np.zeros((len(targets), 1, reply_bucket(lengths.max(), self._limit)), np.int32)
        for row, target in zip(tokens[:, 0], targets, strict=True):
            row[: len(target)] = target
        return Replies(tokens, lengths, np.zeros(tokens.shape, np.float32))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Experience:
    """A step's sampled replies, on the devices, as micro-batches within updates."""

    updates: Sequence[Sequence[tuple[PromptBatch, Rollout]]]
    metrics: Json
    samples: Sequence[Json]


class GrpoStep:
    def __init__(self, policy: Policy, settings: Settings, judge: Judge) -> None:
        self._policy, self._settings, self._judge = policy, settings, judge
        self._programs = Programs(policy.config, settings, grpo_optimizer(settings), policy.placement)

    def start(self, trainable: Weights) -> TrainState:
        reference = self._programs.copy_as_reference(trainable) if self._settings.objective.kl_weight else {}
        return TrainState(trainable, reference, self._programs.start(trainable))

    def explore(self, state: TrainState, updates: Updates, step: int) -> Experience:
        """Samples and judges every reply of the step, before any of its updates."""
        programs, frozen, placement = self._programs, self._policy.frozen, self._policy.placement
        batches = [batch for update in updates for batch in update]
        prompts, sampled = [], []
        for batch in batches:
            own, places = placement.split((batch.prompts, batch.places))
            if not self._settings.model.train_vision:
                own = programs.see(state.trainable, frozen, own)
            prompts.append(own)
            sampled.append(programs.sample(state.trainable, frozen, own, places, np.int32(step)))
        replies = [self._trim(placement.join(own)) for own in sampled]

        examples = [example for batch in batches for example in batch.examples]
        texts = [group for own in replies for group in self._decode(own)]
        rewards, scores = self._judge(examples, texts)
        advantages = jax.device_get(group_advantages(rewards))
        rollouts = placement.split(list(map(Rollout, replies, advantages.reshape(len(batches), -1, rewards.shape[1]))))

        pairs, count = list(zip(prompts, rollouts, strict=True)), len(updates[0])
        metrics = {
            "reward": float(rewards.mean()),
            "accuracy": float(scores.mean()),
            "flat_groups": float(np.mean(~advantages.any(axis=1))),
            "reply_tokens": float(np.mean([own.lengths for own in replies])),
        }
        samples = [
            {
                "id": examples[0].id,
                "target": examples[0].target,
                "reply": text,
                "reward": round(float(reward), 4),
            }
            for text, reward in zip(texts[0][:4], rewards[0], strict=False)
        ]
        return Experience([pairs[start : start + count] for start in range(0, len(pairs), count)], metrics, samples)

    def learn(self, state: TrainState, experience: Experience) -> tuple[TrainState, Json]:
        """Makes the step's updates. Donates `state`."""
        programs, frozen, reports = self._programs, self._policy.frozen, []
        trainable, reference, optimizer = state
        for number, batches in enumerate(experience.updates):
            so_far = programs.zeros(trainable)
            for prompts, rollout in batches:
                reference_logp = programs.score(reference, frozen, prompts, rollout.replies) if reference else None
                so_far = programs.reinforce(
                    so_far, trainable, frozen, prompts, rollout, reference_logp, np.bool(number == 0)
                )
            trainable, optimizer, report = programs.apply(trainable, optimizer, so_far)
            reports.append(report)
        return TrainState(trainable, reference, optimizer), _update_metrics(reports)

    def _trim(self, replies: Replies) -> Replies:
        size = reply_bucket(int(replies.lengths.max()), self._settings.grpo.max_reply_tokens)
        return Replies(replies.tokens[..., :size], replies.lengths, replies.logp[..., :size])

    def _decode(self, replies: Replies) -> list[list[str]]:
        return [
            [self._policy.processor.decode(tokens[:length]) for tokens, length in zip(*group, strict=True)]
            for group in zip(replies.tokens, replies.lengths, strict=True)
        ]


def _update_metrics(reports: Sequence[Report]) -> Json:
    reports = jax.device_get(reports)
    sums, first = jax.tree.map(lambda *terms: float(sum(terms)), *(r.sums for r in reports)), reports[0].sums
    return {
        "loss": sums.loss / sums.weight,
        "kl": sums.kl / sums.weight,
        "entropy": sums.entropy / sums.tokens,
        "clipped": sums.clipped / sums.weight,
        # Only the first update scores with the weights that sampled.
        "sampler_gap": float(first.gap / first.tokens),
        "gradient_norm": float(np.mean([report.gradient_norm for report in reports])),
        "skipped_updates": int(sum(report.skipped for report in reports)),
    }
