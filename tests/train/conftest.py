import os
import signal

import filelock
import pytest

from oddgrid.train import train
from oddgrid.train.metrics.log import Metrics
from tests.train.runs import config


@pytest.fixture(scope="session")
def warm(shared_temp):
    """A model that has learned the form of a reply to `Digits`, and not yet the answers."""
    workdir = shared_temp / "warm"
    with filelock.FileLock(f"{workdir}.lock"):
        if not (workdir / "report.html").exists():
            warmup = {"steps": 50, "learning_rate": 2e-2, "validate_every": 50}
            train(config(warmup=warmup, grpo={"steps": 0}, checkpoint={"every": 99}), workdir)
    return str(workdir / "export")


@pytest.fixture
def signal_at(monkeypatch):
    """`signal_at(step, stage)` sends a signal to this process, once, when that row is written."""
    write, pending = Metrics.write, {}

    def write_and_signal(self, row):
        write(self, row)
        if number := pending.pop((row["step"], row["stage"]), None):
            os.kill(os.getpid(), number)

    monkeypatch.setattr(Metrics, "write", write_and_signal)
    return lambda step, stage, number=signal.SIGINT: pending.update({(step, stage): number})
