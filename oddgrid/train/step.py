"""One training step, for every algorithm and task: sample, reward, advantage, update.

`Trainer.step` is the whole of it, and the methods below it are its parts, in order. `loop.py` calls it for each step.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, UInt32

from oddgrid.distributed import hosts
from oddgrid.envs import Env, Example, Group, play
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.rollout import Sampling
from oddgrid.rollout.workers import blaming
from oddgrid.train.algorithms import Algorithm, Objective, Scores
from oddgrid.train.algorithms.algorithm import every_group
from oddgrid.train.algorithms.losses import Sums, is_policy_gradient
from oddgrid.train.batching.listed import ListedReplies
from oddgrid.train.batching.trees import BatchSplit, Tree, trees_of
from oddgrid.train.metrics.groups import Rollout
from oddgrid.train.metrics.speed import Meter
from oddgrid.train.policy.policy import Policy
from oddgrid.train.settings import Settings
from oddgrid.train.teacher import Teacher
from oddgrid.train.update import TrainState, Updater, metric_names
from oddgrid.vlm.model import Weights

# This host's examples of a step, by their places in the whole batch. A place seeds its replies, whatever the hosts.
Batch = Mapping[int, Example]
Substitute = Callable[[int, int], Example]  # For a place and an attempt, another example of the step's stage.
Attempts = dict[int, list[Group]]  # By place, the groups that were tried there. The last is the one that counts.


class Trainer:
    """`--plan` runs this same code on devices that are only described."""

    def __init__(
        self,
        settings: Settings,
        env: Env,
        policy: Policy,
        optimizer: optax.GradientTransformation,
        split: BatchSplit,
        teacher: Teacher | None = None,
        taught_turns: int = 0,
    ) -> None:
        self.settings, self.env, self.policy, self.split, self.teacher = settings, env, policy, split, teacher
        self.algorithm = settings.objective.algorithm()
        self.listed = ListedReplies(self.algorithm, env, policy.processor, settings, taught_turns)
        loss = functools.partial(loss_sums, algorithm=self.algorithm, objective=settings.objective)
        self.updater = Updater(settings, self.algorithm, policy, loss, optimizer, split)

    @property
    def resamples(self) -> bool:
        return self.algorithm.keep is not every_group

    def step(
        self, state: TrainState, step: int, batch: Batch, substitute: Substitute
    ) -> tuple[TrainState, dict[int, Rollout], Json]:
        """The new state, the rollouts that it learned from, and the metrics of its updates. Donates `state`."""
        meter = Meter()
        with meter.phase("sample"):
            groups = self.sample_and_reward(state.trainable, step, batch, substitute)
        with meter.phase("reference"):
            groups = self.consult_teacher(state.reference, groups)
        rollouts = self.advantages(groups)
        state, metrics = self.update(state, rollouts, meter)
        return state, rollouts, metrics

    def sample_and_reward(self, weights: Weights, step: int, batch: Batch, substitute: Substitute) -> Attempts:
        """A graded group of replies for each place. One that the algorithm would not keep is followed by another."""
        if not self.algorithm.samples:  # Under SFT and the exact method, the task lists the replies.
            return {place: [self.listed.group(example)] for place, example in batch.items()}

        attempts: Attempts = {place: [] for place in batch}
        wanted = batch
        with self.policy.serving(weights, self.settings.parallel.sample_batch * self.settings.grpo.replies):
            for attempt in range(1 + self.settings.objective.max_resamples):
                for place, group in self._play(step, wanted, attempt).items():
                    attempts[place].append(group)
                rejected = [place for place in wanted if not self.algorithm.keep(attempts[place][-1].rewards)]
                wanted = {place: substitute(place, attempt + 1) for place in rejected}
                if not wanted:
                    break
        return attempts

    def _play(self, step: int, batch: Batch, attempt: int) -> dict[int, Group]:
        """`play` samples each example's episodes, and rewards a group as soon as it has ended."""
        grpo, places, groups = self.settings.grpo, list(batch), {}

        def samplings(place: int) -> list[Sampling]:
            keys = _reply_keys(self.settings.seed, step, place + attempt * grpo.prompts, grpo.replies)
            return [Sampling(grpo.temperature, high << 32 | low) for high, low in np.asarray(keys).tolist()]

        asked = [(example, samplings(place)) for place, example in batch.items()]
        workers = self.settings.parallel.workers
        for number, group in play(self.env, asked, self.policy.model, workers, keep_images=bool(self.teacher)):
            group.require_answers()
            groups[places[number]] = group
        return groups

    def consult_teacher(self, reference: Weights, attempts: Attempts) -> Attempts:
        """In distillation, the groups that count get the teacher's log-probability of each of their tokens."""
        if not self.teacher:
            return attempts
        scored = self.teacher.score(reference, {place: own[-1] for place, own in attempts.items()})
        return {place: [*own[:-1], scored[place]] for place, own in attempts.items()}

    def advantages(self, attempts: Attempts) -> dict[int, Rollout]:
        """From the rewards of the whole batch, on every host, since an algorithm may compare one group with others."""
        if not self.algorithm.samples:
            return {place: Rollout(own, self.listed.advantages(own[0]), True) for place, own in attempts.items()}

        own_rewards = [(place, own[-1].rewards.tolist()) for place, own in attempts.items()]
        by_place = dict(pair for pairs in hosts.gather(own_rewards) for pair in pairs)
        rewards = np.array([by_place[place] for place in sorted(by_place)], np.float32)
        assert self.algorithm.advantages is not None
        with blaming("The algorithm's advantages"):
            advantages = np.asarray(self.algorithm.advantages(rewards))
        require(
            advantages.shape == rewards.shape and np.isfinite(advantages).all(),
            f"The algorithm must give a finite advantage for each of its {rewards.shape} rewards.",
        )
        rows = dict(zip(sorted(by_place), advantages, strict=True))
        return {
            place: Rollout(own, rows[place], self.algorithm.keep(own[-1].rewards)) for place, own in attempts.items()
        }

    def update(self, state: TrainState, rollouts: Mapping[int, Rollout], meter: Meter) -> tuple[TrainState, Json]:
        """Makes `grpo.updates` updates, each from its share of the batch. Donates `state`."""
        reports, share = [], self.split.prompts // self.split.updates
        for update in range(self.split.updates):
            trees, skipped = list[Tree](), 0.0
            for place, rollout in rollouts.items():
                if place // share != update or not rollout.is_kept:
                    continue
                own = trees_of(rollout.attempts[-1], rollout.advantages, self.algorithm.mask, self.policy.config)
                is_first = place % share == 0  # It always takes the pass, so that the loss's metrics have a value.
                if self._may_skip(rollout) and not is_first:
                    skipped += self._divisor(own)
                else:
                    trees += own
            state, report = self.updater.update(state, trees, skipped, meter, on_policy=update == 0)
            reports.append(report)
        return state, self.updater.metrics(reports, meter)

    def _may_skip(self, rollout: Rollout) -> bool:
        """A group without advantages has no gradient under our losses, unless there is a KL term or a bonus."""
        objective = self.settings.objective
        has_no_gradient = is_policy_gradient(self.algorithm.loss) and not (
            objective.kl_weight or objective.entropy_weight
        )
        is_allowed = self.algorithm.samples and (has_no_gradient or objective.skip_zero_variance)
        learns_from_ties = self.algorithm.group_loss or self.algorithm.has_teacher
        return is_allowed and not learns_from_ties and not rollout.advantages.any()

    def _divisor(self, trees: Sequence[Tree]) -> float:
        """What skipped replies add to the loss's divisor, so that the update is as it would be with them."""
        lengths = np.array([[len(branch.tokens) for tree in trees for branch in tree.branches]])
        return float(self.algorithm.normaliser(lengths, self.settings.grpo.max_reply_tokens)[1].sum())


