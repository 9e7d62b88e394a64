import numpy as np
import pytest
import safetensors.numpy

from oddgrid import UserError
from oddgrid.grpo import Settings, loop, speed, train
from oddgrid.grpo.trained import load_trained
from oddgrid.grpo.workdir import Workdir
from oddgrid.runtime.metrics import Metrics
from oddgrid.vlm import Compute, ImageOptions
from tests.helpers import read_rows


def config(**changes):
    sections = {
        "task": {"name": "tests.grpo.tasks:Lengths"},
        "model": {"tiny": {"width": 16, "layers": 1, "vision_layers": 1, "heads": 2, "patch": 8}},
        "warmup": {"steps": 4, "prompts": 4, "validate_every": 2, "learning_rate": 1e-3},
        "grpo": {"steps": 5, "prompts": 4, "updates": 1, "max_reply_tokens": 4, "learning_rate": 1e-3},
        "parallel": {"buckets": 1},
        "checkpoint": {"every": 2},
    }
    return {name: section | changes.get(name, {}) for name, section in sections.items()}


def timeless(workdir):
    return [{k: v for k, v in row.items() if k not in speed.TIMED} for row in read_rows(workdir / "metrics.jsonl")]


def test_an_interrupted_run_ends_as_an_uninterrupted_one(tmp_path, monkeypatch):
    settings = config(model={"lora_rank": 2})
    train(settings, tmp_path / "whole")
    write, stops = Metrics.write, [(4, "warmup"), (2, 2)]

    def write_then_stop(self, *rows):
        write(self, *rows)
        if stops and (rows[-1]["step"], rows[-1]["stage"]) == stops[0]:
            stops.pop(0)
            raise KeyboardInterrupt

    monkeypatch.setattr(Metrics, "write", write_then_stop)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(settings, tmp_path / "cut")
    unfinished = load_trained(Workdir.at(tmp_path / "cut"), ImageOptions(), Compute())
    assert unfinished.settings["weights"] == "step 2 of grpo"
    train(settings, tmp_path / "cut")

    assert timeless(tmp_path / "cut") == timeless(tmp_path / "whole")
    stages = [(row["step"], row["stage"]) for row in timeless(tmp_path / "cut")]
    assert stages == [*((n, "warmup") for n in range(5)), *enumerate([1, 2, 2, 3, 3, 3])]
    cut, whole, base = (
        safetensors.numpy.load_file(tmp_path / folder / "model.safetensors")
        for folder in ("cut/export", "whole/export", "cut/base")
    )
    assert all(np.array_equal(cut[name], whole[name]) for name in whole)
    moved = {name for name in base if not np.array_equal(base[name], cut[name])}
    assert moved and all(name.endswith("weight") and ("layers" in name or "blocks" in name) for name in moved)

    with pytest.raises(UserError, match=r"grpo\.steps is 5 there and 6 now"):
        train(config(model={"lora_rank": 2}, grpo={"steps": 6}), tmp_path / "cut")


def test_warm_up_never_passes_its_ceiling_and_flat_groups_are_reported(tmp_path, capsys):
    warmup = {
        "steps": 200,
        "validate_every": 100,
        "learning_rate": 1e-2,
        "stop_accuracy": 0.3,
        "max_accuracy": 0.6,
    }
    rows = train(config(task={"flat": True}, warmup=warmup, grpo={"steps": loop._FLAT_STEPS}), tmp_path)
    warm = [row for row in rows if row["stage"] == "warmup"]
    assert 1 < len(warm) < 100 and [row["step"] for row in warm] == [*range(len(warm))]
    assert max(row.get("val_accuracy", 0) for row in warm) <= 0.6
    assert rows[-1]["flat_groups"] == 1 and "replies have tied" in capsys.readouterr().err


def test_a_long_prompt_is_refused_by_name_and_the_workdir_stays_usable(tmp_path):
    with pytest.raises(UserError, match=r"Example 'e\d+' has \d+ prompt tokens"):
        train(config(grpo={"max_prompt_tokens": 10}), tmp_path)
    Workdir.at(tmp_path).check(Settings.from_config(config()))


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "base").mkdir()
    with pytest.raises(UserError, match="holds other files"):
        train(config(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["base"]
