"""The recipes of docs/recipes.md, by that page's own commands, and training from a notebook."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import datasets
import pytest

from oddgrid import UserError
from oddgrid.bench import OddGridTask
from oddgrid.cli import evaluate, train
from oddgrid.envs import grade
from oddgrid.rollout import Outcome
from oddgrid.train import Algorithm
from oddgrid.train import train as train_function
from oddgrid.vqa import VqaTask
from tests.endpoint import reply
from tests.helpers import ROOT, noise_image, read_rows
from tests.train.runs import config, timeless

TINY = {f"model.tiny.{key}": value for key, value in config()["model"]["tiny"].items()}
TINY |= {"model.name": "tiny", "model.lora_rank": 0, "model.max_pixels": 256, "model.dtype": "float32"}
TINY |= {"grpo.steps": 2, "grpo.prompts": 4, "grpo.replies": 4, "grpo.max_reply_tokens": 8, "parallel.buckets": 1}


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("oddgrid.rollout.workers._FIRST_PAUSE", 0)
    shutil.copytree(ROOT / "examples", "examples")
    for name, numbers in {"train": range(6), "more": range(4, 14), "val": range(14, 16)}.items():
        rows = [{"image": f"{n}.png", "prompt": "Which?", "answer": "red"} for n in numbers]
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for n in range(16):
        noise_image(16, 16, n).save(f"{n}.png")


def command(script, mentioning, **keys):
    page = (ROOT / "docs/recipes.md").read_text().replace("\\\n", " ")
    (line,) = (line for line in re.findall(rf"^python {script} (.*)", page, re.M) if mentioning in line)
    return [*shlex.split(line), *(f"--config.{key}={value}" for key, value in keys.items())]


@pytest.mark.slow
def test_reasoning_with_a_judge_that_goes_down_loses_no_step(server, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_URL", server.url)
    monkeypatch.setenv("JUDGE_MODEL", "judge")
    calls, outage = [], range(0)

    def judge(body):
        calls.append(body)
        said = json.loads(body["messages"][1]["content"])["reply"]
        return (503, {}) if len(calls) in outage else reply("Yes." if len(said) % 2 else "no")

    server.usual, arguments = judge, command("train.py", "judge.py", **TINY)
    train.main([*arguments, "--workdir=steady"])
    calls.clear()
    outage = [9, *range(30, 999)]
    with pytest.raises(SystemExit):
        train.main(arguments)
    assert re.search(r"failed 6 times at \S*judge.py, line \d+", " ".join(capsys.readouterr().err.split()))
    outage = ()
    train.main(arguments)
    assert "Resuming at step 1" in capsys.readouterr().out
    assert timeless(Path("runs/judged")) == timeless(Path("steady"))
    assert 0 < timeless(Path("steady"))[0]["reward_agrees"] < 1


@pytest.mark.slow
def test_a_tool_environment_is_trained_shown_and_evaluated():
    warmup = {"warmup.steps": 60, "warmup.learning_rate": 2e-2, "warmup.validate_every": 60, "model.train_vision": True}
    train.main(command("train.py", "tool_env.py", **TINY, **warmup))
    run = Path("runs/magnifier")
    replies = [one for group in read_rows(run / "rollouts.jsonl") for one in group["replies"]]
    told = [one["observations"][0] for one in replies if "observations" in one]
    assert told and all(one["text"] == "user: That quarter is <image>" for one in told)
    assert all((run / name).exists() for one in told for name in one["images"]) and told[0]["images"]
    assert "after turn 1" in (run / "report.html").read_text()

    evaluate.main([*command("eval.py", "tool_env.py"), "--out=scores"])
    results = json.loads(Path("scores/results.json").read_text())
    best = max(row.get("val_accuracy", 0) for row in timeless(run) if row["stage"] != "warmup")
    assert (results["count"], results["overall"]) == (2, best) and results["calls"] > 1
    assert "That quarter is" in Path("scores/report.html").read_text()


@pytest.mark.slow
def test_datasets_are_drawn_by_weight_validated_apart_and_share_no_held_out_image():
    keys = {"task.train": "3*train.jsonl,more.jsonl", "task.validation_share": 0.4, "logging.groups": 4}
    train.main(
        ["--config=configs/vqa.py:smolvlm", "--workdir=run", *(f"--config.{k}={v}" for k, v in (TINY | keys).items())]
    )
    sources = [group["id"].partition("/")[0] for group in read_rows(Path("run/rollouts.jsonl"))]
    assert (sources.count("train.jsonl"), sources.count("more.jsonl")) == (9, 3)
    assert timeless(Path("run"))[0]["val_sources"].keys() == {"train.jsonl", "more.jsonl"}


def test_a_held_out_image_is_in_no_dataset_that_is_trained_on():

    for seed in range(4):
        data = VqaTask(train="3*train.jsonl,more.jsonl", validation_share=0.4, seed=seed).load()
        taught, checked = ({one.image_digests for one in own} for own in (data.train, data.validation))
        assert not taught & checked and {one.source for one in data.validation} == data.weights.keys()


def test_a_notebook_passes_records_a_dataset_and_functions():
    records = [{"image": noise_image(16, 16, n), "question": "Which?", "answer": "red"} for n in range(6)]
    settings = config(task={"name": "vqa"}, model={"max_pixels": 256}, grpo={"steps": 1})
    objects = {
        "data": records,
        "validation": datasets.Dataset.from_list(records[:2]).cast_column("image", datasets.Image()),
    }
    objects["algorithm"] = Algorithm(loss=lambda scores, *, scale=2.0: -scale * scores.advantages * scores.logp)
    rows = train_function(settings, "run", reward=[(0.5, lambda reply, record: len(reply)), "auto"], **objects)
    assert rows[0]["reward"] == pytest.approx(0.5 * rows[0]["reward_lambda"]) and rows[0]["gradient_norm"] > 0
    assert rows[0]["val_count"] == 2 and json.loads(Path("run/config.json").read_text())["objective"]["scale"] == 2
    with pytest.raises(UserError, match="python:lambda changed"):
        train_function(settings, "run", reward=[(0.5, lambda reply, record: -len(reply)), "auto"], **objects)


def test_oddgrid_takes_a_reward_of_ones_own():

    Path("mine.py").write_text("def in_row(reply, record):\n    return f\"Row {record['row']},\" in reply\n")
    task = OddGridTask(dataset="small", train_images=7, validation_images=7, reward="binary,0.5*mine.py:in_row")
    data = task.load()
    replies = [data.train[0].target, data.train[0].target.replace("Column ", "Column 1"), "None."]
    graded = grade(task, data.train[0], [Outcome("", text) for text in replies])
    assert graded.rewards == pytest.approx([1.5, 0.7, 0]) and "mine.py" in data.contents
