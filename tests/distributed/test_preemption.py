"""Kills, stops, damage and full disks."""

import errno
import random
import shutil
import signal
import time

import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

from oddgrid import UserError
from oddgrid.distributed.checkpoints import Checkpoints
from oddgrid.distributed.placement import FullySharded
from oddgrid.train import Settings
from oddgrid.train.metrics.log import Metrics
from oddgrid.train.workdir.folder import Workdir
from tests.distributed.commands import (
    TRAIN,
    assert_close,
    assert_identical,
    finish,
    outcome_in,
    row_count,
    run,
    start,
    wait_for,
)


@pytest.mark.slow
def test_a_run_that_is_stopped_and_killed_ends_bit_for_bit_the_same(plain_run, tmp_path):
    command = [*TRAIN, f"--workdir={tmp_path}"]
    moments = [
        (signal.SIGTERM, lambda: row_count(tmp_path) >= 5),  # Between two of the warm-up's validations.
        (signal.SIGKILL, lambda: row_count(tmp_path) >= 11),  # Between the warm-up and GRPO.
        (signal.SIGKILL, lambda: row_count(tmp_path) >= 14),  # The first step of stage 2.
        (signal.SIGKILL, lambda: row_count(tmp_path) >= 16 and any(tmp_path.glob("checkpoints/*tmp*/state*"))),
    ]
    for number, moment in moments:
        (process,) = start(command)
        wait_for(moment, [process])
        time.sleep(random.uniform(0, 0.02))
        process.send_signal(number)
        finish([process], 143 if number == signal.SIGTERM else -number)
    assert "Resuming at step" in run(command)
    assert_identical(outcome_in(tmp_path), outcome_in(plain_run))
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["21", "22"]


@pytest.mark.slow
def test_a_damaged_checkpoint_of_four_devices_gives_way_to_an_older_one_on_two_shards(plain_run, tmp_path):
    workdir = shutil.copytree(plain_run, tmp_path / "run")
    shutil.rmtree(workdir / "export")
    largest = max(
        (path for path in workdir.glob("checkpoints/22/state/**/*") if path.is_file()), key=lambda p: p.stat().st_size
    )
    largest.write_bytes(largest.read_bytes()[:100])
    printed = run([*TRAIN, f"--workdir={workdir}", "--config.parallel.strategy=fsdp"], devices=2)
    assert "22 is damaged" in printed and "Resuming at step 10" in printed and "fsdp over 2" in printed
    assert_close(outcome_in(workdir), outcome_in(plain_run))


@pytest.mark.slow
def test_a_second_sigterm_ends_a_run_whose_reward_hangs(tmp_path):
    lines = ["from tests.distributed import config", "def get_config():"]
    task = {"name": "tests.train.tasks:Hanging", "mark": str(tmp_path / "hung")}
    (tmp_path / "hanging.py").write_text("\n".join([*lines, f"    return config.get_config() | {{'task': {task}}}"]))
    (process,) = start([TRAIN[0], f"--config={tmp_path}/hanging.py", f"--workdir={tmp_path}/run"])
    wait_for((tmp_path / "hung").exists, [process])
    process.terminate()
    time.sleep(1)
    assert process.poll() is None
    process.terminate()
    assert "Signal again to end at once" in finish([process], 143)


@pytest.fixture
def saved(tmp_path):
    placement = FullySharded()
    state = placement.put({"w.kernel": np.random.default_rng(0).integers(0, 2**32, (64, 256), np.uint32)})
    checkpoints = Checkpoints(epath.Path(tmp_path), keep=1)
    checkpoints.save(1, state, {})
    checkpoints.wait()
    return checkpoints, state, lambda notes: placement.shapes(state)


def test_one_changed_bit_is_found_and_the_only_checkpoint_is_left_alone(saved, tmp_path):
    checkpoints, state, like = saved
    assert np.array_equal(checkpoints.restore_newest(like).state["w.kernel"], state["w.kernel"])
    path = max((path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    data = bytearray(path.read_bytes())
    data[5000] ^= 1
    path.write_bytes(data)
    with pytest.raises(UserError, match=r"is damaged \(w.kernel has changed\), and there is no older one"):
        checkpoints.restore_newest(like)
    assert path.exists()


def test_pruning_removes_only_what_is_ours(saved, tmp_path):
    checkpoints, state, _ = saved
    theirs = ["007", "1.best", "1_copy", "40.best", "notes.txt"]
    for name in [*theirs, "5.orbax-checkpoint-tmp", "6.removed"]:
        (tmp_path / name).mkdir()
    checkpoints.save(2, state, {})
    checkpoints.close()
    assert {path.name for path in tmp_path.iterdir()} == {"2", *theirs}


def test_a_full_disk_loses_nothing_older_and_says_so(saved, monkeypatch):
    checkpoints, state, like = saved

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "finalize", full)
    checkpoints.save(2, state, {})
    with pytest.raises(UserError, match=r"2 was not written \(the disk is full\). Checkpoint 1 is intact"):
        checkpoints.close()
    assert checkpoints.restore_newest(like).number == 1


def test_a_full_disk_under_tensorboard_is_an_error_and_not_a_hang(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    metrics = Metrics(Workdir.at(tmp_path), Settings(), [], None)
    monkeypatch.setattr("tensorboardX.record_writer.RecordWriter.write", full)
    with pytest.raises(UserError, match=r"tensorboard: cannot be written \(No space left"):
        metrics.write({"step": 0, "stage": 1, "reward": 0.5})
    metrics.__exit__(UserError)
    assert row_count(tmp_path) == 1


def test_a_passing_failure_to_read_is_not_taken_for_damage(saved, monkeypatch, tmp_path):
    checkpoints, _, like = saved

    def busy(*_, **__):
        raise ValueError("UNAVAILABLE: 503 from the bucket")

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", busy)
    with pytest.raises(UserError, match="Nothing was removed; try again"):
        checkpoints.restore_newest(like)
