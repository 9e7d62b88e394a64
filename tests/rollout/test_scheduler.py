"""The engine's host side, with a scripted runner that keeps a real pool: each slot holds the hash of its prefix."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oddgrid import UserError
from oddgrid.rollout.engine import Engine, Opening, Sequence
from oddgrid.rollout.engine.sizes import STEPS, Demand, Sizes, choose_sizes
from oddgrid.vlm import Bucket, Prompt
from oddgrid.vlm.catalogue import known_config
from oddgrid.vlm.generation import Decoded
from oddgrid.vlm.memory import Memory
from oddgrid.vlm.prompts import Tile

CONFIG = known_config("Qwen/Qwen3-VL-2B-Instruct")
IMAGE = CONFIG.placeholders[0]


def sizes(pages, most_pages=None, rows=(2, 4), chunk=16, page_tokens=4, feature_slots=7):
    return Sizes(rows, (chunk,), 256, page_tokens, pages, pages, most_pages or pages, feature_slots)


def opening(*parts):
    """A number is a token, and a pair is an image's name and its count of tokens."""
    images = [part for part in parts if isinstance(part, tuple)]
    tiles = tuple(Tile(np.full((32, 32 * count, 3), name, np.uint8)) for name, count in images)
    tokens = np.concatenate([[IMAGE] * part[1] if isinstance(part, tuple) else [part] for part in parts])
    return Opening.of(Prompt(tokens.astype(np.int32), tiles, Bucket(sum(n for _, n in images), len(tokens))), CONFIG)


def prefixes(content):
    return [hash(tuple(content[: end + 1])) for end in range(len(content))]


def content(sequence):
    return [*sequence.opening.content.tolist(), *sequence.tokens]


