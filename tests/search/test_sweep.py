"""The sweep finds each object once, wherever the tiles fall."""

import numpy as np
import pytest
import scipy.spatial
import shapely
from hypothesis import given
from hypothesis import strategies as st

from map_agent.agent import SearchState, read_contract, search_step
from map_agent.agent.search import tiles
from map_agent.agent.search.merging import merge
from map_agent.agent.search.sweep import SweepSettings
from map_agent.asking import answer_all, pose
from map_agent.imagery import Raster, Rect
from map_agent.uhr_micro.agents import Agent
from oddgrid.rollout import EndpointModel
from tests.search.world import TRANSFORMS, Seeing, Thing, boxes_of, scatter, write_scene

SIZE = (1500, 1200)


def sweep(path, model, noun="car", answer="boxes", budget=None, **settings):
    agent = Agent("search", budget, sweep=SweepSettings(**{"tile": 512} | settings))
    return answer_all([pose(Raster(path), answer=answer, object=noun)], model, agent)[0]


def worst_edge(found, truth):
    """Of the pairs of nearest boxes, which must be one to one."""
    distances, nearest = scipy.spatial.KDTree(found).query(truth, p=np.inf)
    assert len(found) == len(truth) == len(set(nearest))
    return distances.max()


@pytest.mark.parametrize(("seed", "transform"), list(enumerate(TRANSFORMS)))
def test_a_perfect_model_behind_an_endpoint_gives_exact_boxes(tmp_path, server, seed, transform):
    things, server.usual = scatter(seed, SIZE), Seeing()
    path = write_scene(tmp_path / "scene.tif", things, SIZE, transform)
    for kind in ("car", "truck"):
        answer = sweep(path, EndpointModel("m", base_url=server.url), kind)
        assert worst_edge(answer.value, boxes_of(things, kind)) < 0.6
        assert answer.coverage.describe() == "Saw 100% of the area at full resolution." and not answer.caveats


@pytest.mark.parametrize("seed", range(3, 8))
def test_jitter_neither_loses_nor_doubles_an_object(tmp_path, seed):
    things = scatter(seed, SIZE)
    answer = sweep(write_scene(tmp_path / "scene.tif", things, SIZE), Seeing(jitter=2), answer="count")
    assert answer.value == len(boxes_of(things, "car")) and worst_edge(answer.places, boxes_of(things, "car")) < 6


def test_a_model_that_writes_pixels_is_shown_pictures_of_a_thousand(tmp_path, server):
    things, server.usual = [Thing("red", Rect(x, 300, x + 20, 312)) for x in (30, 350, 660)], Seeing()
    server.usual.in_pixels, path = True, write_scene(tmp_path / "scene.tif", things, (700, 400))
    found = sweep(path, EndpointModel("m", server.url, boxes_in_pixels=True), tile=1024).value
    assert worst_edge(found, boxes_of(things, "car")) < 1
    assert "must allow for" in sweep(path, EndpointModel("m", server.url, max_pixels=10**5, boxes_in_pixels=True)).text


def test_the_overlap_makes_up_for_some_misses_and_adds_nothing(tmp_path):
    things = scatter(8, SIZE)
    found, truth = (
        sweep(write_scene(tmp_path / "a.tif", things, SIZE), Seeing(misses=0.2)).value,
        boxes_of(things, "car"),
    )
    centres = [[Rect(*box).centre for box in own] for own in (truth, found)]
    assert 0.8 * len(truth) < len(found) == len(set(scipy.spatial.KDTree(centres[0]).query(centres[1])[1])) < len(truth)


def test_a_tile_whose_reply_is_cut_off_is_split(tmp_path):
    things = [Thing("red", Rect(x, y, x + 20, y + 12)) for x in range(20, 1000, 170) for y in range(20, 1000, 170)]
    answer = sweep(write_scene(tmp_path / "a.tif", things, (1024, 1024)), Seeing(most_boxes=9), tile=1024)
    assert worst_edge(answer.value, boxes_of(things, "car")) < 0.6 and not answer.is_lower_bound


def test_a_crowd_that_the_budget_leaves_unsplit_makes_a_lower_bound(tmp_path):
    things = [Thing("red", Rect(x, y, x + 20, y + 12)) for x in range(20, 500, 90) for y in range(20, 500, 90)]
    answer = sweep(write_scene(tmp_path / "a.tif", things, (512, 512)), Seeing(), answer="count", budget=2)
    assert answer.is_lower_bound and "were not split" in answer.caveats[0]


