import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddgrid import UserError
from oddgrid.train import Settings
from oddgrid.train.batching.buckets import choose_buckets, node_bucket, partition
from oddgrid.train.batching.trees import BatchSplit
from oddgrid.train.curriculum import Curriculum, Mixture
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


@pytest.mark.parametrize("difficulties", [[0] * 600, [0] * 590 + [1] * 10])
def test_examples_of_equal_difficulty_are_not_staged_by_their_order_in_the_file(difficulties):
    stages = Curriculum.three_stage(difficulties, [0, 1, 2], (0,)).pools
    for pool in [*stages, *Curriculum.easiest(difficulties, 0.5, (0,)).pools]:
        assert np.mean(pool < 300) == pytest.approx(0.5, abs=0.1)


def test_hosts_are_dealt_each_prompt_once_and_like_sizes():
    sizes = [Bucket(0, size) for size in np.random.default_rng(0).permutation(8)] * 2
    dealt = np.array([BatchSplit(16, 2, 1).deal(sizes, host, 2) for host in (0, 1)]).reshape(2, 2, -1)
    assert [sorted(dealt[:, update].ravel()) for update in (0, 1)] == [[*range(8)], [*range(8, 16)]]
    assert [sizes[place].tokens for place in dealt[1, 0]] == [1, 3, 5, 7]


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
        BatchSplit.of("grpo.prompts", prompts, updates=2, devices=4, micro_batch=2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"grpo": {"replies": 1}}, "at least 2"),
        ({"grpo": {"step": 1}}, "Did you mean 'grpo.steps'"),
        ({"grpo": {"steps": "9"}}, "grpo.steps must be of type int"),
        ({"grpo": {"temperature": 0}}, "grpo.temperature"),
        ({"objective": {"name": "ppo"}}, "from: grpo, gspo, dapo"),
        ({"objective": {"clip_low": 0.2}}, "not an epsilon as in TRL and verl. For an epsilon of 0.2, give 0.8"),
        ({"objective": {"clip_high": 0.28}}, "give 0.8 and 1.28"),
        ({"model": {"decoder": {"train": "lora"}}}, "needs a model.lora_rank"),
        ({"model": {"decoder": {"train": "frozen"}, "train_vision": False}}, "Every part"),
        ({"model": {"encoder": {"train": "freeze"}}}, "Unknown model.encoder.train"),
    ],
)
def test_bad_settings_are_refused(config, message):
    with pytest.raises(UserError, match=message):
        Settings.from_config(config)


@given(st.integers(1, 5000), st.integers(0, 3000))
def test_a_tree_is_padded_by_at_most_a_quarter_of_its_work(nodes, prompt_cost):
    assert 0 <= node_bucket(nodes, prompt_cost, "gpu") - nodes <= max((prompt_cost + nodes) / 4, 64)


@given(st.lists(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5))), min_size=1, max_size=3), st.integers(1, 4))
def test_every_tree_of_every_host_is_in_one_of_as_few_micro_batches_as_hold_them(hosts, rows):
    batches = partition([np.reshape(own, (-1, 2)) for own in hosts], rows)
    assert len(batches) == -(-max(map(len, hosts)) // rows)
    for host, own in enumerate(hosts):
        assert sorted(index for batch in batches for index in batch[host]) == [*range(len(own))]
        assert all(len(batch[host]) <= rows for batch in batches)


def test_long_replies_share_a_micro_batch_whatever_their_prompts():
    assert partition([np.array([[5, 1], [4, 9], [4, 1], [5, 9]])], 2) == [[[3, 1]], [[0, 2]]]


@given(st.lists(st.floats(0.05, 20), min_size=2, max_size=6), st.integers(1, 40))
def test_a_mixture_draws_each_source_by_its_weight_and_passes_over_all_of_it(weights, size):
    members = [range(7 * n, 7 * n + 7) for n in range(len(weights))]
    mixture = Mixture([Curriculum.uniform(7, (0,))] * len(weights), members, weights)
    drawn = [index for step in range(20) for index in mixture.batch(step, size)]
    assert drawn == mixture.batch(0, 20 * size)
    for own, weight in zip(members, weights, strict=True):
        counts = [drawn.count(index) for index in own]
        assert (
            sum(counts) == pytest.approx(len(drawn) * weight / sum(weights), abs=len(weights)) and np.ptp(counts) <= 1
        )
