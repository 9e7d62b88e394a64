"""Real processes, joined by jax.distributed on loopback."""

import json
import signal

import pytest

from oddgrid.bench import Generated, write_released
from oddgrid.distributed import hosts
from tests.distributed.commands import EVAL, TRAIN, assert_close, finish, outcome_in, row_count, run, start, wait_for
from tests.helpers import read_rows, write_icons


@pytest.mark.slow
def test_two_hosts_match_one_through_a_stop(plain_run, tmp_path):
    """test_bucket.py has FSDP, and a host that dies."""
    command = [*TRAIN, f"--workdir={tmp_path}", "--config.parallel.strategy=pmap"]
    pair = start(command, hosts=2, devices=2)
    wait_for(lambda: row_count(tmp_path) >= 13, pair)
    pair[1].send_signal(signal.SIGTERM)  # One host's signal stops both, at one step.
    printed = finish(pair, 143)
    assert "Stopped by SIGTERM" in printed and (tmp_path / "checkpoints" / str(row_count(tmp_path))).is_dir()
    assert "by pmap over 4 x cpu on 2 hosts" in run(command, hosts=2, devices=2)
    assert_close(outcome_in(tmp_path), outcome_in(plain_run))
    assert len({row["reply_tokens"] for row in outcome_in(tmp_path)[0][11:]}) > 3


@pytest.mark.slow
def test_two_hosts_whose_episodes_differ_in_length_match_one(tmp_path):
    keys = ["task.name=tests.train.tasks:Glances", "warmup.steps=0", "grpo.steps=2", "grpo.max_reply_tokens=4"]
    command = [*TRAIN, *(f"--config.{key}" for key in [*keys, "parallel.buckets=1", "objective.kl_weight=0"])]
    run([*command, f"--workdir={tmp_path}/one"])
    run([*command, f"--workdir={tmp_path}/two", "--config.parallel.strategy=fsdp"], hosts=2, devices=2)
    assert_close(outcome_in(tmp_path / "two"), outcome_in(tmp_path / "one"))
    groups = read_rows(tmp_path / "two/rollouts.jsonl")
    assert {len(reply.get("turns", "1")) for group in groups for reply in group["replies"]} == {1, 2, 3}


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "is_kept"), [("all", True), ("{host}", False)])
def test_hosts_cache_compiled_programs_only_in_a_folder_that_they_share(tmp_path, folder, is_kept):
    script = (
        "import sys, jax; from oddgrid.distributed import hosts; "
        "address, _, _, index = (flag.partition('=')[2] for flag in sys.argv[1:]); "
        "jax.default_backend = lambda: 'gpu'; hosts.join(address, 2, int(index), 30); jax.jit(jax.numpy.sinh)(1.0)"
    )
    cache = {"JAX_COMPILATION_CACHE_DIR": f"{tmp_path}/{folder}", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    run(["-c", script], hosts=2, devices=1, **cache)
    assert bool(list(tmp_path.glob("*/jit_sinh*"))) == is_kept


@pytest.mark.slow
def test_a_workdir_that_is_not_shared_is_refused_by_all(tmp_path):
    printed = run([*TRAIN, f"--workdir={tmp_path}/{{host}}"], status=1, hosts=2, devices=2)
    assert printed.count("Host 1 does not see what host 0 writes") == 2


@pytest.mark.slow
def test_two_hosts_evaluate_as_one(plain_run, tmp_path):
    source = Generated("small", icons=write_icons(tmp_path / "icons"), counts={"test": 14})
    write_released(source, "test", tmp_path / "grids")
    command = [*EVAL, "--bench=oddgrid", f"--data={tmp_path}/grids", f"--model={plain_run}/base"]
    command += ["--max_tokens=4", "--batch_size=2", "--max_pixels=1024"]
    run([*command, f"--out={tmp_path}/one"], devices=2)
    run([*command, f"--out={tmp_path}/two"], hosts=2, devices=2)
    one, two = ([(r["id"], r["response"]) for r in read_rows(tmp_path / n / "samples.jsonl")] for n in ("one", "two"))
    assert one == two and len(one) == 14 and len({reply for _, reply in one}) > 1
    assert len({json.dumps(json.loads((tmp_path / n / "results.json").read_text())) for n in ("one", "two")}) == 1
    assert not list((tmp_path / "two").glob(".*.jsonl"))


@pytest.mark.parametrize(
    ("on_tpu", "environment", "expected"),
    [
        (False, {}, None),
        (False, {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4"}, None),  # In a batch script, and not under srun.
        (False, {"SLURM_STEP_NUM_TASKS": "4"}, {"cluster_detection_method": "slurm"}),
        (
            False,
            {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "8"},
            {"cluster_detection_method": "slurm", "local_device_ids": range(8)},
        ),
        (True, {}, {}),
        (True, {"TPU_WORKER_HOSTNAMES": "localhost"}, None),
    ],
)
def test_a_cluster_is_looked_for_only_where_there_is_one(monkeypatch, on_tpu, environment, expected):
    calls = []
    monkeypatch.setattr(hosts, "on_tpu_vm", lambda: on_tpu)
    monkeypatch.setattr(
        "jax.distributed.initialize", lambda heartbeat_timeout_seconds, **options: calls.append(options)
    )
    monkeypatch.delenv("TPU_WORKER_HOSTNAMES", raising=False)
    for key, value in environment.items():
        monkeypatch.setenv(key, value)
    hosts.join(None, None, None, 100)
    assert calls == ([] if expected is None else [expected])
