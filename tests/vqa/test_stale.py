"""Each test edits something that a result was made from, and runs the same command again."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from oddgrid.cli import evaluate, train
from oddgrid.io import sources
from oddgrid.io.image_file import ImageFile
from oddgrid.rollout.secrets import without_secrets
from oddgrid.train.metrics.log import Metrics
from oddgrid.vqa import task as vqa_task
from tests.helpers import noise_image, read_rows

REWARD = "def right(reply, record):\n    import scale\n\n    return scale.FACTOR * record['weight'] * len(reply)\n"
AGENT = "def start(contract):\n    return None, lambda state, replies: (state, 'Final answer: {}')\n"
TINY = {"width": 16, "layers": 1, "vision_layers": 1, "heads": 2, "patch": 8}
KEYS = {"task.train": "data.jsonl", "task.reward": "rewards.py:right", "task.validation": "test.jsonl"}
KEYS |= {"model.name": "tiny", "model.lora_rank": 0, "model.max_pixels": 256, "optimizer.name": "adamw"}
KEYS |= {f"model.tiny.{key}": value for key, value in TINY.items()} | {"objective.name": "sft", "checkpoint.every": 1}
KEYS |= {"grpo.steps": 3, "grpo.prompts": 4, "grpo.max_reply_tokens": 4, "parallel.buckets": 1}
TRAIN = ["--config=configs/vqa.py:smolvlm", "--workdir=run", *(f"--config.{k}={v}" for k, v in KEYS.items())]


def write_data(weight=1):
    rows = [{"image": f"{n}.bmp", "question": "How many?", "answer": "3", "weight": weight} for n in range(13)]
    for name, own in (("data.jsonl", rows[:12]), ("test.jsonl", rows[12:])):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in own))


def edit_corner(name):
    before, pixels = ImageFile(name).sampled_digest(), np.array(Image.open(name))
    pixels[-1, 0] += 1
    Image.fromarray(pixels).save(name)
    assert ImageFile(name).sampled_digest() == before


def edit(name, text):
    Path(name).write_text(text)
    sys.modules.pop(Path(name).stem, None)  # As in a new process.


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for n in range(13):
        noise_image(16, 16, n).save(f"{n}.bmp")
    write_data()
    for name, text in {"rewards.py": REWARD, "scale.py": "FACTOR = 1\n", "agent.py": AGENT.format(3)}.items():
        edit(name, text)


EDITS = {
    "rewards.py": lambda: edit("rewards.py", REWARD.replace("len(reply)", "len(reply) * 2")),
    "scale.py": lambda: edit("scale.py", "FACTOR = 2.0\n"),
    "column weight": lambda: write_data(weight=2),
    "the image of": lambda: [edit_corner(f"{n}.bmp") for n in (0, 12)],
}


def evaluated(*flags):
    before = set(Path().glob("runs/eval/*"))
    evaluate.main(["--bench=vqa", "--data=test.jsonl", *flags])
    return [json.loads((new / "results.json").read_text()) for new in set(Path().glob("runs/eval/*")) - before]


@pytest.mark.parametrize("name", EDITS)
def test_an_evaluation_is_reused_until_its_inputs_change(server, capsys, name):
    flags = [*server.flags, "--reward=rewards.py:right"]
    assert [one["overall"] for one in evaluated(*flags)] == [1] and evaluated(*flags) == []
    assert "Reusing 1 of the 1 replies" in capsys.readouterr().out and len(server.bodies) == 1
    (folder,) = Path("runs/eval").iterdir()
    EDITS[name]()
    assert [one["overall"] for one in evaluated(*flags)] == [1 if "image" in name else 2]
    with pytest.raises(SystemExit):
        evaluated(*flags, f"--out={folder}")
    assert name in capsys.readouterr().err


def test_an_edited_agent_makes_another_evaluation(server):
    assert evaluated(*server.flags, "--agent=agent.py:start")[0]["overall"] == 1
    edit("agent.py", AGENT.format(40))
    assert evaluated(*server.flags, "--agent=agent.py:start")[0]["overall"] == 0


def test_a_folder_of_the_first_version_is_found_scored_again_and_loses_its_secret(server):
    flags = [*server.flags, '--extra_body={"api_key": "hunter2hunter2"}']
    server.usual = (200, {"choices": [{"message": {"content": "3 million"}, "finish_reason": "stop"}]})
    evaluated(*flags)
    (folder,) = Path("runs/eval").iterdir()
    settings, (row,) = (
        json.loads((folder / "settings.json").read_text())["settings"],
        read_rows(folder / "samples.jsonl"),
    )
    del settings["benchmark"]["contents"]
    settings["model"]["extra_body"] = {"api_key": "hunter2hunter2"}
    (folder / "settings.json").write_text(json.dumps({"format_version": 1, "settings": settings}))
    (folder / "samples.jsonl").write_text(json.dumps(row | {"score": 1.0}) + "\n")
    folder = folder.rename(folder.with_name(folder.name[:-6] + "abcdef"))
    assert evaluated(*flags) == [] and len(server.bodies) == 1 and read_rows(folder / "samples.jsonl")[0]["score"] == 0
    assert not any("hunter2" in path.read_text() for path in folder.iterdir())


@pytest.fixture
def begin(monkeypatch):
    """Trains until the checkpoint after the first step."""
    write = Metrics.write

    def write_or_stop(self, row):
        if row["step"] == 1:
            raise KeyboardInterrupt
        write(self, row)

    def begin(*flags):
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
            patch.setattr(Metrics, "write", write_or_stop)
            train.main([*TRAIN, *flags])

    return begin


def test_a_run_goes_on_with_edited_inputs_only_knowingly(begin, capsys):
    begin()
    for name, change in EDITS.items():
        change()
        with pytest.raises(SystemExit):
            train.main(TRAIN)
        assert name in capsys.readouterr().err or name == "the image of"
    train.main([*TRAIN, "--accept_changes"])
    (accepted,) = json.loads(Path("run/config.json").read_text())["accepted_changes"]
    assert accepted["after"]["step"] == 0 and len(accepted["changed"]) == 5
    assert "went on with changes to rewards.py" in Path("run/report.html").read_text()
    train.main(TRAIN)


def test_an_edited_env_is_refused(begin, capsys):
    source = "from oddgrid.vqa import VqaTask\n\n\nclass Own(VqaTask):\n    level = {}\n"
    edit("own.py", source.format(1))
    begin("--config.task.name=own.py:Own")
    edit("own.py", source.format(20))
    with pytest.raises(SystemExit):
        train.main([*TRAIN, "--config.task.name=own.py:Own"])
    assert "own.py changed" in capsys.readouterr().err


def test_another_unfinished_run_at_the_same_step_and_path_is_another_model(begin):
    for seed, rate in enumerate((0.1, 0.2)):
        begin(f"--config.grpo.learning_rate={rate}")
        assert len(evaluated("--model=run")) == 1
        Path("run").rename(f"run{seed}")


def test_a_damaged_image_is_mended_and_the_run_goes_on(tmp_path, capsys, server):
    order = np.random.default_rng((0, 1, 1, 0)).permutation(12)  # The last of these is drawn in the third step.
    noise_image(16, 16).save(path := Path(f"{order[-1]}.bmp"), "PNG")
    path.write_bytes((whole := path.read_bytes())[:60] + bytes(100) + whole[160:])
    with pytest.raises(SystemExit):
        train.main(TRAIN)
    assert f"{path.name}: the image is damaged" in capsys.readouterr().err and any(Path("run/checkpoints").iterdir())
    evaluate.main(["--bench=vqa", "--data=data.jsonl", *server.flags, "--out=scores"])
    assert Path("scores/report.html").exists() and json.loads(Path("scores/results.json").read_text())["failed"] == 1
    path.write_bytes(whole)
    train.main(TRAIN)
    assert "Resuming at step" in capsys.readouterr().out and Path("run/export").exists()


def test_a_run_that_was_split_by_path_keeps_its_split(begin, monkeypatch, capsys):
    for n in range(12):
        noise_image(16, 16, n // 2).save(f"{n}.bmp")
    with monkeypatch.context() as patch:
        patch.setattr(vqa_task, "by_pixels", lambda _: vqa_task.by_path)
        begin("--config.task.validation=", "--config.task.validation_share=0.25")
    Path("run/digests.json").unlink()
    train.main([*TRAIN, "--config.task.validation=", "--config.task.validation_share=0.25"])
    assert "keeps the split that it began with" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["from kit import *", "import importlib; importlib.import_module('kit.part')"])
def test_a_module_that_is_imported_by_a_star_or_by_name_counts(line):
    Path("kit").mkdir()
    Path("kit/__init__.py").write_text("__all__ = ['part']\n")
    Path("kit/part.py").write_text("FACTOR = 1\n")
    Path("rewards.py").write_text(line)
    sys.path.append(str(Path.cwd()))
    assert "kit/part.py" in sources.digests("rewards.py:right")


def test_only_a_secret_may_change_within_an_evaluation():
    def stored(key, value):
        return without_secrets({key: value})

    assert stored("api_key", 123456789012) == stored("api_key", "other") == {"api_key": "[secret]"}
    for key in ("stop_tokens", "keywords", "author", "session_mode", "think_token"):
        assert stored(key, ["a"]) != stored(key, ["b"])