class Scripted:
    """It fails if a sequence would attend to anything but its own prefix. Rows get tokens from their `seeds`."""

    def __init__(self, replicas=1, checks=True):
        self.replicas, self.checks, self.seeds, self.encoded, self.allocations = replicas, checks, {}, [], 0

    def free(self):
        pass

    def allocate(self, sizes):
        self.sizes, self.allocations = sizes, self.allocations + 1
        self.pools = np.zeros((self.replicas, sizes.pages, sizes.page_tokens), np.int64)
        self.features = [{} for _ in range(self.replicas)]

    def prefill(self, chunks):
        for pool, features, chunk in zip(self.pools, self.features, chunks if self.checks else (), strict=self.checks):
            assert chunk.tokens == sum(stop - start for _, start, stop, _ in chunk.stretches) <= self.sizes.chunks[-1]
            self.encoded += chunk.unencoded
            features |= {slot: tile.key for tile in chunk.unencoded for slot in chunk.slots[tile.key].tolist()}
            assert all(features[slot] == key for key, slots in chunk.slots.items() for slot in slots.tolist())
            for sequence, start, _, pages in chunk.stretches:  # Before any write, as a recurrent state needs.
                assert pool[pages].ravel()[:start].tolist() == prefixes(content(sequence))[:start]
            for sequence, start, stop, pages in chunk.stretches:
                assert set(pages) <= chunk.context.keys()
                assert all(
                    one.tile.key in chunk.slots for one in sequence.opening.spans if one.start < stop > start < one.stop
                )
                for index in range(start, stop):
                    pool[pages[index // pool.shape[1]], index % pool.shape[1]] = prefixes(content(sequence))[index]

    def decode(self, batches, rows, fewest):
        shape = (len(batches), rows, STEPS)
        tokens, lengths = np.zeros(shape, int), np.zeros(shape[:2], int)
        for replica, (pool, batch, least) in enumerate(zip(self.pools, batches, fewest, strict=True)):
            for source, target in batch.copies:
                pool[target] = pool[source]
            left = sorted((min(one.left, STEPS) for one in batch.sequences), reverse=True)
            for row, sequence in enumerate(batch.sequences):
                lengths[replica, row] = count = min(sequence.left, left[least - 1])
                tokens[replica, row, :count] = (
                    self.seeds.get(sequence, 0) * 100 + len(sequence.tokens) + np.arange(count)
                )
            for row, sequence in enumerate(batch.sequences if self.checks else ()):
                wanted = prefixes(content(sequence) + tokens[replica, row].tolist())
                for index in range(sequence.cached, sequence.cached + lengths[replica, row]):
                    pool[sequence.pages[index // pool.shape[1]], index % pool.shape[1]] = wanted[index]
            for row, sequence in enumerate(batch.sequences if self.checks else ()):
                wanted = prefixes(content(sequence) + tokens[replica, row].tolist())[
                    : sequence.cached + lengths[replica, row]
                ]
                assert pool[sequence.pages].ravel()[: len(wanted)].tolist() == wanted
        return Decoded(tokens, np.zeros(shape), lengths)


def engine_of(sizes, replicas=1, most_idle_pages=None, checks=True):
    runner = Scripted(replicas, checks)
    return Engine(runner, sizes, replicas, (), most_idle_pages), runner


def run(engine, groups):
    """Gives the sequences in the order in which they finish."""
    groups, finished = list(groups), []
    while groups or not engine.is_idle:
        while groups and engine.is_hungry:
            engine.add(groups.pop(0))
        finished += engine.step()
    return finished


PARTS = st.integers(1, 2) | st.tuples(st.integers(0, 2), st.integers(1, 6))
GROUPS = st.tuples(st.lists(PARTS, max_size=5), st.lists(st.integers(1, 40), min_size=1, max_size=6))


@settings(max_examples=150)
@given(st.lists(GROUPS, min_size=1, max_size=8), st.integers(3, 40), st.integers(1, 3), st.sampled_from([None, 0, 3]))
def test_every_sequence_sees_its_own_prefix_and_finishes_in_any_pool(groups, pages, replicas, most_idle_pages):
    engine, runner = engine_of(sizes(pages, most_pages=max(pages, 20)), replicas, most_idle_pages)
    groups = [[Sequence(own, limit) for limit in limits] for parts, limits in groups for own in [opening(*parts, 3)]]
    every = [sequence for group in groups for sequence in group]
    runner.seeds = {sequence: number for number, sequence in enumerate(every)}
    assert sorted(map(runner.seeds.get, run(engine, groups))) == [*range(len(every))]
    assert all(one.tokens == [100 * number + n for n in range(one.limit)] for number, one in enumerate(every))
    assert all(one.pages.available == runner.sizes.pages - 1 for one in engine._schedulers), "no page is lost"


def test_a_finished_row_gives_its_place_while_a_long_one_goes_on():
    engine, _ = engine_of(sizes(200, rows=(2,)))
    groups = [[Sequence(opening(number, 3), limit)] for number, limit in enumerate([60, *[6] * 10])]
    assert run(engine, groups)[0] is groups[1][0]
    assert (engine.usage.steps, engine.usage.occupancy) == (60, 1)


def test_a_group_an_overview_and_an_earlier_turn_are_each_prefilled_once():
    engine, runner = engine_of(sizes(200, feature_slots=99))
    first, other = opening(1, (0, 23), 4, 5, 6), opening(1, (0, 23), 7, 8)
    group = [Sequence(first, 10) for _ in range(4)]
    runner.seeds = {sequence: number for number, sequence in enumerate(group)}
    run(engine, [group, [Sequence(other, 1)]])
    assert (engine.usage.prefilled, len(runner.encoded)) == (26 + 1, 1)
    run(engine, [[Sequence(opening(1, (0, 23), 4, 5, 6, *group[2].tokens, 9, 9), 1)]])
    assert engine.usage.prefilled == 27 + 2
    run(engine, [[Sequence(opening(1, (1, 23), 4, 5, 6), 1)], [Sequence(opening(2, (0, 23), 4, 5, 6), 1)]])
    assert engine.usage.prefilled == 29 + 2 * 26, "other pixels, or other words before them, are read anew"
    assert len(runner.encoded) == 2


def test_memory_follows_the_tokens_and_not_the_limit():
    engine, _ = engine_of(sizes(4000))
    engine.add([Sequence(own, 10**9) for own in [opening((0, 6), *range(35))] * 4])
    while not engine.usage.steps:
        engine.step()
    assert 3999 - engine._schedulers[0].pages.available == 10 + 4 * STEPS // 4


def test_a_crop_does_not_push_out_the_overview_before_it():
    engine, _ = engine_of(sizes(200, feature_slots=99), most_idle_pages=4)
    run(engine, [[Sequence(opening((0, 16), 1, (1, 16), 2), 1)]])
    before = engine.usage.prefilled
    run(engine, [[Sequence(opening((0, 16), 3, 3), 1)]])
    assert engine.usage.prefilled == before + 1


def test_a_full_pool_makes_requests_wait_and_what_can_never_fit_is_refused():
    engine, _ = engine_of(sizes(12))
    groups = [[Sequence(opening(*[number] * 30), 8)] for number in range(4)]
    assert len(run(engine, groups)) == 4 and engine.usage.preemptions == 0 and engine.usage.steps == 32
    with pytest.raises(UserError, match="44 tokens, and a device's cache has room for 44"):
        engine.check(opening(*[1] * 44))
    with pytest.raises(UserError, match="An image has 7 tokens"):
        engine.check(opening((0, 7), 1))
    (cut,) = run(engine, [[Sequence(opening(*[1] * 40), 99)]])
    assert (len(cut.tokens), cut.has_stopped) == (4, False)


def test_the_pool_grows_only_for_a_sequence_that_needs_it():
    engine, runner = engine_of(sizes(8, most_pages=100))
    run(engine, [[Sequence(opening(number, 3), 20)] for number in range(6)])
    assert runner.allocations == 1
    run(engine, [[Sequence(opening(*range(50)), 2)]])
    assert (runner.allocations, runner.sizes.pages) == (2, 16)


@pytest.mark.parametrize(("spare", "pages"), [(999, 200), (30, 42), (0, 12)])
def test_a_small_first_pool_grows_once_requests_wait_as_far_as_the_device_has_room(spare, pages):
    runner, first = Scripted(), dataclasses.replace(sizes(12, most_pages=200), busy_pages=200)
    engine = Engine(runner, first, 1, (), spare_pages=lambda: 12 + spare - runner.sizes.pages)
    run(engine, [[Sequence(opening(*range(20)), 8)]])
    assert runner.allocations == 1
    assert len(run(engine, [[Sequence(opening(*[number] * 30), 8)] for number in range(8)])) == 8
    assert runner.sizes.pages == pages


def test_a_laptop_of_16_gb_has_room_for_a_2b_models_prompts(monkeypatch):
    monkeypatch.setattr("oddgrid.distributed.chips.host_memory", lambda: 16 * 2**30)
    chosen = choose_sizes(memory := Memory(CONFIG), "cpu", None, memory.weights, Demand(16_384))
    assert chosen.longest > 15_000 and chosen.pages * memory.page <= 2**31


@pytest.mark.parametrize("spread", [0, 0.6])
def test_a_paper_step_of_500_token_replies_takes_under_6000_serial_steps(spread):
    """With the pool that `--plan=h100` finds for the preset. Lengths are log-normal, and cut off at 1,024."""
    engine, _ = engine_of(sizes(5000, rows=(16, 64, 256), chunk=2048, page_tokens=64), checks=False)
    lengths = (500 * np.random.default_rng(0).lognormal(-(spread**2) / 2.6, spread, (512, 3))).clip(1, 1024).astype(int)
    prompts = (opening(*[number] * 1280) for number in range(512))
    run(engine, ([Sequence(own, limit) for limit in row.tolist()] for own, row in zip(prompts, lengths, strict=True)))
    assert lengths.mean() == pytest.approx(500, abs=15) and engine.usage.tokens == lengths.sum()
    assert engine.usage.steps <= 6000 and engine.usage.prefilled < 1.02 * 512 * 1280
