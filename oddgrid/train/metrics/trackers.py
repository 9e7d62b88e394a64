"""Weights & Biases and MLflow, which get the numbers of each metric row."""

import importlib.util
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from oddgrid.io import files, terminal
from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.files import Json
from oddgrid.io.paths import is_remote
from oddgrid.train.settings import Settings
from oddgrid.train.workdir.folder import Workdir


class _Client(Protocol):
    def log(self, scalars: dict[str, float], phase: str, step: int) -> None: ...

    def close(self, *, has_failed: bool) -> None: ...


class _Wandb:
    def __init__(self, settings: Settings, workdir: Workdir, id: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Or it would write to a third party.
        import wandb

        folder = None if is_remote(workdir.root) or "WANDB_DIR" in os.environ else str(workdir.root)
        named = {"project": settings.logging.project, "name": workdir.root.name, "id": id, "dir": folder}
        quiet = wandb.Settings(console="off", quiet=True)
        self._run = wandb.init(**named, config=settings.to_config(), resume="allow", settings=quiet)
        # Each phase has a step of its own. W&B's counter may never go back, as a resumed run's step does.
        for phase in ("warmup", "grpo"):
            self._run.define_metric(f"{phase}/*", step_metric=f"{phase}/step")

    def log(self, scalars: dict[str, float], phase: str, step: int) -> None:
        self._run.log(scalars | {f"{phase}/step": step})

    def close(self, *, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


class _Mlflow:
    def __init__(self, settings: Settings, workdir: Workdir, id: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow.entities

        self._client, self._metric, name = mlflow.MlflowClient(), mlflow.entities.Metric, settings.logging.project
        known = self._client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else self._client.create_experiment(name)
        if earlier := self._client.search_runs([experiment], f"tags.oddgrid = '{id}'"):
            self._id = earlier[0].info.run_id
            self._client.update_run(self._id, "RUNNING")
            return
        self._id = self._client.create_run(experiment, tags={"oddgrid": id}, run_name=workdir.root.name).info.run_id
        keys = files.flatten(settings.to_config()).items()
        self._client.log_batch(self._id, params=[mlflow.entities.Param(key, str(value)[:500]) for key, value in keys])

    def log(self, scalars: dict[str, float], phase: str, step: int) -> None:
        now = round(1000 * time.time())
        metrics = [self._metric(re.sub(r"[^\w./ -]", "_", key), value, now, step) for key, value in scalars.items()]
        self._client.log_batch(self._id, metrics)

    def close(self, *, has_failed: bool) -> None:
        self._client.set_terminated(self._id, "KILLED" if has_failed else "FINISHED")


_CLIENTS: dict[str, Callable[[Settings, Workdir, str], _Client]] = {"wandb": _Wandb, "mlflow": _Mlflow}


def check_installed(settings: Settings) -> None:
    for name in settings.logging.tracker_names:
        require(importlib.util.find_spec(name), f"logging.trackers={name} needs pip install -e '.[{name}]'.")


def scalars(row: Json) -> tuple[str, dict[str, float]]:
    """The row's phase, and its numbers under that name."""
    phase = "warmup" if row["stage"] == "warmup" else "grpo"
    flat = files.flatten(row).items()
    return phase, {f"{phase}/{key}": value for key, value in flat if key != "step" and isinstance(value, int | float)}


class Tracker:
    """A resumed run goes on in the same tracked run. A service that fails later does not stop the training."""

    def __init__(self, name: str, settings: Settings, workdir: Workdir) -> None:
        self._name, self._has_warned = name, False
        try:
            self._client = _CLIENTS[name](settings, workdir, workdir.tracking_id())
        except Exception as error:  # Each client has its own kinds.
            raise UserError(f"{name} could not be started ({first_line(error)}).") from error

    def extend(self, rows: Sequence[Json]) -> None:
        for row in rows:
            phase, numbers = scalars(row)
            self._try(self._client.log, numbers, phase, row["step"])

    def close(self, *, has_failed: bool) -> None:
        self._try(self._client.close, has_failed=has_failed)

    def _try(self, call: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        try:
            call(*arguments, **keywords)
        except Exception as error:
            if not self._has_warned:
                terminal.warn(f"{self._name} failed ({first_line(error)}). metrics.jsonl still has every row.")
            self._has_warned = True
