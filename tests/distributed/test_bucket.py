"""gs:// paths, through the real clients and a stand-in for the service."""

import json
import time
from pathlib import Path

import pytest

from map_agent.building import build_benchmark
from tests.distributed.bucket import Bucket
from tests.distributed.commands import EVAL, TRAIN, assert_close, finish, outcome, outcome_in, run, start, wait_for
from tests.helpers import noise_image, write_icons

pytestmark = pytest.mark.slow


@pytest.fixture
def bucket():
    with Bucket() as server:
        yield server
        server.shutdown()


def test_two_hosts_under_fsdp_resume_in_a_bucket_after_one_dies(bucket, plain_run, tmp_path):
    command = [*TRAIN, "--workdir=gs://bucket/run", "--config.parallel.buckets=1", "--config.parallel.strategy=fsdp"]
    options = {"hosts": 2, "devices": 2, "ODDGRID_CACHE": f"{tmp_path}/{{host}}", **bucket.environment}
    pair = start(command, **options)
    wait_for(lambda: "run/checkpoints/13/commit_success.txt" in bucket.objects, pair)
    pair[1].kill()
    began = time.monotonic()
    finish(pair, None)
    assert time.monotonic() - began < 90
    printed = run(command, **options)
    assert "Resuming at step" in printed and "by fsdp over 4 x cpu on 2 hosts" in printed
    assert_close(outcome(lambda name: bucket.read(f"run/{name}")), outcome_in(plain_run))
    assert {name.split("/")[2] for name in bucket.objects if name.startswith("run/checkpoints/")} - {""} == {"21", "22"}
    assert "run/report.html" in bucket.objects and any("tfevents" in name for name in bucket.objects)


def test_prepare_leaves_the_model_and_the_data_in_the_bucket(bucket, tiny_folder, tmp_path):
    keys = {"model.name": tiny_folder, "task.icons": write_icons(tmp_path / "icons"), "grpo.max_reply_tokens": 32}
    keys |= {"task.train_images": 7, "task.validation_images": 7}
    command = [TRAIN[0], "--config=grpo_curriculum:cpu", "--workdir=gs://bucket/run", "--prepare"]
    command += [f"--config.{key}={value}" for key, value in keys.items()]
    assert "preparing train" in run(command, ODDGRID_CACHE=f"{tmp_path}/laptop", **bucket.environment)
    assert bucket.read("run/base/model.safetensors") == (tiny_folder / "model.safetensors").read_bytes()
    assert "preparing" not in run(command, ODDGRID_CACHE=f"{tmp_path}/pod", **bucket.environment)
    assert "run/base/model.safetensors" in bucket.downloads and any("array_record" in n for n in bucket.downloads)


def test_each_host_downloads_only_the_scenes_that_it_is_asked_about(bucket, tiny_folder, tmp_path):
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for n in range(2):
        noise_image(600, 400, n).save(tmp_path / f"images/s{n}.png")
        (tmp_path / f"labels/s{n}.txt").write_text("10 10 20 10 20 20 10 20 ship 0\n90 90 99 90 99 99 90 99 plane 0\n")
    build_benchmark(tmp_path / "images", tmp_path / "labels", tmp_path / "bench", max_share=0.01, tasks=["GlobalCount"])
    bucket.put_folder(tmp_path / "bench", "bench")
    command = [*EVAL, "--bench=uhr_micro", "--data=gs://bucket/bench", "--out=gs://bucket/scores", "--agent=direct"]
    command += [f"--model={tiny_folder}", "--max_tokens=2", "--max_pixels=1024", "--batch_size=2"]
    run(command, hosts=2, devices=1, ODDGRID_CACHE=f"{tmp_path}/cache{{host}}", **bucket.environment)
    results = json.loads(bucket.read("scores/results.json"))
    assert (results["count"], results["failed"]) == (4, 0)
    assert [path.name[:2] for path in tmp_path.glob("cache1/objects/*/*.png")] == ["s1"]
    # Host 0 fetches the other's scene too, to draw it in the report.
    assert sorted(Path(name).name[:2] for name in bucket.downloads if name.endswith(".png")) == ["s0", "s1", "s1"]
