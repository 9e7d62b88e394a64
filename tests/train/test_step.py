import dataclasses
import re

import jax
import numpy as np
import pytest

from oddgrid.distributed.placement import STRATEGIES, Spread
from oddgrid.rollout.features import FeatureStore
from oddgrid.vlm import VLM, Bucket, TinySize, collate, create_tiny, score
from oddgrid.vlm.model import part_of
from oddgrid.vlm.prompts import Encoded
from tests.train.runs import Trainer, assert_same_gradients
from tests.train.tasks import Chat, Lengths

UNEVEN = range(20, 60)  # So many stop tokens that a random model's replies end at uneven lengths.


@pytest.mark.parametrize("strategy", ["pmap", "fsdp"])
def test_one_device_and_four_make_the_same_update(tiny_folder, strategy, monkeypatch):
    options = {"updates": 2, "objective": {"clip_low": 0.999, "clip_high": 1.001}, "grpo": {"learning_rate": 1e-4}}
    monkeypatch.setattr("oddgrid.train.batching.micro_batches.node_bucket", lambda *_: 36)  # One compilation.
    one = Trainer(tiny_folder, Lengths(), stops=UNEVEN, **options)
    four = Trainer(tiny_folder, Lengths(), devices=4, micro_batch=1, strategy=strategy, stops=UNEVEN, **options)
    for part in (four.state.trainable, four.state.reference, four.state.optimizer[0].nu):
        held = sum(weight.addressable_shards[0].data.size for weight in part.values())
        assert held / sum(weight.size for weight in part.values()) == pytest.approx(
            0.25 if strategy == "fsdp" else 1, abs=0.02
        )
    replies = [
        b.tokens for step in (0, 1) for group in four.trees(four.collect(step, [0] * 16)) for b in group.branches
    ]
    assert len(set(map(len, replies))) > 3
    assert len(set(replies)) > 0.9 * len(replies), "every step, prompt and reply has its own key"
    for step in range(2):
        metrics = one.step(step)
        assert four.step(step) == pytest.approx(metrics, rel=2e-3, abs=1e-5)
        assert metrics["clipped"] > 0, "the second update is off the sampling policy"
    assert_same_gradients(four, one)
    assert one.moved() == four.moved() == set(one.initial)


