"""One training step, as the host runs it: sample, reward, then update."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from oddgrid.grpo.advantages import group_advantages
from oddgrid.grpo.batching import MicroBatch, decoded_together, reply_bucket
from oddgrid.grpo.optimizer import grpo_optimizer, warmup_optimizer
from oddgrid.grpo.policy import Policy
from oddgrid.grpo.programs import Learning, Pullback, Report, Rollout, Sampling, TrainState
from oddgrid.grpo.settings import Settings
from oddgrid.grpo.speed import Meter, step_flops
from oddgrid.grpo.task import Example, Task
from oddgrid.runtime import chips, hosts
from oddgrid.runtime.errors import require
from oddgrid.runtime.files import Json
from oddgrid.runtime.threads import in_groups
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
        self._programs = Learning(policy.config, settings, warmup_optimizer(settings), policy.placement)
        self._encode = functools.lru_cache(maxsize=4096)(policy.processor.encode_reply)

    def start(self, trainable: Weights) -> TrainState:
        return TrainState(trainable, {}, self._programs.start(trainable))

    def shapes(self, trainable: Weights) -> TrainState:
        """What `start` would give, with nothing allocated."""
        return self._programs.state_shapes(trainable, with_reference=False)

    def __call__(self, state: TrainState, updates: Updates) -> tuple[TrainState, Json]:
        """Donates `state`."""
        programs, frozen, split = self._programs, self._policy.frozen, self._policy.placement.split
        (batches,) = updates
        targets = [[self._encode(example.target) for example in batch.examples] for batch in batches]
        so_far = programs.zeros(state.trainable)
        for batch, own, size in zip(
            batches, targets, _agree([max(map(len, own)) for own in targets], self._limit), strict=True
        ):
            so_far = programs.imitate(so_far, state.trainable, frozen, *split((batch.prompts, _as_replies(own, size))))
        trainable, optimizer, report = programs.apply(state.trainable, state.optimizer, so_far)
        metrics = _update_metrics([report])
        return TrainState(trainable, {}, optimizer), {
            k: metrics[k] for k in ("loss", "entropy", "gradient_norm", "skipped_updates")
        }


def _as_replies(targets: Sequence[np.ndarray], size: int) -> Replies:
    tokens = np.stack([np.pad(target, (0, size - len(target))) for target in targets])[:, None]
    lengths = np.array([[len(target)] for target in targets], np.int32)
    return Replies(tokens, lengths, np.zeros(tokens.shape, np.float32))  # type: ignore[arg-type]


def _agree(longest: Sequence[int], limit: int) -> list[int]:
    """Each micro-batch's reply bucket, from its longest reply on any host: all must run the same program."""
    return [reply_bucket(max(lengths), limit) for lengths in zip(*hosts.gather(longest), strict=True)]


class Lesson(NamedTuple):
    """One micro-batch, on the devices."""

    prompts: PromptBatch  # For the reference, which has a tower of its own if the tower learns.
    seen: PromptBatch  # For the policy.
    rollout: Rollout


@dataclass(frozen=True)
class Experience:
    """A step's sampled replies, as micro-batches within updates."""

    updates: Sequence[Sequence[Lesson]]
    metrics: Json
    samples: Sequence[Json]
    meter: Meter


