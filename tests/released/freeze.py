"""Freezes a release: `python tests/released/freeze.py tests/released/COMMIT`, with that commit installed.

It writes `stored.tar.gz`, which has one small folder of each stored format.
"""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

_SMALL = {"task.data": "grids", "model.max_pixels": 256, "model.tiny.patch": 4, "model.tiny.width": 8}
_SMALL |= {"model.tiny.heads": 1, "model.tiny.layers": 1, "model.tiny.vision_layers": 1, "checkpoint.keep": 1}
_SMALL |= {"warmup.steps": 60, "warmup.prompts": 4, "warmup.learning_rate": 0.03, "grpo.steps": 6, "grpo.prompts": 4}
_SMALL |= {"task.data_dir": "tfds", "parallel.validation_batch": 4}
_LORA = {"model.name": "warm", "model.lora_rank": 2, "optimizer.name": "adamw", "warmup.steps": 0, "grpo.updates": 2}
_LORA |= {"grpo.prompts": 8, "model.train_vision": False}
_ZOOM = {key: value for key, value in _SMALL.items() if key.startswith(("model.tiny.", "checkpoint."))}
_ZOOM |= {"task.data": "roofs", "model.tiny.patch": 8, "model.tiny.width": 16, "parallel.validation_batch": 4}
_ZOOM |= {"warmup.steps": 60, "warmup.prompts": 4, "warmup.learning_rate": 0.03, "warmup.validate_every": 60}
_ZOOM |= {"grpo.steps": 4, "grpo.prompts": 4, "grpo.replies": 4}


def _command(keys, config="grpo_curriculum"):
    return [f"--config=configs/{config}.py:cpu", *(f"--config.{key}={value}" for key, value in keys.items())]


def _train(command, stop_after=None, in_warmup=False):
    """SIGTERM comes when the row of step `stop_after` is written."""
    from oddgrid.cli import train
    from oddgrid.train.metrics.log import Metrics

    write = Metrics.write

    def write_and_stop(self, row):
        write(self, row)
        if row["step"] == stop_after and (row["stage"] == "warmup") == in_warmup:
            os.kill(os.getpid(), signal.SIGTERM)

    Metrics.write = write_and_stop
    with contextlib.suppress(SystemExit):
        train.main(command)
    Metrics.write = write


def _store():
    from map_agent.building.roofs import write_roofs
    from map_agent.cli import main as map_agent
    from oddgrid.cli import evaluate, tools

    for split in ("train", "val", "test"):
        count = 28 if split == "train" else 7
        tools.main(["generate", "--out=grids", f"--count={count}", "--dataset=small", f"--split={split}"])
    commands = {"finished": _command(_SMALL), "lora": _command(_SMALL | _LORA)}
    _train([*commands["finished"], "--workdir=finished"])
    shutil.copytree("finished/export", "warm")
    _train([*commands["lora"], "--workdir=lora"])
    _train([*commands["finished"], "--workdir=stopped_in_warmup"], stop_after=19, in_warmup=True)
    _train(commands["finished"], stop_after=2)  # These two go to their default workdirs, under runs/.
    _train(commands["lora"], stop_after=2)

    write_roofs(Path("roofs"), {"Train": 12, "Validation": 4})
    commands["zoom"] = _command(_ZOOM, "zoom_grpo")
    _train([*commands["zoom"], "--workdir=zoom"])
    _train(commands["zoom"], stop_after=1)

    for folder in ("images", "labels"):
        Path(folder).mkdir()
    pixels = np.zeros((400, 600, 3), np.uint8)
    pixels[10:20, 10:20] = pixels[90:99, 90:99] = 255
    Image.fromarray(pixels).save("images/scene.png")
    Path("labels/scene.txt").write_text("10 10 20 10 20 20 10 20 ship 0\n90 90 99 90 99 99 90 99 plane 0\n")
    map_agent.main(["build", "--images=images", "--labels=labels", "--out=built", "--max_share=0.01", "--per_scene=1"])
    model = ["--model=warm", "--max_tokens=8", "--max_pixels=256"]
    commands["grid_scores"] = ["--bench=oddgrid", "--data=grids", *model]
    for agent in ("map", "search"):
        aerial = ["--bench=uhr_micro", "--data=built", "--data_dir=tfds", "--sam=none", "--limit=2"]
        commands[f"{agent}_scores"] = [*aerial, f"--agent={agent}", *["--budget=8"] * (agent == "search"), *model]
    for name in ("grid_scores", "map_scores", "search_scores"):
        evaluate.main([*commands[name], f"--out={name}"])
    with contextlib.suppress(SystemExit):  # This model gives no usable answer.
        map_agent.main(["ask", "images/scene.png", "How many ships are there?", "--out=asked", *model])
    Path("commands.json").write_text(json.dumps(commands))


def _without_pictures(entry):
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    made_again = Path(entry.name).name in ("report.html", "curve.png", "answer.png", "tensorboard")
    only_compared_with = entry.name in ("./lora/checkpoints", "./lora/export", "./zoom/checkpoints", "./zoom/export")
    return None if made_again or only_compared_with else entry


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _store()
        shutil.copy(importlib.util.find_spec("oddgrid.configs.grpo_curriculum").origin, "copied_config.py")
        with tarfile.open(out / "stored.tar.gz", "w:gz") as archive:
            archive.add(".", filter=_without_pictures)
