import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddgrid import UserError
from oddgrid.grpo import Curriculum, Settings
from oddgrid.grpo.batching import Split, choose_buckets
from oddgrid.vlm import Bucket


def test_the_papers_pools():
    ranks = np.random.default_rng(0).permutation(30_000)
    curriculum = Curriculum.three_stage(ranks, [0, 20, 60], (0,))
    assert [sorted(ranks[pool]) for pool in curriculum.pools] == [
        [*range(15_000)],
        [*range(5_000), *range(15_000, 25_000)],
        [*range(5_000), *range(15_000, 20_000), *range(25_000, 30_000)],
    ]
    assert [curriculum.stage(step) for step in (0, 19, 20, 59, 60, 100)] == [1, 1, 2, 2, 3, 3]


def test_a_batch_depends_on_seed_and_step_alone_and_a_pass_repeats_nothing():
    batches = [Curriculum.uniform(12, (5,)).batch(step, 4) for step in range(6)]
    assert Curriculum.uniform(12, (5,)).batch(4, 4) == batches[4] != Curriculum.uniform(12, (6,)).batch(4, 4)
    assert sorted(np.ravel(batches[:3])) == sorted(np.ravel(batches[3:])) == [*range(12)]
    assert batches[:3] != batches[3:]


@given(st.integers(1, 20))
def test_no_stage_is_empty(count):
    assert all(len(pool) for pool in Curriculum.three_stage([0] * count, [0, 1, 2], (0,)).pools)


@given(st.lists(st.builds(Bucket, st.integers(0, 50), st.integers(1, 99)), min_size=1), st.integers(1, 5))
def test_a_few_nested_buckets_hold_every_prompt(sizes, count):
    buckets = choose_buckets(sizes, count)
    assert len(buckets) <= count and buckets[-1] == Bucket.around(sizes)
    assert all(buckets[index + 1].holds(bucket) for index, bucket in enumerate(buckets[:-1]))


@pytest.mark.parametrize(("prompts", "message"), [(12, "multiple of 8"), (24, "does not divide")])
def test_an_impossible_split_is_refused(prompts, message):
    with pytest.raises(UserError, match=message):
        Split.of("grpo.prompts", prompts, updates=2, devices=4, micro_batch=2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"grpo": {"replies": 1}}, "at least 2"),
        ({"grpo": {"step": 1}}, "Did you mean 'grpo.steps'"),
        ({"grpo": {"steps": "9"}}, "grpo.steps must be of type int"),
        ({"grpo": {"temperature": 0}}, "grpo.temperature"),
        ({"objective": {"name": "ppo"}}, "grpo or gspo"),
    ],
)
def test_bad_settings_are_refused(config, message):
    with pytest.raises(UserError, match=message):
        Settings.from_config(config)
