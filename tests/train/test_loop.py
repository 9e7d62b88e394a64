import json
import os
import shutil
import stat

import jax
import numpy as np
import pytest

import oddgrid
from oddgrid import UserError
from oddgrid.cli import tools
from oddgrid.train import Settings, export, loop, train
from oddgrid.train.validation import Validator
from oddgrid.train.workdir.folder import Workdir
from oddgrid.train.workdir.models import Trained, load_trained
from oddgrid.vlm import Compute, ImageOptions
from tests.train.runs import assert_same_run, config, exported, timeless


@pytest.mark.slow
def test_ctrl_c_saves_and_the_run_ends_as_an_uninterrupted_one(tmp_path, signal_at):
    settings = config(task={"name": "tests.train.tasks:Lengths"}, model={"lora_rank": 2}, warmup={"steps": 4})
    train(settings, tmp_path / "whole")
    for step, stage, phase in [(2, "warmup", "warmup"), (2, 2, "grpo")]:
        signal_at(step, stage)
        with pytest.raises(KeyboardInterrupt, match=f"saved at step 3 of {phase}"):
            train(settings, tmp_path / "cut")
    unfinished = load_trained(Trained.named(tmp_path / "cut"), ImageOptions(), Compute())
    assert unfinished.settings["weights"] == "step 3 of grpo"
    (tmp_path / "cut/metrics.jsonl").write_text('{"step": 0, "sta')
    train(settings, tmp_path / "cut")

    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    stages = [(row["step"], row["stage"]) for row in timeless(tmp_path / "cut")]
    assert stages == [*((n, "warmup") for n in range(5)), *enumerate([1, 2, 2, 3, 3, 3])]
    base, cut = exported(tmp_path / "cut", "base"), exported(tmp_path / "cut")
    moved = {name for name in base if not np.array_equal(base[name], cut[name])}
    assert moved and all(name.endswith("weight") and ("layers" in name or "blocks" in name) for name in moved)


def sft(**grpo):
    return config(objective={"name": "sft"}, grpo={"curriculum": False, "validate_every": 1, **grpo})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(sft(), workdir := tmp_path_factory.mktemp("finished"))
    return workdir


