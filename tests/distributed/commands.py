"""Runs the real commands as processes: one host or several, to their end or to a signal."""

import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.numpy

from oddgrid.train.metrics import speed
from tests.helpers import ROOT

TRAIN = [str(ROOT / "train.py"), f"--config={ROOT}/tests/distributed/config.py"]
EVAL = [str(ROOT / "eval.py")]
_PATIENCE = 240


def start(arguments, hosts=1, devices=4, **environment):
    """A process for each host, which has `devices` CPU devices."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        joining = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--num_hosts={hosts}", "--host_timeout=30"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | environment
    return [
        subprocess.Popen(
            [sys.executable, *(str(a).replace("{host}", str(host)) for a in arguments)]
            + [*joining, f"--host_index={host}"] * (hosts > 1),
            env={key: value.replace("{host}", str(host)) for key, value in environment.items()},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for host in range(hosts)
    ]


def finish(processes, status=0):
    """What they printed. `status` may be None for any but 0."""
    try:
        printed = "".join(process.communicate(timeout=_PATIENCE)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert all(p.returncode != 0 if status is None else p.returncode == status for p in processes), printed
    return printed


def run(arguments, status=0, **options):
    return finish(start(arguments, **options), status)


def wait_for(condition, processes):
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes), finish(processes, None)
        time.sleep(0.002)


def row_count(workdir):
    path = workdir / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def outcome(read):
    """A finished run's metric rows, less their times, and its exported weights. `read` takes a path within it."""
    rows = [json.loads(line) for line in read("metrics.jsonl").splitlines()]
    timeless = [{key: value for key, value in row.items() if key not in speed.TIMED} for row in rows]
    return timeless, safetensors.numpy.load(read("export/model.safetensors"))


def outcome_in(workdir):
    return outcome(lambda name: (workdir / name).read_bytes())


def assert_identical(found, expected):
    assert found[0] == expected[0]
    assert all(np.array_equal(found[1][name], weight) for name, weight in expected[1].items())


def assert_close(found, expected):
    for row, wanted in zip(found[0], expected[0], strict=True):
        # Padding depends on how many prompts share a micro-batch, and the sample replies on which comes first.
        for key in wanted.keys() - {"padding", "samples"}:
            exact = not isinstance(wanted[key], float)
            assert row[key] == (wanted[key] if exact else pytest.approx(wanted[key], rel=2e-3, abs=2e-5)), (key, row)
    for name, weight in expected[1].items():
        # Adam turns rounding in a gradient of nearly zero into a whole step, so a few entries may stray.
        assert np.mean(np.abs(found[1][name] - weight) > 2e-5) < 0.02 or "qkv.bias" in name, name
