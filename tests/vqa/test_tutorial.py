"""The tutorial's own commands on the tiny model, and what they leave behind."""

import contextlib
import json
import re
import shlex

import numpy as np
import pytest

import oddgrid
from oddgrid.cli import evaluate, tools, train
from oddgrid.vlm import open_pretrained
from tests.helpers import ROOT, noise_image, read_rows

SMALL = {"model.name": "tiny", "model.tiny.width": 16, "model.tiny.layers": 1, "model.tiny.vision_layers": 1}
SMALL |= {
    "warmup.steps": 30,
    "warmup.learning_rate": 0.03,
    "model.decoder.train": "whole",
    "model.encoder.train": "lora",
    "model.connector.train": "whole",
    "model.connector.lr_scale": 0.5,
}
SMALL |= {"grpo.steps": 2, "grpo.prompts": 4, "warmup.prompts": 4, "grpo.max_reply_tokens": 4, "parallel.buckets": 1}
QUESTION, PHOTO = "Is this a car or a boat? One word.", "photos/test/car/0901.jpg"


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    folder, page = tmp_path_factory.mktemp("tutorial"), (ROOT / "docs/tutorial.md").read_text()
    for n in range(1, 13):
        path = folder / "photos" / ("train" if n > 4 else "test") / ("car" if n % 2 else "boat") / f"09{n:02}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        noise_image(16, 16, n).save(path)
    (folder / "rewards.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    mains = {"train.py": train.main, "eval.py": evaluate.main, "oddgrid": tools.main}
    with contextlib.chdir(folder):
        for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line.removeprefix("python "))
            mains[program](arguments + [f"--config.{k}={v}" for k, v in SMALL.items() if program == "train.py"])
    return folder


@pytest.fixture(autouse=True)
def _there(followed, monkeypatch):
    monkeypatch.chdir(followed)


def test_whole_groups_are_kept_and_shown(followed):
    groups, rows = read_rows("runs/photos/rollouts.jsonl"), read_rows("runs/photos/metrics.jsonl")
    assert [group["step"] for group in groups] == [0, 0, 1, 1, 2, 2] and {"reward_right", "reward_brief"} < set(
        rows[-1]
    )
    for group in groups:
        replies = group["replies"]
        assert len(replies) == 16 and QUESTION in group["prompt"]
        assert all(
            one["reward"] == pytest.approx(sum(one["parts"].values())) and one["finish_reason"] for one in replies
        )
        assert np.argmax([one["reward"] for one in replies]) == np.argmax([one["advantage"] for one in replies])
    assert any(one["advantage"] for group in groups for one in group["replies"])
    assert "Sampled groups" in (followed / "runs/photos/report.html").read_text()


def test_the_comparison_lists_what_differs(followed):
    expected = "key,photos,photos-sft\nobjective.name,grpo,sft\n"
    assert (followed / "runs/curves/settings.csv").read_text() == expected


def test_the_test_split_is_scored_by_the_runs_own_reward(followed):
    results = json.loads((followed / "runs/test/results.json").read_text())
    assert (results["count"], set(results["groups"]), set(results["parts"])) == (4, {"car", "boat"}, {"right", "brief"})
    assert results["overall"] == pytest.approx(sum(results["parts"].values())) and results["parts"]["brief"] > 0


def test_pass_at_k(followed):
    evaluate.main(
        [
            "--bench=vqa",
            "--data=photos:test",
            "--model=runs/photos",
            "--samples=4",
            "--reward=exact",
            "--out=k",
            "--temperature=2",
        ]
    )
    results, rows = json.loads((followed / "k/results.json").read_text()), read_rows("k/samples.jsonl")
    solved = {row["record_id"] for row in rows if row["score"]}
    assert (len(rows), results["pass_at"]["4"]) == (16, len(solved) / 4)
    assert results["pass_at"]["1"] == results["overall"] < results["pass_at"]["4"]


def test_chat_and_rank_from_python():
    model = oddgrid.load("runs/photos")
    chat = [{"role": "user", "content": [{"type": "image", "image": PHOTO}, {"type": "text", "text": QUESTION}]}]
    (greedy,) = model.chat(QUESTION, [PHOTO], max_tokens=4)
    assert len(set(model.chat(chat, n=8, temperature=3, max_tokens=4))) > 1
    assert model.chat(chat, n=8, temperature=3, top_p=0.01, max_tokens=4) == [greedy] * 8
    ranked = model.rank(chat, ["boat boat boat", "car", "boat"])
    assert ranked[0].text == greedy and ranked[-1].text == "boat boat boat"
    assert model.rank(chat, [greedy])[0].logp == pytest.approx(ranked[0].logp, abs=1e-4), "padding is not scored"
    assert open_pretrained("runs/photos").folder.name == "export"
