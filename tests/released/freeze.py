"""Freezes a release: `python tests/released/freeze.py tests/released/COMMIT`, with that commit installed.

It writes `surface.json`, and `stored.tar.gz`, which has one small folder of each stored format.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import surface
from PIL import Image

_SMALL = {"task.data": "grids", "model.max_pixels": 256, "model.tiny.patch": 4, "model.tiny.width": 8}
_SMALL |= {"model.tiny.heads": 1, "model.tiny.layers": 1, "model.tiny.vision_layers": 1, "checkpoint.keep": 1}
_SMALL |= {"warmup.steps": 60, "warmup.prompts": 4, "warmup.learning_rate": 0.03, "grpo.steps": 6, "grpo.prompts": 4}
_SMALL |= {"task.data_dir": "tfds", "parallel.validation_batch": 4}
_LORA = {"model.name": "warm", "model.lora_rank": 2, "optimizer.name": "adamw", "warmup.steps": 0, "grpo.updates": 2}
_LORA |= {"grpo.prompts": 8, "model.train_vision": False}


def _command(keys):
    return ["--config=configs/grpo_curriculum.py:cpu", *(f"--config.{key}={value}" for key, value in keys.items())]


def _train(command, stop_at=None):
    """SIGTERM comes with the task's `stop_at`-th reply, or with the loading of its `-stop_at`-th image."""
    from oddgrid.bench import OddGridTask, builder
    from oddgrid.cli import train

    owner, name = (OddGridTask, "parse") if (stop_at or 0) > 0 else (builder, "decode_image")
    original, calls = getattr(owner, name), []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == abs(stop_at or 0):
            os.kill(os.getpid(), signal.SIGTERM)
        return original(*arguments)

    setattr(owner, name, counted)
    with contextlib.suppress(SystemExit):
        train.main(command)
    setattr(owner, name, original)


def _store():
    from map_agent.cli import main as map_agent
    from oddgrid.cli import evaluate, tools

    for split in ("train", "val", "test"):
        count = 28 if split == "train" else 7
        tools.main(["generate", "--out=grids", f"--count={count}", "--dataset=small", f"--split={split}"])
    commands = {"finished": _command(_SMALL), "lora": _command(_SMALL | _LORA)}
    _train([*commands["finished"], "--workdir=finished"])
    shutil.copytree("finished/export", "warm")
    _train([*commands["lora"], "--workdir=lora"])
    _train([*commands["finished"], "--workdir=stopped_in_warmup"], stop_at=-130)
    _train(commands["finished"], stop_at=100)  # These two go to their default workdirs, under runs/.
    _train(commands["lora"], stop_at=100)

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
    map_agent.main(["ask", "images/scene.png", "How many ships are there?", "--out=asked", *model])
    Path("commands.json").write_text(json.dumps(commands))


def _without_pictures(entry):
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    made_again = Path(entry.name).name in ("report.html", "curve.png", "answer.png", "tensorboard")
    return None if made_again or entry.name in ("./lora/checkpoints", "./lora/export") else entry


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    out.mkdir(exist_ok=True)
    frozen = {"names": surface.names(), "flags": surface.flags(), "presets": surface.presets()}
    sections = (
        f'"{part}": {{\n' + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in own.items()) + "\n}"
        for part, own in frozen.items()
    )
    (out / "surface.json").write_text("{" + ",\n".join(sections) + "}\n")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _store()
        shutil.copy(sys.modules["oddgrid.configs.grpo_curriculum"].__file__, "copied_config.py")
        with tarfile.open(out / "stored.tar.gz", "w:gz") as archive:
            archive.add(".", filter=_without_pictures)
