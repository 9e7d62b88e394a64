import json
import os
import socket
import subprocess
import sys

import jax
import pytest

from oddgrid.cli import config_file, evaluate, tools, train
from oddgrid.cli.command import as_command
from oddgrid.train import Settings
from tests.helpers import ROOT, read_rows, write_icons

CONFIG = "--config=configs/grpo_curriculum.py"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    """Outside the checkout, so that the config is found inside the package."""
    monkeypatch.chdir(tmp_path)
    write_icons(tmp_path / "icons")


def refusal(capsys, main, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert exit.value.code == 1 and line.startswith("error: ")
    return line


@pytest.mark.slow
def test_generate_train_and_evaluate(tmp_path, capsys):
    keys = {"task.icons": "icons", "task.train_images": 700}
    keys |= {"grpo.steps": 100, "grpo.prompts": 16, "grpo.curriculum": False, "task.ranges.grid": "3,3"}
    command = [CONFIG, *(f"--config.{key}={value}" for key, value in keys.items())]
    train.main(command)
    printed = capsys.readouterr().out
    assert printed.startswith("Preset cpu") and "after GRPO (100 steps)" in printed and "4-type" in printed
    (workdir,) = (tmp_path / "runs").iterdir()
    assert {"config.json", "checkpoints", "export", "report.html", "curve.png", "tensorboard"} < {
        p.name for p in workdir.iterdir()
    }
    rows = read_rows(workdir / "metrics.jsonl")
    first, *_, last = (row for row in rows if row["stage"] != "warmup")
    assert {"reward", "kl", "entropy", "clipped", "flat_groups", "sampler_gap", "samples"} < set(first)
    assert first["val_accuracy"] <= 0.6 and last["val_accuracy"] >= first["val_accuracy"] + 0.2

    train.main(command)
    assert read_rows(workdir / "metrics.jsonl") == rows
    assert "preset is 'cpu' there" in refusal(capsys, train.main, f"{CONFIG}:smolvlm", f"--workdir={workdir}")

    evaluate.main(["--bench=oddgrid", f"--model={workdir}", "--split=val", "--prompt=short", "--out=scored"])
    assert f"The model is {workdir}" in capsys.readouterr().out
    results = json.loads((tmp_path / "scored" / "results.json").read_text())
    assert (results["count"], results["overall"]) == (last["val_count"], pytest.approx(last["val_accuracy"]))


def test_the_paper_preset_is_the_papers_recipe_and_the_default_on_an_accelerator(monkeypatch):
    monkeypatch.setattr("oddgrid.distributed.placement.has_accelerator", lambda: True)
    settings = Settings.from_config(config_file.load(*config_file.locate("grpo_curriculum")))
    grpo = settings.grpo
    assert (settings.preset, settings.model.name, settings.warmup.steps) == (
        "paper",
        "Qwen/Qwen3-VL-2B-Instruct",
        0,
    )
    assert (grpo.steps, grpo.prompts, grpo.replies, grpo.updates, grpo.learning_rate) == (
        100,
        512,
        3,
        2,
        1e-6,
    )


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.grpo.stepz=3", "Did you mean 'grpo.steps'?"),
        ("--config.objective.clip_low=0.2", "For an epsilon of 0.2, give 0.8"),
        ("--config.seed=one", "seed must be of type int"),
        ("--config.grpo.prompts=30", "cannot be split evenly"),
        ("--config.model.name=./nowhere", "no such model folder"),
        ("--config.task.ranges.grid=(4,3)", "The range grid"),
        ("--config.task.name=odd_grid", "Did you mean 'oddgrid'?"),
        (f"{CONFIG}:gpu", "Unknown preset 'gpu'"),
    ],
)
def test_bad_training_input_gets_one_message(capsys, argument, message):
    assert message in refusal(capsys, train.main, CONFIG, argument)


def test_a_broken_svg_and_a_missing_image_are_named(tmp_path, capsys):
    tools.main(["generate", "--out=grids", "--count=3", "--dataset=small", "--icons=icons", "--split=TRAIN"])
    capsys.readouterr()
    (tmp_path / "grids/train_data/image/image_1.png").unlink()
    message = "train_data.json, record 2: the image image_1.png is missing"
    assert message in refusal(capsys, train.main, CONFIG, "--config.task.data=grids")
    assert message in refusal(capsys, evaluate.main, "--bench=oddgrid", "--data=grids", "--split=train")
    assert "expected test_data.json" in refusal(capsys, evaluate.main, "--bench=oddgrid", "--data=grids")
    (tmp_path / "icons/bad.svg").write_text("<svg>")
    tools.main(["generate", "--out=others", "--count=1", "--dataset=small", "--icons=icons"])
    assert "bad.svg" in capsys.readouterr().err and (tmp_path / "others/test_data.json").exists()


def test_an_unreachable_hub_gets_one_message(tmp_path):
    with socket.socket() as closed:  # Bound and not listening, so connections are refused.
        closed.bind(("127.0.0.1", 0))
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        command = [sys.executable, ROOT / "train.py", CONFIG, "--config.model.name=nobody/nothing"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    (line,) = (line for line in done.stderr.splitlines() if "libtpu" not in line)  # It prints a tip on import.
    assert done.returncode == 1 and "'nobody/nothing'" in line and "could not be fetched" in line


def test_running_out_of_device_memory_names_what_to_lower(capsys):
    with pytest.raises(SystemExit), as_command():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")
    printed = capsys.readouterr().err
    assert "allocate 9 bytes" in printed and "parallel.micro_batch" in printed


def test_a_mistake_in_a_config_file_is_named_with_its_line(tmp_path, capsys):
    lines = ["from oddgrid.configs.grpo_curriculum import get_config as base", "def get_config():", "  c = base()"]
    (tmp_path / "mine.py").write_text("\n".join([*lines, "  c.grpo.stepz = 3", "  return c"]))
    message = refusal(capsys, train.main, "--config=mine.py")
    assert "mine.py, line 4" in message and "stepz" in message


def test_a_config_that_builds_on_a_preset_and_takes_no_argument_resumes(tmp_path, capsys):
    lines = [
        "from oddgrid.configs.grpo_curriculum import get_config as base",
        "def get_config():",
        "  return base('cpu')",
    ]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    keys = {"task.icons": "icons", "task.train_images": 7, "task.validation_images": 4, "model.tiny.width": 16}
    keys |= {"warmup.steps": 0, "grpo.steps": 0, "objective.name": "sft", "objective.kl_weight": 0.5}
    keys |= {"warmup.stop_accuracy": 0.5}  # The preset's first definition would have refused it.
    command = ["--config=mine.py", "--workdir=run", *(f"--config.{key}={value}" for key, value in keys.items())]
    train.main(command)
    train.main(command)
    printed = capsys.readouterr()
    assert "taken all its steps" in printed.out and "Under sft, objective.kl_weight is 0.0 and not 0.5" in printed.err
    assert "has no presets" in refusal(capsys, train.main, "--config=mine.py:cpu")


def test_a_model_that_cannot_fit_is_refused_before_the_data_is_built(tiny_folder, capsys, monkeypatch):
    monkeypatch.setattr("oddgrid.distributed.chips.memory", lambda device: 1000)
    assert "GB on each device" in refusal(capsys, train.main, f"{CONFIG}:paper", f"--config.model.name={tiny_folder}")