def test_a_finished_run_takes_more_steps_and_no_fewer(finished, tmp_path, signal_at):
    train(sft(steps=2), tmp_path)
    earlier = exported(tmp_path)
    (tmp_path / "checkpoints/2.best").mkdir()
    signal_at(2, 1)
    with pytest.raises(KeyboardInterrupt):
        train(sft(), tmp_path)
    assert not (tmp_path / "export").exists(), "it would pass for the longer run's"
    train(sft(), tmp_path)
    assert_same_run(tmp_path, finished)
    assert all(np.array_equal(weight, earlier[name]) for name, weight in exported(tmp_path, "export-step2").items())
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2.best", "4", "6"]
    with pytest.raises(UserError, match=r"has taken 5 steps, so grpo\.steps cannot be 4"):
        train(sft(steps=4), tmp_path)
    with pytest.raises(UserError, match=r"grpo\.steps is 5 there and 1 now"):
        train(sft(steps=1), tmp_path)
    with pytest.raises(UserError, match=r"grpo\.learning_rate is 0.001 there and 0.5 now"):
        train(sft(steps=9, learning_rate=0.5), tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint to go on from"):
        train(sft(steps=9), tmp_path)
    assert_same_run(tmp_path, finished)


@pytest.mark.parametrize("damaged", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_cut_short_export_is_not_believed_and_is_written_again(finished, tmp_path, damaged, capsys):
    workdir = shutil.copytree(finished, tmp_path / "run")
    path = workdir / "export" / damaged
    if damaged == "model.safetensors":
        path.write_bytes(path.read_bytes()[:-9])
        assert load_trained(Trained.named(workdir), ImageOptions(), Compute()).settings["weights"] == "step 5 of grpo"
    else:
        path.unlink()
    train(sft(), workdir)
    assert "The export is not whole" in capsys.readouterr().err
    assert path.read_bytes() == (finished / "export" / damaged).read_bytes()


def test_the_exported_weights_are_as_readable_as_any_file(finished):
    umask = os.umask(0)
    os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (finished / "export").iterdir()} == {0o666 & ~umask}


def test_an_epsilon_for_a_bound_is_refused_but_a_run_that_has_one_still_opens(finished, tmp_path, capsys):
    mistaken = sft() | {"objective": {"name": "sft", "clip_low": 0.2}}
    with pytest.raises(UserError, match=r"For an epsilon of 0\.2, give 0\.8"):
        train(mistaken, tmp_path / "new")
    workdir = shutil.copytree(finished, tmp_path / "old")
    stored = json.loads((workdir / "config.json").read_text())
    stored["objective"]["clip_low"] = 0.2
    (workdir / "config.json").write_text(json.dumps(stored))
    assert len(train(mistaken, workdir)) == 6 and "not an epsilon" in capsys.readouterr().err


@pytest.mark.slow
def test_the_warm_up_stops_at_its_accuracy_and_flat_groups_are_reported(tmp_path, capsys):
    warmup = {"steps": 200, "validate_every": 12, "learning_rate": 1e-2, "stop_accuracy": 0.3}
    task = {"name": "tests.train.tasks:Lengths", "flat": True}
    with pytest.raises(UserError, match="max_accuracy is gone"):
        train(config(task=task, warmup=warmup | {"max_accuracy": 0.6}), tmp_path)
    rows = train(config(task=task, warmup=warmup, grpo={"steps": loop._FLAT_STEPS}, checkpoint={"every": 99}), tmp_path)
    *earlier, last = [row["val_accuracy"] for row in rows if row["stage"] == "warmup" and "val_accuracy" in row]
    assert max(earlier) < 0.3 <= last
    assert rows[-1]["flat_groups"] == 1 and "replies have tied" in capsys.readouterr().err


def test_the_best_weights_and_any_kept_step_are_models_even_of_an_unfinished_run(tmp_path, signal_at, monkeypatch):
    validate, scores = Validator.__call__, iter([0.1, 0.2, 0.9, 0.5, 0.4, 0.3])
    monkeypatch.setattr(Validator, "__call__", lambda *own: validate(*own) | {"val_accuracy": next(scores, 0)})
    run = tmp_path / "run"
    signal_at(3, 1)
    with pytest.raises(KeyboardInterrupt):
        train(sft(), run)
    assert "unfinished at step 3" in (run / "report.html").read_text()
    tools.main(["export", f"{run}@2", f"--out={tmp_path / 'second'}"])
    tools.main(["export", str(run), f"--out={tmp_path / 'fourth'}"])
    train(sft(steps=0) | {"model": {"name": f"{run}@best"}}, tmp_path / "next")
    train(sft(), run)
    export(f"{run}@best", tmp_path / "best")
    export(f"{run}@4", tmp_path / "later")

    def same(first, second):
        return jax.tree.all(jax.tree.map(np.array_equal, exported(tmp_path, first), exported(tmp_path, second)))

    assert same("best", "second") and same("best", "next/export") and same("fourth", "later")
    assert not same("best", "fourth") and not same("best", "run/export")
    assert oddgrid.load(f"{run}@best").model.settings["weights"] == "step 2 of grpo"
    assert "best at step 2" in (run / "report.html").read_text()
    with pytest.raises(UserError, match=r"has not kept step 3\. Of the main phase's steps it has 2, 4, 5"):
        oddgrid.load(f"{run}@3")
    with pytest.raises(UserError, match="not empty"):
        export(run, tmp_path / "best")


def test_a_long_prompt_is_refused_by_name_and_the_workdir_stays_usable(tmp_path):
    with pytest.raises(UserError, match=r"Example 'e\d+' has \d+ prompt tokens"):
        train(config(grpo={"max_prompt_tokens": 5}), tmp_path)
    Workdir.at(tmp_path).check(Settings.from_config(config()))


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "base").mkdir()
    with pytest.raises(UserError, match="holds other files"):
        train(config(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


def test_an_object_that_is_no_task_is_told_what_it_lacks(tmp_path):
    with pytest.raises(UserError, match="lacks load, episode, rewards to be an Env"):
        train(config(task={"name": "argparse:Namespace"}), tmp_path)
