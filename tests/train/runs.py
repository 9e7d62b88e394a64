"""Small runs, and a step that is taken by hand."""

import dataclasses

import jax
import numpy as np
import safetensors.numpy

from oddgrid.distributed.placement import STRATEGIES
from oddgrid.envs.env import as_env, most_turns
from oddgrid.train import Settings
from oddgrid.train import step as one_step
from oddgrid.train.batching.buckets import choose_buckets, measure
from oddgrid.train.batching.trees import BatchSplit, trees_of
from oddgrid.train.metrics import speed
from oddgrid.train.metrics.groups import describe_listed, describe_sampled
from oddgrid.train.optimizer import main_optimizer
from oddgrid.train.policy.policy import Policy, load_weights
from oddgrid.train.teacher import Teacher
from oddgrid.vlm import open_pretrained
from tests.helpers import read_rows


def config(**changes):
    sections = {
        "task": {"name": "tests.train.tasks:Digits"},
        "model": {"tiny": {"width": 16, "layers": 1, "vision_layers": 1, "heads": 2, "patch": 8}},
        "warmup": {"steps": 0, "prompts": 4, "validate_every": 2, "learning_rate": 1e-3},
        "grpo": {"steps": 5, "prompts": 4, "updates": 1, "max_reply_tokens": 4, "learning_rate": 1e-3},
        "objective": {},
        "parallel": {"buckets": 1},
        "checkpoint": {"every": 2},
        "logging": {},
    }
    return {name: section | changes.get(name, {}) for name, section in sections.items()}


def timeless(workdir):
    return [{k: v for k, v in row.items() if k not in speed.TIMED} for row in read_rows(workdir / "metrics.jsonl")]


def exported(workdir, folder="export"):
    return safetensors.numpy.load_file(workdir / folder / "model.safetensors")


def assert_same_run(found, expected):
    assert timeless(found) == timeless(expected)
    assert read_rows(found / "rollouts.jsonl") == read_rows(expected / "rollouts.jsonl")
    jax.tree.map(np.testing.assert_array_equal, exported(found), exported(expected))


class Trainer:
    def __init__(
        self,
        folder,
        env,
        devices=1,
        micro_batch=8,
        updates=1,
        buckets=1,
        strategy="pmap",
        stops=None,
        teacher=None,
        **sections,
    ):
        grpo = {"prompts": 8 * updates, "updates": updates, "max_reply_tokens": 12, "temperature": 0.7}
        settings = Settings.from_config(sections | {"grpo": grpo | sections.get("grpo", {})})
        base = open_pretrained(folder, compute=settings.model.compute(jax.devices()))
        if stops:
            base = dataclasses.replace(base, config=dataclasses.replace(base.config, stop_tokens=tuple(stops)))
        placement = STRATEGIES[strategy](jax.devices()[:devices])
        model, frozen, trainable = load_weights(base, settings, placement)
        self.examples = env.load().train
        self.sizes = measure(self.examples, base.processor, 99)
        self.policy = Policy(
            model,
            base.processor,
            frozen,
            placement,
            settings,
            choose_buckets(self.sizes, buckets),
            most_turns(settings.task),
        )
        split = BatchSplit.of("prompts", settings.grpo.prompts, updates, devices, micro_batch)
        optimizer, has_teacher = main_optimizer(settings.grpo, settings.optimizer), settings.objective.name == "distill"
        teacher = Teacher(settings, env, self.policy, teacher) if has_teacher else None
        self.runner = one_step.Trainer(settings, as_env(env, ""), self.policy, optimizer, split, teacher)
        self.initial = jax.tree.map(np.array, trainable)
        self.state = self.runner.updater.start(trainable)

    def collect(self, step, indices=None):
        indices = indices or [(step * 5 + n) % 24 for n in range(self.runner.split.prompts)]
        dealt = self.runner.split.deal([self.sizes[index] for index in indices], 0, 1)
        batch = {place: self.examples[indices[place]] for place in dealt}
        groups = self.runner.sample_and_reward(self.state.trainable, step, batch, lambda at, n: self.examples[at + n])
        return self.runner.advantages(self.runner.consult_teacher(self.state.reference, groups))

    def described(self, rollouts):
        if not (rollouts and self.runner.algorithm.samples):
            return describe_listed(rollouts)
        return describe_sampled(rollouts, 0, None, resamples=self.runner.resamples)

    def learn(self, rollouts):
        self.state, metrics = self.runner.update(self.state, rollouts, speed.Meter())
        metrics = self.described(rollouts).metrics | metrics
        return {k: v for k, v in metrics.items() if k not in {*speed.TIMED, "padding"}}

    def trees(self, rollouts):
        mask, kept = self.runner.algorithm.mask, [one for one in rollouts.values() if one.is_kept]
        return [tree for one in kept for tree in trees_of(one.attempts[-1], one.advantages, mask, self.policy.config)]

    def passed(self, monkeypatch):
        """A list that gets the trees which take the gradient's pass."""
        trees, update = [], self.runner.updater.update
        monkeypatch.setattr(
            self.runner.updater, "update", lambda s, own, *a, **k: trees.extend(own) or update(s, own, *a, **k)
        )
        return trees

    def step(self, step):
        return self.learn(self.collect(step))

    def moved(self):
        return {name for name, weight in self.initial.items() if (weight != self.state.trainable[name]).any()}

    def moments(self):
        """Adam's first moment is linear in the gradients, where the weights would only show their signs."""
        return jax.device_get(self.state.optimizer[0].mu)


def assert_same_gradients(found, expected):
    for name, moment in expected.moments().items():
        np.testing.assert_allclose(found.moments()[name], moment, atol=2e-3 * np.abs(moment).max(), err_msg=name)
