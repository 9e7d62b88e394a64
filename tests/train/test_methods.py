import signal

import jax
import numpy as np
import pytest

from oddgrid import Stopped, UserError
from oddgrid.train import ALGORITHMS, Objective, train
from oddgrid.vlm import VLM, collate, score
from tests.distributed.commands import assert_close
from tests.helpers import ROOT
from tests.train.runs import Trainer, assert_same_gradients, assert_same_run, config, exported, timeless
from tests.train.tasks import Digits, Lengths

# No step and no clipping, so that Adam's first moment is a plain sum of the gradients at the first weights.
STILL = {"optimizer": {"beta1": 0.0, "clip_norm": 1e9}}


def trainer(folder, name, objective=(), task=None, **grpo):
    grpo = {"learning_rate": 0.0, "max_reply_tokens": 4, "temperature": 1.0, **grpo}
    return Trainer(folder, task or Digits(), objective={"name": name, **dict(objective)}, grpo=grpo, **STILL)


def gradient(trainer, step=0):
    """For one example, since those of all four targets would nearly cancel."""
    trainer.learn(trainer.collect(step, [0] * 8))
    return np.concatenate([moment.ravel() for moment in trainer.moments().values()])


@pytest.mark.slow
def test_the_mean_grpo_gradient_tends_to_the_exact_one_as_the_group_grows(warm):
    exact, errors = gradient(trainer(warm, "exact", {"kl_weight": 0.0})), []
    for replies in (2, 16, 128):
        sampled = trainer(warm, "grpo", {"kl_weight": 0.0}, replies=replies)
        mean = np.mean([gradient(sampled, step) for step in range(4)], axis=0)
        errors.append(1 - mean @ exact / np.linalg.norm(mean) / np.linalg.norm(exact))
    assert errors[0] > 2 * errors[1] > 4 * errors[2] and errors[2] < 0.01
    assert np.linalg.norm(mean) == pytest.approx(np.linalg.norm(exact), rel=0.1)


def test_exact_gives_the_expectations_of_scoring_each_reply_alone(warm):
    run = trainer(warm, "exact", {"kl_weight": 0.5}, learning_rate=3e-3)
    config, processor = run.policy.config, run.policy.processor
    replies = np.broadcast_to(np.stack([processor.encode_reply(reply) for reply in Digits.LEGAL]), (8, 4, 3))
    prompts = collate([processor.encode(one.prompt, [one.images[0]()]) for one in run.examples[:8]], config)

    def outcomes():
        logp = jax.jit(score)(VLM.with_weights(config, jax.device_get(run.state.trainable)), prompts, replies)[0]
        legal = np.exp(np.float64(logp).sum(axis=-1))
        return np.column_stack([legal, 1 - legal.sum(axis=1)])

    reference = outcomes()
    gradient(run)
    p, rollouts = outcomes(), run.collect(0, list(range(8)))
    assert {group.nodes for group in run.trees(rollouts)} == {7}, "12 tokens, of which equal prefixes count once"
    rewards = np.array(
        [[Digits().parse(one, reply)[0] / 4 for reply in (*Digits.LEGAL, "")] for one in run.examples[:8]]
    )
    mean, kl = (p * rewards).sum(axis=1), (p * np.log(p / reference)).sum(axis=1)
    deviation = np.sqrt((p * (rewards - mean[:, None]) ** 2).sum(axis=1))
    expected = {"reward": mean, "accuracy": p[rewards == 1], "legal_share": 1 - p[:, -1], "kl": kl / 3}
    expected["loss"] = (0.5 * kl - mean / deviation) / 3
    found = run.learn(rollouts)
    assert kl.mean() > 1e-3
    assert {key: found[key] for key in expected} == pytest.approx({k: v.mean() for k, v in expected.items()}, rel=2e-3)


def test_exact_is_refused_for_a_task_that_cannot_list_its_replies(tmp_path):
    with pytest.raises(UserError, match="needs a task with a legal_replies"):
        train(config(task={"name": "tests.train.tasks:Lengths"}, objective={"name": "exact"}), tmp_path)


