"""Conversations of several turns, trained as one token tree."""

import types

import jax
import numpy as np
import pytest

from oddgrid.planning.training import dry_run
from oddgrid.train import Settings
from oddgrid.train.batching import micro_batches
from oddgrid.train.batching import trees as batching
from oddgrid.train.policy.budget import Budget
from oddgrid.vlm import Bucket, Prompt, TinySize, create_tiny
from oddgrid.vlm.catalogue import known_config
from tests.train.runs import Trainer, assert_same_gradients
from tests.train.tasks import Glances, Lengths

UNEVEN = range(20, 90)  # So many stop tokens that a random model's replies end at uneven lengths.


class WithATie(Glances):
    def rewards(self, example, outcomes):
        rewards = super().rewards(example, outcomes)
        return {"length": [0] * len(outcomes)} if example.id == self.load().train[3].id else rewards


def test_a_tree_of_turns_scores_what_was_sampled_and_learns_as_each_turn_alone(tiny_folder, monkeypatch):
    options = {"stops": UNEVEN, "objective": {"kl_weight": 0}, "grpo": {"replies": 4, "max_reply_tokens": 4}}
    shared, alone = (Trainer(tiny_folder, WithATie(), task={"name": Glances.NAME}, **options) for _ in range(2))
    rollouts, trees = shared.collect(0), shared.passed(monkeypatch)
    metrics = shared.learn(rollouts)
    assert len(trees) < 8 and len({len(tree.branches) for tree in trees}) > 1  # Ties are skipped, with no KL term.
    # Equal crops are one copy, and a group's episodes are not copies of one another.
    assert {len(tree.shown.tiles) for tree in trees} <= {2, 3}
    assert all(len({branch.tokens for branch in tree.branches}) > 3 for tree in trees)
    placeholders = set(shared.policy.config.placeholders)
    assert not any(placeholders & set(branch.tokens) for tree in trees for branch in tree.branches)
    assert metrics["sampler_gap"] < 2e-5 and metrics["gradient_norm"] > 0

    def unshared(example, turns, _):
        return [batching.Tree(example, prompt, [branch]) for prompt, branch in turns]

    monkeypatch.setattr("oddgrid.train.batching.trees.join_turns", unshared)
    monkeypatch.setattr(alone.policy, "bucket", lambda _: batching.Bucket(32, 96))  # One compilation.
    assert alone.step(0)["loss"] == pytest.approx(metrics["loss"], abs=1e-5)
    assert_same_gradients(shared, alone)


@pytest.mark.slow
def test_deltanet_learns_from_a_tree_of_turns_under_fsdp_as_on_one_device(tmp_path):
    create_tiny(tmp_path, ["a"], TinySize(width=32, layers=1, vision_layers=1, patch=8, delta_layers=2))
    options = {"stops": UNEVEN, "task": {"name": Glances.NAME}, "grpo": {"replies": 3, "max_reply_tokens": 4}}
    one, four = (Trainer(tmp_path, Glances(), **options | more) for more in ({}, {"devices": 4, "strategy": "fsdp"}))
    assert one.step(0)["sampler_gap"] < 2e-5 and four.step(0)["sampler_gap"] < 2e-5
    assert_same_gradients(four, one)
    assert four.moved() == set(one.initial)


def test_a_plan_holds_every_turn_and_crop(tiny):
    def flops(zooms):
        grpo = {"prompts": 4, "replies": 2, "updates": 1, "max_reply_tokens": 4, "max_prompt_tokens": 24}
        settings = Settings.from_config({"task": {"name": "zoom", "zoom": {"zooms": zooms}}, "grpo": grpo})
        return dry_run(tiny.config, settings, jax.devices()).flops

    assert np.divide(flops(2), flops(0)) > 4


@pytest.mark.parametrize("env", [Glances, pytest.param(Lengths, marks=pytest.mark.slow)])
def test_a_group_that_is_too_large_for_a_device_is_split_and_learns_the_same(tiny_folder, monkeypatch, env):
    options = {"stops": UNEVEN, "objective": {"kl_weight": 0}, "grpo": {"replies": 4, "max_reply_tokens": 4}}
    trainer = Trainer(
        tiny_folder, env(), task={"name": Glances.NAME} if env is Glances else {"name": "oddgrid"}, **options
    )
    rollouts, start = trainer.collect(0), jax.tree.map(jax.numpy.copy, trainer.state)
    whole, moments = trainer.learn(rollouts), trainer.moments()
    most, planned, plan = max(tree.nodes for tree in trainer.trees(rollouts)) // 2, [], micro_batches.plan_micro_batches
    monkeypatch.setattr("oddgrid.train.update.Updater._holds", lambda self, group: group.nodes <= most)
    monkeypatch.setattr(
        "oddgrid.train.update.plan_micro_batches", lambda own, *rest: planned.extend(own) or plan(own, *rest)
    )
    trainer.state = start
    assert trainer.learn(rollouts) == pytest.approx(whole, rel=1e-3, abs=1e-5)
    assert len(planned) > len(rollouts) and all(one.nodes <= most or len(one.branches) == 1 for one in planned)
    assert_same_gradients(trainer, types.SimpleNamespace(moments=lambda: moments))


def test_the_model_of_memory_says_into_how_many_parts():
    config = known_config("Qwen/Qwen3-VL-2B-Instruct")
    settings = Settings.from_config({"model": {"dtype": "bfloat16", "remat": True}, "parallel": {"micro_batch": 2}})
    budget, prompt = Budget(config, settings, 1, 1, 54 * 10**9), Bucket(1024, 1280)
    group = batching.Tree("", Prompt(np.zeros(2), (), prompt), [batching.Branch((n,) * 1024) for n in range(16)])
    parts = batching.split_to_fit(group, lambda one: budget.holds(2, prompt, one.nodes), config)
    assert [len(part.branches) for part in parts] == [4] * 4
