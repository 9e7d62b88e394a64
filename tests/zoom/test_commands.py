"""The `cpu` preset, made small, from training to a report."""

import json
import signal

import pytest

from map_agent.building.roofs import write_roofs
from map_agent.cli import main
from oddgrid.cli import evaluate, train
from oddgrid.train.metrics.log import Metrics
from tests.helpers import ROOT, read_rows


@pytest.mark.slow
def test_a_run_resumes_and_its_workdir_is_evaluated_with_its_own_agent_and_data(tmp_path, monkeypatch, capsys):
    write_roofs(tmp_path / "roofs", {"Train": 16, "Validation": 4})
    keys = "warmup.steps=60 warmup.prompts=4 warmup.learning_rate=1e-2 warmup.validate_every=60"
    keys += " grpo.steps=2 grpo.prompts=4 grpo.replies=2 parallel.sample_batch=2 parallel.validation_batch=1"
    keys += " parallel.micro_batch=1 model.tiny.width=32 model.tiny.layers=1 model.tiny.vision_layers=1"
    flags = [f"--config.{key}" for key in [*keys.split(), f"task.data={tmp_path}/roofs"]]
    command, write = [f"--config={ROOT}/configs/zoom_grpo.py:cpu", f"--workdir={tmp_path}/run", *flags], Metrics.write

    def write_and_stop(self, row):
        write(self, row)
        if row["stage"] != "warmup" and row["step"] == 0:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Metrics, "write", write_and_stop)
    with pytest.raises(SystemExit):
        train.main(command)
    train.main(command)
    assert "Resuming at step 1 of grpo" in capsys.readouterr().out
    rows = read_rows(tmp_path / "run/metrics.jsonl")
    assert all({"zooms", "on_target"} <= row.keys() for row in rows)
    assert all(row["sampler_gap"] < 1e-4 and row["zooms"] > 1 and "reward_zoom" in row for row in rows[-3:-1])

    evaluate.main(["--bench=uhr_micro", "--agent=zoom", f"--model={tmp_path}/run", f"--out={tmp_path}/out"])
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["zooming"]["zooms"] == rows[-1]["val_metrics"]["zooms"] == 2
    assert sum(row["score"] for row in read_rows(tmp_path / "out/samples.jsonl")) / 4 == rows[-1]["val_accuracy"]
    main.main(["replay", f"{tmp_path}/out"])
    assert "4 trace(s) replayed" in capsys.readouterr().out