def test_a_model_without_boxes_counts_in_tiles_that_do_not_overlap(tmp_path):
    things = [Thing("red", Rect(x, y, x + 20, y + 12)) for x in range(10, 1000, 128) for y in range(10, 1000, 256)]
    path = write_scene(tmp_path / "a.tif", things, (1024, 1024))
    answer = sweep(path, Seeing(gives_boxes=False), answer="count")
    assert (answer.value, answer.places) == (32, ()) and "no places to check" in answer.caveats[0]
    assert "gave no boxes" in sweep(path, Seeing(gives_boxes=False)).text


def test_blank_tiles_are_skipped_and_an_objects_size_sets_the_scale(tmp_path):
    things = [Thing("blue", Rect(100, 100, 228, 228)), Thing("blue", Rect(2700, 2800, 2828, 2928))]
    path = write_scene(tmp_path / "a.tif", things, (3000, 3000))
    native, coarse = (sweep(path, Seeing(), "helicopter", object_size=size) for size in ("", "64m"))
    assert len(native.outcome.turns) <= 5 and native.coverage.is_whole
    assert worst_edge(coarse.value, [thing.box for thing in things]) < 4 and "at 1:4" in coarse.coverage.describe()


@given(st.tuples(st.integers(1, 9000), st.integers(1, 9000)), st.integers(256, 2048))
def test_tiles_cover_the_area_and_abutting_ones_cover_it_once(size, side):
    area = shapely.box(0, 0, *size)
    for every in (tiles.overlapping(area, side, size), tiles.abutting(area, side)):
        assert shapely.union_all([shapely.box(*tile) for tile in every]).equals(area)
        assert all(max(tile.width, tile.height) <= side for tile in every)
    assert sum(tile.area for tile in every) == area.area


@given(st.integers(0, 2**32), st.sampled_from([0, 1, 2]))
def test_merging_gives_back_the_boxes_that_the_tiles_cut(seed, jitter):
    random, truth = np.random.default_rng(seed), [thing.box for thing in scatter(seed, (900, 900))]
    found = {}
    for tile in tiles.overlapping(shapely.box(0, 0, 900, 900), 512, (900, 900)):
        moved = [Rect(*np.add(box, random.uniform(-jitter, jitter, 4))).clip(tile) for box in truth]
        found[tile] = [tuple(box) for box in moved if box.area]
    assert worst_edge(merge(found, (900, 900)), truth) <= jitter + 1e-6


@given(st.floats(300, 1500), st.floats(300, 1500), st.floats(0, 180), st.sampled_from([(30, 12), (100, 20), (560, 80)]))
def test_a_slanted_object_is_one_wherever_seams_cut_it(x, y, degrees, sides):
    ship, found = shapely.affinity.rotate(shapely.box(*Rect.centred((x, y), *sides)), degrees), {}
    for tile in tiles.overlapping(shapely.box(0, 0, 1800, 1800), 512, (1800, 1800)):
        found[tile] = [piece.bounds] if (piece := ship & shapely.box(*tile)).area > 1 else []
    assert worst_edge(merge(found, (1800, 1800)), [ship.bounds]) < 2


_REPLIES = ["", "99", "[]", "[1, 2, 300, 400]", "[5, 5, 5, 5]", '{"objects": ["van"], "result": "largest"}', "yes"]
_REPLIES += ['{"objects": "van", "result": "direction", "near": "pier", "attribute": "red"}', '{"describe": true}']


@given(
    st.sampled_from(["How many vans are there?", "Find all vans.", "What is going on here?", "Which? A. top B. left"]),
    st.tuples(st.integers(1, 5000), st.integers(1, 5000)),
    st.integers(1, 100),
    st.lists(st.sampled_from(_REPLIES) | st.text(), min_size=1),
    st.randoms(use_true_random=True),
)
def test_no_reply_breaks_the_search_or_its_budget(question, size, budget, texts, random):
    state, replies, made = SearchState(read_contract(question, size), budget), (), 0
    while True:
        state, calls = search_step(state, replies)
        if isinstance(calls, str):
            break
        assert calls and all(view.footprint(size).area for call in calls for view in call.views)
        replies, made = tuple(random.choice(texts) for _ in calls), made + len(calls)
    assert made <= budget
