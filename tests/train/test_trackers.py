"""The real clients, with no server."""

import signal

import pytest

from oddgrid.train import train
from tests.helpers import read_rows
from tests.train.runs import config


@pytest.mark.slow
def test_wandb_mlflow_and_a_callback_get_every_row_of_a_resumed_run(tmp_path, monkeypatch, signal_at):
    settings = {"WANDB_MODE": "offline", "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri()}
    for key, value in (settings | {"MLFLOW_ALLOW_FILE_STORE": "true", "HOME": str(tmp_path)}).items():
        monkeypatch.setenv(key, value)
    seen, tracked = [], config(logging={"trackers": "wandb, MLflow", "project": "tests"})
    signal_at(2, 2, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(tracked, tmp_path / "run", seen.append)
    train(tracked, tmp_path / "run", callback=seen.append)
    rows = read_rows(tmp_path / "run/metrics.jsonl")
    assert seen == rows

    import mlflow
    import wandb

    wandb.teardown()
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("tests").experiment_id])
    history = client.get_metric_history(run.info.run_id, "grpo/reward")
    assert [(one.step, one.value) for one in history] == [(row["step"], row["reward"]) for row in rows]
    assert (run.info.status, run.data.params["grpo.steps"]) == ("FINISHED", "5")
    logs = list(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in logs}) == 1, "both parts have one id"
    assert sum(path.read_bytes().count(b"grpo/flat_groups") for path in logs) >= len(rows)