def loss_sums(scores: Scores, algorithm: Algorithm, objective: Objective) -> Sums:
    """The loss of a micro-batch, and its metrics. `Updater` takes the gradient of "loss"."""
    if algorithm.group_loss:
        return algorithm.group_loss(scores)
    terms = algorithm.loss(scores)
    terms = dict(terms) if isinstance(terms, Mapping) else {"loss": terms}
    loss = terms.pop("loss")
    if jnp.shape(loss) != scores.logp.shape:
        raise ValueError(f"a loss must have a value for each token, {scores.logp.shape}, and not {jnp.shape(loss)}")
    if objective.kl_weight:
        loss += objective.kl_weight * scores.kl
    if objective.entropy_weight:
        loss -= objective.entropy_weight * scores.entropy
    if algorithm.samples:
        terms["kl"] = scores.kl

    weights, divisors = algorithm.normaliser(scores.lengths, scores.mask.shape[-1])
    weights = jnp.where(scores.mask, weights[..., None], 0.0)

    def total(term: Array) -> Array:
        return jnp.sum(weights * jnp.where(scores.mask, term, 0))

    return {
        "loss": (total(loss), divisors.sum()),
        "entropy": (scores.entropy.sum(), scores.mask.sum()),
        **{name: (total(term), weights.sum()) for name, term in terms.items()},
    }


def check_loss(settings: Settings) -> None:
    """Refuses a user's loss that fails, before the long work begins."""
    objective = settings.objective
    metric_names(functools.partial(loss_sums, algorithm=objective.algorithm(), objective=objective))


@functools.partial(jax.jit, static_argnames="replies")
def _reply_keys(seed: int, step: int, place: int, replies: int) -> UInt32[Array, "replies 2"]:
    key = functools.reduce(jax.random.fold_in, (step, place), jax.random.key(seed, impl="threefry2x32"))
    return jax.random.key_data(jax.random.split(key, replies))