def test_ratio_is_one_compilations_are_few_and_a_bad_update_is_skipped(tiny_folder):
    objective = {"clip_low": 1.0, "clip_high": 1.0}
    trainer = Trainer(tiny_folder, Lengths(), micro_batch=4, buckets=2, objective=objective)
    compiled = []

    def count(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(count)
    rows = [trainer.step(step) for step in range(8)]
    jax.monitoring.unregister_event_duration_listener(count)
    # Reference and gradient for each bucket; the engine's five, with the tower and prefill in up to two sizes; zeros
    # and update; and perhaps reward, keys and advantages.
    assert 11 <= len(compiled) <= 16
    assert all(row["clipped"] == 0 and row["sampler_gap"] < 1e-4 and row["skipped_updates"] == 0 for row in rows)
    assert rows[0]["kl"] == pytest.approx(0, abs=1e-9) and rows[-1]["kl"] > 0

    before, rollouts = jax.tree.map(np.array, trainer.state), trainer.collect(0)
    rollouts[0] = dataclasses.replace(rollouts[0], advantages=rollouts[0].advantages * np.nan)
    assert trainer.learn(rollouts)["skipped_updates"] == 1
    jax.tree.map(np.testing.assert_array_equal, trainer.state, before)

    nothing = trainer.learn({})
    assert (nothing["loss"], nothing["skipped_updates"]) == (None, 0)
    jax.tree.map(np.testing.assert_array_equal, trainer.state, before)


def test_small_updates_survive_bfloat16_and_a_frozen_tower_stays_out(tiny_folder):
    model = {"dtype": "bfloat16", "train_vision": False, "remat": True}
    trainer = Trainer(tiny_folder, Lengths(), stops=UNEVEN, model=model, objective={"name": "gspo"})
    assert trainer.step(0)["sampler_gap"] < 0.1
    assert trainer.moved() == set(trainer.initial) and all(name.startswith("tower.") for name in trainer.policy.frozen)
    change = np.abs(trainer.state.trainable["decoder.norm.scale"] - trainer.initial["decoder.norm.scale"])
    assert 5e-7 < np.median(change) < 2e-6 and not any(name.startswith("tower.") for name in trainer.initial)


def sft(folder, **sections):
    options = {"objective": {"name": "sft"}, "grpo": {"learning_rate": 1e-3}, "optimizer": {"weight_decay": 0.0}}
    return Trainer(folder, Lengths(), **options, **sections)


def test_each_part_is_trained_in_its_own_way_at_its_own_rate(tiny_folder):
    parts = {"encoder": {"train": "whole", "lr_scale": 0.1}, "connector": {"train": "lora", "lr_scale": 3.0}}
    trainer = sft(tiny_folder, model={"lora_rank": 2, "decoder": {"train": "frozen"}, **parts})
    trainer.step(0)
    steps = {"encoder": [], "connector": []}  # Adam's first step is the learning rate itself.
    for name, weight in trainer.initial.items():
        part = part_of(name, trainer.policy.config)
        assert ("lora" in name) == (part == "connector")
        steps[part].append(np.abs(trainer.state.trainable[name] - weight).max())
    assert {part: max(own) for part, own in steps.items()} == pytest.approx(
        {"encoder": 1e-4, "connector": 3e-3}, rel=0.01
    )
    assert not any("lora" in name for name in trainer.policy.frozen)


def test_a_frozen_encoder_runs_once_for_each_image_within_its_bound(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("ODDGRID_CACHE", str(tmp_path))
    encode, tiles = FeatureStore._encode, []
    monkeypatch.setattr(FeatureStore, "_encode", lambda self, new: tiles.extend(new) or encode(self, new))
    model = {"encoder": {"train": "frozen"}}
    roomy = sft(tiny_folder, model=model)
    rows = [roomy.step(step) for step in (0, 1, 0)]
    assert len(tiles) == len(set(tiles)) == 13
    assert {part_of(name, roomy.policy.config) for name in roomy.moved()} == {"connector", "decoder"}

    later = sft(tiny_folder, model=model, parallel={"feature_gb": 0})
    assert [later.step(step) for step in (0, 1, 0)] == rows and len(tiles) == 13, "a later run reads the disk"
    store = later.policy._features
    del store._identity
    store.weights = {name: weight + 1 for name, weight in store.weights.items()}
    later.step(0)
    assert len(tiles) == 21, "but not with another encoder"

    cramped = sft(tiny_folder, model=model, parallel={"feature_gb": 3e-5, "feature_disk_gb": 0})
    assert [cramped.step(step) for step in (0, 1, 0)] == rows, "what was stored changes no bit"
    assert len(tiles) > 34 and 0 < cramped.policy._features._known.currsize <= 30_000

    padding = roomy.policy.collate([roomy.policy.processor.encode("No image.")], Bucket(4, 40)).images
    assert isinstance(padding, Encoded) and padding.levels.shape == (1, 3, 4, 192), "as on the other hosts"

    whole, stored = sft(tiny_folder), sft(tiny_folder, model=model)
    assert stored.step(0)["loss"] == pytest.approx(whole.step(0)["loss"], rel=1e-5)


def test_a_chat_of_two_turns_is_trained_on_the_tokens_that_it_sampled(warm):
    trainer = Trainer(warm, Chat(), grpo={"replies": 4, "max_reply_tokens": 4, "learning_rate": 3e-3})
    rollouts = trainer.collect(0)
    assert len(trainer.trees(rollouts)) == len(rollouts)
    for tree in trainer.trees(rollouts):
        first = [branch.tokens for branch in tree.branches if not branch.history.tokens]
        later = [branch.history.tokens for branch in tree.branches if branch.history.tokens]
        assert len(first) == len(later) == 4
        assert all(history[: len(own)] == own for own, history in zip(first, later, strict=True))
    rows = [trainer.learn(rollouts), *map(trainer.step, range(1, 24))]
    assert all(row["sampler_gap"] < 1e-4 for row in rows)
    assert rows[0]["reward"] == pytest.approx(rows[0]["reward_first"] + rows[0]["reward_second"])
    assert rows[-1]["reward_first"] > rows[0]["reward_first"] + 0.2 and rows[-1]["reward"] > rows[0]["reward"] + 0.3


@pytest.mark.slow
def test_fsdp_samples_from_replicas_that_are_sharded_by_heads_where_a_copy_has_no_room(tmp_path, monkeypatch):
    create_tiny(tmp_path, ["a"], TinySize(width=32, layers=1, vision_layers=1, patch=8))
    monkeypatch.setattr("oddgrid.train.policy.budget.choose_shards", lambda *_: 2)
    trainer = Trainer(
        tmp_path, Lengths(), devices=4, micro_batch=2, strategy="fsdp", stops=UNEVEN, objective={"kl_weight": 0}
    )
    row = trainer.step(0)
    assert trainer.policy.on_host.replicas == 2 and row["sampler_gap"] < 1e-4 and 0 < row["cut_off"] < 1


def test_fsdp_gathers_the_head_once_however_many_blocks_of_logits_there_are(tiny, monkeypatch):
    monkeypatch.setattr("oddgrid.vlm.scoring.LOGIT_BLOCK", 4)
    placement, config = STRATEGIES["fsdp"](jax.devices()), tiny.config
    inputs = collate([tiny.processor.encode("Which?")] * 4, config), np.ones((4, 2, 8), np.int32)

    def scores(weights, inputs):
        return score(VLM.with_weights(config, weights), *inputs)[0]

    program = placement.program(scores, [Spread.SHARDED, Spread.BATCH], Spread.BATCH)
    text = program.lower(placement.shapes(VLM(config).weights()), placement.split(inputs)).compile().as_text()
    (gather,) = re.findall(rf"f32\[{config.decoder.vocabulary},{config.decoder.width}\]\S* all-gather.*", text)
    assert "while" not in gather