class GrpoStep:
    def __init__(self, policy: Policy, settings: Settings, judge: Judge, longest: int) -> None:
        """`longest` is the tokens of the largest bucket."""
        config, placement = policy.config, policy.placement
        self._policy, self._settings, self._judge = policy, settings, judge
        self._sampling = Sampling(config, settings, placement, policy.sampler_kind, longest)
        self._learning = Learning(config, settings, grpo_optimizer(settings), placement)
        self._peak_rate = chips.peak_rate(placement.own_devices[0], config.compute.dtype) * len(placement.devices)

    def start(self, trainable: Weights) -> TrainState:
        reference = self._learning.copy_as_reference(trainable) if self._settings.objective.kl_weight else {}
        return TrainState(trainable, reference, self._learning.start(trainable))

    def shapes(self, trainable: Weights) -> TrainState:
        return self._learning.state_shapes(trainable, with_reference=bool(self._settings.objective.kl_weight))

    def explore(self, state: TrainState, updates: Updates, step: int) -> Experience:
        """Samples and judges every reply of the step, before any of its updates."""
        batches, meter = [batch for update in updates for batch in update], Meter()
        with meter.phase("sample"):
            weights = self._policy.sampler_weights(state.trainable)
            prompts, seen, pullback = self._see(state, weights, batches)
            replies = self._sample(weights, seen, batches, step)
            sizes = _agree([int(own.lengths.max()) for own in replies], self._settings.grpo.max_reply_tokens)
            replies = [
                Replies(r.tokens[..., :n], r.lengths, r.logp[..., :n]) for r, n in zip(replies, sizes, strict=True)
            ]
            examples = [example for batch in batches for example in batch.examples]
            texts = [group for own in replies for group in self._texts(own)]
            rewards, scores = self._judge(examples, texts)
            advantages = jax.device_get(group_advantages(rewards))
            rollouts = self._policy.placement.split(
                list(map(Rollout, replies, advantages.reshape(len(batches), -1, rewards.shape[1])))
            )

        means = {
            "reward": rewards,
            "accuracy": scores,
            "flat_groups": ~advantages.any(axis=1),
            "reply_tokens": [own.lengths for own in replies],
        }
        samples = [
            {"id": examples[0].id, "target": examples[0].target, "reply": text, "reward": round(float(reward), 4)}
            for text, reward in zip(texts[0][:4], rewards[0], strict=False)
        ]
        own_means = [float(np.mean(values, dtype=float)) for values in means.values()]
        all_means, all_work, all_samples = zip(
            *hosts.gather([own_means, self._work(batches, replies, kept=bool(pullback)), samples]), strict=True
        )
        meter.tokens, meter.flops, meter.padded_flops = np.sum(all_work, axis=0).tolist()
        metrics = dict(zip(means, np.mean(all_means, axis=0).tolist(), strict=True))  # Hosts have equal shares.
        lessons = list(map(Lesson, prompts, seen, [rollout._replace(pullback=pullback) for rollout in rollouts]))
        return Experience(in_groups(lessons, len(updates[0])), metrics, all_samples[0], meter)

    def learn(self, state: TrainState, experience: Experience) -> tuple[TrainState, Json]:
        """Makes the step's updates. Donates `state`."""
        programs, frozen, meter, reports = self._learning, self._policy.frozen, experience.meter, []
        trainable, reference, optimizer = state
        for number, batches in enumerate(experience.updates):
            with meter.phase("reference"):
                anchors = [
                    programs.score(reference, frozen, p, own.replies) if reference else None for p, _, own in batches
                ]
                jax.block_until_ready(anchors)
            with meter.phase("update"):
                # Kept activations mean a single micro-batch, whose gradient needs no second copy to be added to.
                so_far = None if batches[0].rollout.pullback else programs.zeros(trainable)
                for (_, prompts, rollout), anchor in zip(batches, anchors, strict=True):
                    so_far = programs.reinforce(
                        so_far, trainable, frozen, prompts, rollout, anchor, np.bool(number == 0)
                    )
                trainable, optimizer, report = programs.apply(trainable, optimizer, so_far)
                del so_far  # Or the next update's would be allocated beside it.
                reports.append(jax.device_get(report))
        return TrainState(trainable, reference, optimizer), _update_metrics(reports) | meter.metrics(self._peak_rate)

    def _see(
        self, state: TrainState, weights: Weights, batches: Sequence[MicroBatch]
    ) -> tuple[list[PromptBatch], list[PromptBatch], Pullback | None]:
        """Puts the prompts on the devices, and runs the tower now if that saves running it again."""
        placement = self._policy.placement
        prompts = placement.split([batch.prompts for batch in batches])
        if not self._settings.model.train_vision:
            seen = [self._sampling.see(weights, own) for own in prompts]
            return seen, seen, None
        # The tower's activations stay in memory through sampling, which is no burden for one micro-batch on a CPU.
        if len(batches) == 1 and placement.strategy == "pmap" and not placement.memory_limit():
            only, pullback = self._learning.see(state.trainable, self._policy.frozen, prompts[0])
            return prompts, [only], pullback
        return prompts, prompts, None

    def _sample(
        self, weights: Weights, prompts: Sequence[PromptBatch], batches: Sequence[MicroBatch], step: int
    ) -> list[Replies]:
        """Each micro-batch's replies, on the host."""
        programs, placement = self._sampling, self._policy.placement
        micro_batch, replies = len(batches[0].places) // len(placement.own_devices), []
        together = decoded_together(len(batches), micro_batch, self._settings.parallel.sample_batch)
        for group in in_groups(range(len(batches)), together):
            prefixes = [programs.prefill(weights, prompts[index]) for index in group]
            places = placement.split([batches[index].places for index in group])
            # Waiting for each group keeps one group's caches in memory at a time.
            replies += placement.join(programs.decode(weights, prefixes, places, np.int32(step)))
            del prefixes
        return replies

    def _texts(self, replies: Replies) -> list[list[str]]:
        return [
            [self._policy.processor.decode(tokens[:length]) for tokens, length in zip(*group, strict=True)]
            for group in zip(replies.tokens, replies.lengths, strict=True)
        ]

    def _work(self, batches: Sequence[MicroBatch], replies: Sequence[Replies], *, kept: bool) -> list[float]:
        """This host's tokens, FLOPs, and FLOPs with padding."""
        flops, work = functools.partial(step_flops, self._policy.config, self._settings, kept=kept), np.zeros(3)
        for batch, own in zip(batches, replies, strict=True):
            padded = flops(batch.bucket, [own.tokens.shape[2]] * own.tokens.shape[1])
            for size, lengths in zip(batch.sizes, own.lengths.tolist(), strict=True):
                work += size.tokens + sum(lengths), flops(size, lengths), padded
        return work.tolist()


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
