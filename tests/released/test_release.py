"""What a release offered, and what it stored, still work. `freeze.py` made each folder here, at its commit."""

import copy
import json
import re
import sys
import tarfile
from pathlib import Path

import pytest

from map_agent.cli import main as map_agent
from oddgrid.bench import OddGridTask
from oddgrid.cli import config_file, evaluate, train
from oddgrid.cli.workdirs import Command
from oddgrid.io.files import flatten
from oddgrid.train import Settings
from tests.helpers import noise_image, read_rows

FIRST, SECOND = RELEASES = "c751111", "506f723"


def stored_by(*releases):
    return pytest.mark.parametrize("commands", releases, indirect=True)


@pytest.fixture
def commands(request, tmp_path, monkeypatch):
    """The arguments that made the stored folders, which are now in the working directory."""
    with tarfile.open(Path(__file__).with_name(request.param) / "stored.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "commands.json").read_text())


@pytest.mark.parametrize("example", ["own_task", pytest.param("own_env", marks=pytest.mark.slow)])
def test_the_released_examples_run(example, tmp_path, monkeypatch, tiny_folder):
    with tarfile.open(Path(__file__).with_name(SECOND) / "examples.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, example, raising=False)
    noise_image(16, 16).save("a.png")
    for name in ("train.jsonl", "val.jsonl"):
        Path(name).write_text(json.dumps({"image": "a.png", "prompt": "What?", "answer": "noise"}))
    keys = {
        "model.name": tiny_folder,
        "grpo.steps": 1,
        "grpo.prompts": 4,
        "grpo.replies": 2,
        "grpo.max_reply_tokens": 2,
    }
    train.main([f"--config=examples/{example}.py", "--workdir=run", *(f"--config.{k}={v}" for k, v in keys.items())])
    assert [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [0, 1]
    Path("said.jsonl").write_text('{"id": "red", "response": "Red."}')
    evaluate.main(["--bench=examples/own_benchmark.py:Colours", "--predictions=said.jsonl", "--out=colours"])
    assert json.loads(Path("colours/results.json").read_text())["overall"] == 0.25


@pytest.mark.parametrize(
    ("version", "preset", "then", "flags", "folder"),
    [
        (2, "paper", {"task.test_prompt": "long"}, {}, "grpo_curriculum-paper"),
        (2, "paper", {"task.test_prompt": "long"}, {"seed": "3"}, "grpo_curriculum-paper-0a1b2c"),
        (1, "smolvlm", {"grpo.steps": 25, "objective.name": "grpo"}, {}, "grpo_curriculum-smolvlm"),
        (2, "paper", {"grpo.learning_rate": 0.5}, {"seed": "3"}, None),
        (3, "paper", {"task.test_prompt": "long"}, {"seed": "3"}, None),
    ],
)
def test_a_command_finds_its_run_whatever_its_preset_has_become(
    tmp_path, monkeypatch, version, preset, then, flags, folder
):
    monkeypatch.chdir(tmp_path)
    path, _ = config_file.locate("grpo_curriculum")
    plain = config_file.load(path, preset)
    config_file.override(config := copy.deepcopy(plain), flags)
    stored = Settings.from_config(config).to_config()
    for key, value in then.items():
        config_file.put(stored, key, value)
    (old := Path("runs", folder or "grpo_curriculum-paper-0a1b2c")).mkdir(parents=True)
    (old / "config.json").write_text(json.dumps({"format_version": version, **stored}))
    found, resumed = Command(path, plain, config, flags).workdir(None)
    assert (found == old) == bool(folder) == (then.items() <= flatten(resumed).items())


def assert_goes_on_as_released(found, expected):
    for row, wanted in zip(read_rows(found / "metrics.jsonl"), read_rows(expected / "metrics.jsonl"), strict=True):
        for key in wanted.keys() & {"step", "stage", "reward", "loss", "kl", "gradient_norm", "val_accuracy"}:
            close = pytest.approx(wanted[key], rel=0.02, abs=1e-4) if isinstance(wanted[key], float) else wanted[key]
            assert row[key] == close, (key, row)


@stored_by(FIRST)
def test_an_interrupted_run_is_found_by_its_command_and_goes_on(commands, tmp_path, capsys):
    before = sorted((tmp_path / "runs").iterdir())
    train.main(commands["finished"])
    printed = capsys.readouterr().out
    assert "Resuming at step 3 of grpo" in printed
    assert sorted((tmp_path / "runs").iterdir()) == before
    (resumed,) = (path.parent for path in tmp_path.glob("runs/*/export"))
    assert_goes_on_as_released(resumed, tmp_path / "finished")


@stored_by(SECOND)
@pytest.mark.parametrize(("run", "step"), [("finished", 3), pytest.param("zoom", 2, marks=pytest.mark.slow)])
def test_an_interrupted_run_of_the_second_release_is_found_and_goes_on(commands, tmp_path, capsys, run, step):
    train.main(commands[run])
    assert f"Resuming at step {step} of grpo" in capsys.readouterr().out
    (resumed,) = (path.parent for path in tmp_path.glob("runs/*/export"))
    assert_goes_on_as_released(resumed, tmp_path / run)


@stored_by(FIRST, pytest.param(SECOND, marks=pytest.mark.slow))
def test_an_interrupted_lora_run_goes_on(commands, tmp_path):
    train.main(commands["lora"])
    (resumed,) = (path.parent for path in tmp_path.glob("runs/*/export"))
    assert_goes_on_as_released(resumed, tmp_path / "lora")


@pytest.mark.slow
@stored_by(*RELEASES)
def test_a_run_that_was_stopped_in_its_warm_up_goes_on_from_a_copy_of_the_old_config(commands, tmp_path, capsys):
    old = Path("copied_config.py")  # With the upgrade step of CHANGELOG.md.
    moved = {
        "runtime.errors": "io.errors",
        "runtime.placement": "distributed.placement",
        "oddgrid.grpo": "oddgrid.train",
    }
    old.write_text(re.sub("|".join(moved), lambda match: moved[match[0]], old.read_text()))
    train.main(["--config=copied_config.py", *commands["finished"][1:], "--workdir=stopped_in_warmup"])
    assert "Resuming at step 20 of warmup" in capsys.readouterr().out
    assert_goes_on_as_released(tmp_path / "stopped_in_warmup", tmp_path / "finished")


@stored_by(FIRST)
def test_a_finished_run_whose_metrics_were_cut_short_takes_more_steps(commands, tmp_path, capsys):
    path = tmp_path / "finished/metrics.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:64])[:-5])
    train.main([*commands["finished"], "--workdir=finished", "--config.grpo.steps=8"])
    assert "lacks 4 row(s)" in capsys.readouterr().err
    assert [(row["step"], row["stage"]) for row in read_rows(path)[61:]] == [(0, 1), (1, 2), (6, 3), (7, 3), (8, 3)]
    assert [path.name for path in (tmp_path / "finished/checkpoints").iterdir()] == ["70"]


@pytest.mark.parametrize("folder", ["grid_scores", "map_scores", "search_scores"])
@stored_by(*RELEASES)
def test_an_evaluation_resumes_to_the_same_results(commands, tmp_path, folder):
    rows, results = read_rows(tmp_path / folder / "samples.jsonl"), (tmp_path / folder / "results.json").read_text()
    kept = rows[:-1] if folder == "grid_scores" else rows
    (tmp_path / folder / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))
    evaluate.main([*commands[folder], f"--out={folder}"])
    found, stored = (flatten(json.loads(text)) for text in ((tmp_path / folder / "results.json").read_text(), results))
    changed = [key for key in stored if found[key] != stored[key]]
    assert [key for key in changed if not re.search("interval|earlier_agent", key)] == ["format_version"]
    assert read_rows(tmp_path / folder / "samples.jsonl")[-1]["response"] == rows[-1]["response"]


@stored_by(FIRST)
def test_a_trace_of_the_first_search_says_so_where_that_made_up_its_answer(commands, capsys):
    map_agent.main(["replay", "search_scores"])
    assert capsys.readouterr().out.count("was made by version 1 of the agent") == 2


@pytest.mark.parametrize(("folder", "count"), [("asked", 1), ("map_scores", 2)])
@stored_by(*RELEASES)
def test_stored_traces_replay(commands, capsys, folder, count):
    map_agent.main(["replay", folder])
    assert f"{count} trace(s) replayed" in capsys.readouterr().out


@stored_by(*RELEASES)
def test_prepared_data_is_read_and_not_built_again(commands, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("tfds/**/*array_record*")}
    data = OddGridTask(data="grids", data_dir="tfds").load()
    assert len(data.train) == 28 and data.train[-1].images[0]().size == data.train[-1].image_sizes[0]
    assert before and {path: path.stat().st_mtime_ns for path in tmp_path.glob("tfds/**/*array_record*")} == before