def test_dapo_replaces_tied_groups_and_gives_no_loss_to_replies_that_were_cut_off(warm):
    assert Objective("dapo").resolved() == Objective("dapo", clip_low=0.8, clip_high=1.28, dual_clip=3, kl_weight=0.0)
    assert Objective("dapo", clip_high=1.3).resolved().clip_high == Objective().resolved().clip_high == 1.3
    grpo, dapo = trainer(warm, "grpo", replies=2), trainer(warm, "dapo", replies=2)
    plain, resampled = grpo.collect(0), dapo.collect(0)
    tied = {place: not one.advantages.any() for place, one in plain.items()}
    assert 0 < sum(tied.values()) < 8
    assert dapo.described(resampled).metrics["flat_groups"] == np.mean([*tied.values()])
    for place, after in resampled.items():
        assert after.advantages.all() == after.is_kept and (len(after.attempts) > 1) == tied[place]
        assert (after.attempts[-1].example.id != plain[place].attempts[0].example.id) == tied[place]
    assert len(dapo.trees(resampled)) > 8 - sum(tied.values())

    cut_off = trainer(warm, "dapo", task=Lengths(), replies=2, temperature=2.0)
    rollouts = cut_off.collect(0)
    kept = [branch.tokens for tree in cut_off.trees(rollouts) for branch in tree.branches]
    assert kept and all(tokens[-1] in cut_off.policy.config.stop_tokens for tokens in kept)
    assert len(kept) < 16 * (1 - cut_off.described(rollouts).metrics["dropped_groups"])


@pytest.mark.parametrize("name", ["grpo", "dr_grpo"])
def test_skipping_zero_variance_groups_saves_their_passes_and_changes_no_update(warm, name, monkeypatch):
    whole, skipping = (trainer(warm, name, {"skip_zero_variance": skip}, replies=2) for skip in (False, True))
    every, fewer = whole.passed(monkeypatch), skipping.passed(monkeypatch)
    assert skipping.step(0)["loss"] == pytest.approx(whole.step(0)["loss"], abs=1e-6)
    assert 0 < len(fewer) < len(every)
    assert_same_gradients(skipping, whole)


def test_parts_are_mixed_by_keys(warm):
    mixed = trainer(warm, "gspo", {"keep": "varied", "advantages": "centred"}, replies=2)
    rollouts = mixed.collect(0).values()
    assert (
        any(len(one.attempts) > 1 for one in rollouts) and mixed.runner.algorithm.loss.func is ALGORITHMS["gspo"].loss
    )
    for one in rollouts:
        assert one.advantages == pytest.approx(one.attempts[-1].rewards - one.attempts[-1].rewards.mean())


def test_an_algorithm_of_ones_own_has_its_keys_and_its_bonus_reaches_tied_groups(warm):
    def norm(name, **keys):
        run = trainer(warm, name, {"kl_weight": 0.0, **keys}, task=Lengths(flat=True), replies=2)
        return run.step(0)["gradient_norm"]

    own = f"{ROOT}/examples/own_algorithm.py:RLOO_CISPO"
    assert norm(own, bonus=0.0) == 0
    assert norm(own, bonus=0.5) == pytest.approx(norm("grpo", entropy_weight=0.5), rel=1e-4) != 0


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"bonus": 1}, "Unknown config key 'objective.bonus'"),
        ({"name": "{own}:RLOO_CISPO", "bonsu": 1}, "Did you mean 'objective.bonus'"),
        ({"name": "{own}:RLOO_CISPO", "bonus": "much"}, "must be of type float"),
        ({"name": "{own}:cispo"}, "must be an oddgrid.train.Algorithm"),
        ({"loss": "{own}:leave_one_out"}, r"loss failed at .*own_algorithm.py, line \d+: AttributeError"),
        ({"name": "sft", "keep": "varied"}, "samples nothing"),
    ],
)
def test_a_mistake_in_an_algorithm_is_named_before_the_work_begins(tmp_path, keys, cause):
    named = {k: v.format(own=ROOT / "examples/own_algorithm.py") if isinstance(v, str) else v for k, v in keys.items()}
    with pytest.raises(UserError, match=cause):
        train(config(objective=named), tmp_path)
    assert not (tmp_path / "base").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo", "dapo", "exact", "sft"])  # The other two differ from the first only in loss.
def test_each_method_resumes_exactly_and_is_the_same_under_pmap_and_fsdp(name, warm, tmp_path, signal_at):
    def run(strategy, folder):
        settings = config(model={"name": warm}, objective={"name": name}, parallel={"strategy": strategy})
        train(settings, tmp_path / folder)

    run("pmap", "pmap")
    run("fsdp", "fsdp")
    # The methods take turns, since each run traces all its programs again.
    resumed = ("pmap", "fsdp")[name in ("dapo", "exact")]
    signal_at(2, 2, signal.SIGTERM)
    with pytest.raises(Stopped, match=f"step 3 of {name}"):
        run(resumed, "cut")
    run(resumed, "cut")
    assert_same_run(tmp_path / "cut", tmp_path / resumed)
    assert_close(*((timeless(tmp_path / strategy), exported(tmp_path / strategy)) for strategy in ("fsdp", "pmap")))
    assert all(row["gradient_norm"] > 1e-3 for row in timeless(tmp_path / "pmap")[:-1])
