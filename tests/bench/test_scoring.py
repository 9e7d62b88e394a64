import json
import math

import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oddgrid.configs.grpo_curriculum import get_config

from oddgrid import UserError
from oddgrid.bench import (
    Generated,
    OddGridBenchmark,
    Record,
    difficulty,
    distance_reward,
    is_correct,
    keeps_format,
    predicted_cell,
    prompts,
    total_reward,
)
from oddgrid.bench.prompts import WORDINGS, boxed, question
from oddgrid.bench.ranges import SMALL
from tests.helpers import vectors, write_icons

RECORD = {"id": 7, "image": "a.png", "answer": "Row 1, Column 1", "grid_size": [3, 3], "odd_type": ["size"]}


def rewards(reply, target=(2, 3), grid=(5, 5), **options):
    arrays = [jnp.array(x, jnp.float32) for x in (predicted_cell(reply) or (math.nan,) * 2, target, grid)]
    return distance_reward(*arrays), total_reward(*arrays, keeps_format(reply), **options)


@pytest.mark.parametrize("vector", vectors("oddgrid_grpo", "response"), ids=lambda vector: vector["id"])
def test_replies_conform(vector):
    reply, expected = vector["response"], vector["expected"]
    distance, total = rewards(reply, vector["target"], vector["grid"])
    assert (distance, total) == pytest.approx((expected["distance_reward"], expected["reward"]), abs=1e-5)
    assert keeps_format(reply) == expected["format_reward"]
    assert is_correct(reply, vector["target"]) == expected["correct"]


@pytest.mark.parametrize("vector", vectors("oddgrid_grpo", "difficulty"), ids=lambda vector: vector["id"])
def test_difficulty_conforms(vector):
    assert difficulty(Record.from_released(RECORD | vector["record"], "")) == pytest.approx(
        vector["expected"], abs=1e-5
    )


def test_difficulty_is_normalised_by_the_ranges_in_use():
    easy, hard = ({"grid_size": [side, side], "size_ratio": ratio} for side, ratio in ((3, 1.3), (4, 1.2)))
    assert [difficulty(Record.from_released(RECORD | own, ""), SMALL) for own in (easy, hard)] == [0.2, 0.8]


def test_the_binary_reward_pays_nothing_for_a_near_miss():
    assert [rewards(boxed(cell), binary=True)[1] for cell in ((2, 3), (2, 4))] == pytest.approx([1, 0.2])


@given(st.lists(st.sampled_from(["\\boxed{", "Row", "Column", " ", ",", "}", ".", "2", "9" * 5000, "\n", "٣"])))
def test_any_reply_gets_a_reward_from_0_to_1(pieces):
    for reply in ("".join(pieces), f"\\boxed{{Row 1{''.join(pieces)}, Column 1}}"):
        assert 0 <= rewards(reply)[1] <= 1


@pytest.mark.parametrize("wording", WORDINGS.values())
def test_the_question_does_not_depend_on_the_answer(wording):
    first, second = (Record.from_released(RECORD | {"answer": f"Row {n}, Column {n}"}, "") for n in (1, 3))
    assert question(first, wording) == question(second, wording)


@given(
    st.sampled_from([*RECORD, "dx_dy", "size_ratio", "odd_bbox", "image_size"]),
    st.recursive(st.none() | st.floats() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3)),
)
def test_a_record_is_read_or_refused_by_name(key, value):
    try:
        json.dumps(Record.from_released(RECORD | {key: value}, "record 3").to_released(), allow_nan=False)
    except UserError as error:
        assert str(error).startswith("record 3: ")


def test_the_default_wording_asks_for_the_result_alone_of_grids_and_of_sequences(tmp_path):
    source = Generated(icons=write_icons(tmp_path / "icons"), counts={"test": 1})
    template, record = OddGridBenchmark(source).settings["prompt"], source.sample("test", 0)[0]
    assert template == prompts.template(get_config("paper").task.test_prompt)
    assert "no reasoning" in prompts.question(record, template)
    assert "no reasoning" in prompts._FOR_SEQUENCES[template]
