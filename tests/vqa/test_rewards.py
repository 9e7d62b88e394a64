import base64
import io
import json

import pytest
from PIL import Image

from oddgrid import UserError
from oddgrid.evaluation import evaluate
from oddgrid.rollout import EndpointModel, Outcome
from oddgrid.vlm import Message
from oddgrid.vqa import Record, Rewards, VqaBenchmark
from tests.helpers import noise_image

QUESTION = "Which?\nA. red\nB. blue\nC. green"


def parts(names, answer, *replies, **fields):
    record = Record("1", "a.jsonl, line 1", (Message("user", QUESTION),), (), answer, fields)
    found = Rewards(names).parts(record.example(), [Outcome("1", reply) for reply in replies])
    return {name: part.tolist() for name, part in found.items()}


@pytest.mark.parametrize(
    ("name", "answer", "scores"),
    [
        ("exact", "Stop sign", {" stop  SIGN.": 1, "<think>Go</think><answer>stop sign</answer>": 1, "stop": 0, "": 0}),
        ("exact", {"a": [1, 2]}, {'```json\n{"a":[1,2]}\n```': 1, '{"a": [2, 1]}': 0}),
        ("choice", "B", {"(B) blue": 1, "It is blue.": 1, "A": 0, "A, B": 0}),
        ("choice", "AC", {"C and A": 1, "A": 0, "ABC": 0}),
        ("number", 1200, {"1,200 cars": 1, "\\boxed{1200.0}": 1, "1200 or 5": 0, "-1200": 0}),
        ("number", 3, {"\\sqrt{3}": 0, "3\\pi": 0, "\u22123": 0, "more than 3": 0, "not 3": 0, "three": 1}),
        ("number", 12345678, {"12345679": 0, "12345678.0": 1}),
        ("exact", [1, 2, 5], {"[1,2,5]": 1, "[1, 2, 6]": 0}),
        ("number", "<answer> 0.5 </answer>", {"1/2": 1, ".5": 1, "\\boxed{\\frac{1}{2}}": 1, "5": 0}),
        ("iou", [{"bbox_2d": [0, 0, 10, 10]}], {"[0, 0, 10, 5]": 0.5, "[[0,0,10,10],[20,20,30,30]]": 0.5, "here": 0}),
        ("format", "7", {"<think>a</think>\n<answer>1</answer>": 1, "<answer>1</answer>": 0}),
    ],
)
def test_the_shipped_rewards_and_the_automatic_choice_of_one(name, answer, scores):
    assert parts(name, answer, *scores) == {name: list(scores.values())}
    assert name == "format" or parts("auto", answer, *scores) == {"auto": list(scores.values())}


@pytest.mark.parametrize(("answer", "size"), [([4, 4, 30, 30], (112, 56)), ("red", (100, 50))])
def test_a_model_that_writes_pixels_gets_the_pixels_that_the_boxes_are_in(tmp_path, server, answer, size):
    noise_image(100, 50).save(tmp_path / "a.png")
    (tmp_path / "a.jsonl").write_text(json.dumps({"image": "a.png", "question": "Where?", "answer": answer}))
    evaluate(VqaBenchmark(tmp_path / "a.jsonl"), EndpointModel("m", server.url, boxes_in_pixels=True), tmp_path / "out")
    url = server.bodies[0]["messages"][-1]["content"][0]["image_url"]["url"]
    assert Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size == size


def ours(reply, record):
    return {"right": reply == record["answer"], "weight": record["weight"]}


def trl(completions, weight, **kwargs):
    return [w if one[0]["content"] == kwargs["answer"][0] else None for one, w in zip(completions, weight, strict=True)]


async def trl_on_text(prompts, completions):
    return [len(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]


def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth), "pred": solution_str, "length": len(solution_str)}


def broken(reply, record):
    return {"none": lambda: record["missing"], "text": lambda: "1", "nan": lambda: float("nan")}.get(
        reply, lambda: None
    )()


def test_functions_for_us_for_trl_and_for_verl_are_weighed_and_named():
    found = parts(f"{__file__}:ours, 0.5*{__file__}:trl,{__file__}:verl", "7", "7", "8", weight=3)
    assert found == {"overall": [6.5, 3], "right": [1, 0], "weight": [3, 3], "trl": [3, 0], "length": [1, 1]}
    assert parts(f"{__file__}:trl_on_text", "7", "abc", prompt="Hi") == {"trl_on_text": [5]}


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("none", r"a.jsonl, line 1, the reward broken failed at .*test_rewards.py, line \d+: KeyError"),
        ("text", "gave '1'"),
        ("nan", "gave nan"),
        ("other", "returned nothing"),
    ],
)
def test_a_reward_that_fails_names_the_record_and_the_line(reply, message):
    with pytest.raises(UserError, match=message):
        parts(f"{__file__}:broken", "7", reply)


def easyr1_pair(predict, ground_truth, format_weight=0.5):
    right = float(predict == ground_truth)
    return {"overall": (1 - format_weight) * right + format_weight, "format": 1.0, "accuracy": right}


def easyr1_lists(predicts, ground_truths):
    return list(map(easyr1_pair, predicts, ground_truths))


def easyr1_one(reward_input):
    return easyr1_pair(reward_input["response"], reward_input["ground_truth"])


def easyr1_batch(reward_inputs):
    return list(map(easyr1_one, reward_inputs))


@pytest.mark.parametrize("form", ["pair", "lists", "one", "batch"])
def test_easyr1s_overall_is_the_reward_and_its_parts_are_only_logged(form):
    found = parts(f"{__file__}:easyr1_{form}", "7", "7", "8")
    assert found == {"overall": [1, 0.5], "format": [1, 1], "accuracy": [1, 0]}
