import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oddgrid.grpo import Settings, speed
from oddgrid.grpo.batching import Batcher, Split, measure
from oddgrid.grpo.policy import load_policy
from oddgrid.grpo.step import GrpoStep, Judge, Lesson
from oddgrid.runtime.placement import STRATEGIES, Kind
from oddgrid.vlm import open_pretrained
from tests.grpo.tasks import Lengths


class Trainer:
    def __init__(self, folder, devices=1, micro_batch=8, updates=1, buckets=1, strategy="pmap", **sections):
        grpo = {"prompts": 8 * updates, "updates": updates, "max_reply_tokens": 12, "temperature": 0.7}
        settings = Settings.from_config(sections | {"grpo": grpo | sections.get("grpo", {})})
        base = open_pretrained(folder, compute=settings.model.compute("cpu"))
        # Many stop tokens, so that replies end at uneven lengths.
        base = dataclasses.replace(base, config=dataclasses.replace(base.config, stop_tokens=tuple(range(20, 60))))
        self.policy, trainable = load_policy(base, settings, STRATEGIES[strategy](jax.devices()[:devices]))
        examples = Lengths().load().train
        self.batcher = Batcher(examples, measure(examples, base.processor, 99), buckets, base.processor, base.config)
        self.split = Split.of("prompts", 8 * updates, updates, devices, micro_batch)
        self.grpo = GrpoStep(self.policy, settings, Judge(Lengths()), self.batcher.buckets[-1].tokens)
        self.initial = jax.tree.map(np.array, trainable)
        self.state = self.grpo.start(trainable)

    def explore(self, step):
        indices = [(step * 5 + n) % 24 for n in range(self.split.prompts)]
        return self.grpo.explore(self.state, self.batcher.updates(indices, self.split), step)

    def step(self, step):
        experience = self.explore(step)
        self.state, metrics = self.grpo.learn(self.state, experience)
        return {
            key: value for key, value in (experience.metrics | metrics).items() if key not in {*speed.TIMED, "padding"}
        }

    def moved(self):
        return {name for name, weight in self.initial.items() if (weight != self.state.trainable[name]).any()}


@pytest.mark.parametrize("strategy", ["pmap", "fsdp"])
def test_one_device_and_four_make_the_same_update(tiny_folder, strategy, monkeypatch):
    options = {"updates": 2, "objective": {"clip_low": 0.999, "clip_high": 1.001}, "grpo": {"learning_rate": 1e-4}}
    # Too little memory for a gathered copy, so that FSDP decodes from shards. tests/pods has the other way.
    monkeypatch.setattr("oddgrid.runtime.chips.memory", lambda device: 1)
    one = Trainer(tiny_folder, **options)
    four = Trainer(tiny_folder, devices=4, micro_batch=1, strategy=strategy, **options)
    assert four.policy.sampler_kind is Kind.SHARED
    for part in (four.state.trainable, four.state.reference, four.state.optimizer[0].nu):
        held = sum(weight.addressable_shards[0].data.size for weight in part.values())
        assert held / sum(weight.size for weight in part.values()) == pytest.approx(
            0.25 if strategy == "fsdp" else 1, abs=0.02
        )
    assert len(np.unique(four.explore(0).updates[0][0].rollout.replies.lengths)) > 3
    same = four.batcher.updates([0] * 16, four.split)
    rollouts = [rollout for step in (0, 1) for *_, rollout in four.grpo.explore(four.state, same, step).updates[0]]
    tokens = np.concatenate([np.reshape(rollout.replies.tokens, (-1, 12)) for rollout in rollouts])
    assert len(np.unique(tokens, axis=0)) > 0.9 * len(tokens), "every step, prompt and reply has its own key"
    for step in range(2):
        metrics = one.step(step)
        assert four.step(step) == pytest.approx(metrics, rel=2e-3, abs=1e-5)
        assert metrics["clipped"] > 0, "the second update is off the sampling policy"
    # Adam's first moment is linear in the gradients, where the weights would only show their signs.
    for name, expected in one.state.optimizer[0].mu.items():
        found = np.asarray(four.state.optimizer[0].mu[name])
        np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max(), err_msg=name)
    assert one.moved() == four.moved() == set(one.initial)


def test_ratio_is_one_compilations_are_few_and_a_bad_update_is_skipped(tiny_folder):
    trainer = Trainer(tiny_folder, micro_batch=4, buckets=2, objective={"clip_low": 1.0, "clip_high": 1.0})
    compiled = []

    def count(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(count)
    rows = [trainer.step(step) for step in range(8)]
    jax.monitoring.unregister_event_duration_listener(count)
    # Prefill, score and reinforce for each bucket; decode, zeros and apply; and perhaps reward and advantages.
    assert 9 <= len(compiled) <= 11
    assert all(row["clipped"] == 0 and row["sampler_gap"] < 1e-4 and row["skipped_updates"] == 0 for row in rows)
    assert rows[0]["kl"] == pytest.approx(0, abs=1e-9) and rows[-1]["kl"] > 0

    before, experience = jax.tree.map(np.array, trainer.state), trainer.explore(0)
    *prompts, rollout = experience.updates[0][0]
    poisoned = [[Lesson(*prompts, rollout._replace(advantages=rollout.advantages * jnp.nan))]]
    after, metrics = trainer.grpo.learn(trainer.state, dataclasses.replace(experience, updates=poisoned))
    assert metrics["skipped_updates"] == 1
    jax.tree.map(np.testing.assert_array_equal, after, before)


def test_small_updates_survive_bfloat16_and_a_frozen_tower_stays_out(tiny_folder):
    trainer = Trainer(
        tiny_folder, model={"dtype": "bfloat16", "train_vision": False, "remat": True}, objective={"name": "gspo"}
    )
    assert trainer.step(0)["sampler_gap"] < 0.1
    assert trainer.moved() == set(trainer.initial) and all(name.startswith("tower.") for name in trainer.policy.frozen)
    change = np.abs(trainer.state.trainable["decoder.norm.scale"] - trainer.initial["decoder.norm.scale"])
    assert 5e-7 < np.median(change) < 2e-6 and not any(name.startswith("tower.") for name in trainer.initial)


def test_keeping_the_towers_activations_gives_the_gradient_of_running_it_again(tiny_folder):
    kept, again = Trainer(tiny_folder), Trainer(tiny_folder, micro_batch=4)
    assert kept.explore(0).updates[0][0].rollout.pullback and not again.explore(0).updates[0][0].rollout.pullback
    assert kept.step(0) == pytest.approx(again.step(0), rel=2e-3, abs=1e-5)
    for name, expected in again.state.optimizer[0].mu.items():
        found = kept.state.optimizer[0].mu[name]
        np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max(), err_msg=name)
