"""Transfer sets, templates, a user's own task, and the ablation."""

import csv
import json
import shutil
import types
from pathlib import Path

import jax
import numpy as np
import pytest

from oddgrid import UserError
from oddgrid.bench import OddGridBenchmark, OddGridTask, Released
from oddgrid.cli import evaluate, tools, train
from oddgrid.evaluation.comparison import Evaluation
from oddgrid.rollout import Outcome
from oddgrid.train import Settings, read_examples
from oddgrid.train.workdir.folder import fixed_keys
from tests.endpoint import reply
from tests.helpers import ROOT, noise_image, read_rows, write_icons


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def transfer_set(root, count, **fields):
    (root / "images").mkdir(parents=True)
    noise_image(24, 24).save(root / "images/grid.png")
    record = {"image": "grid.png", "answer": "Row 2, Column 1", "grid_size": [3, 3], "odd_type": [], **fields}
    (root / "iol_test_data.json").write_text(json.dumps([{"id": n, **record} for n in range(count)]))


def test_a_transfer_set_with_a_template_from_a_file(tmp_path, tiny_folder, capsys):
    transfer_set(tmp_path / "MNIST/iol_test_data", 2)
    (tmp_path / "mine.txt").write_bytes("\ufeff{rows} by {Columns}, in {attributes}:\r\n\\boxed{answer}\r\n".encode())
    command = ["--bench=oddgrid", "--data=MNIST", f"--model={tiny_folder}", "--max_tokens=2", "--prompt=mine.txt"]
    evaluate.main([*command, "--out=out"])
    prompts = [row["trace"][0]["prompt"] for row in read_rows(tmp_path / "out/samples.jsonl")]
    assert prompts == ["3 by 3, in appearance:\n\\boxed{answer}"] * 2 and "published" not in capsys.readouterr().out
    (tmp_path / "mine.txt").write_text("Look.\n{row} rows")
    with pytest.raises(SystemExit):
        evaluate.main(command)
    assert "mine.txt, line 2: Unknown field 'row'. Did you mean 'rows'?" in capsys.readouterr().err


def test_published_rows_stand_beside_ours_on_the_hubs_data_alone(tmp_path, monkeypatch):
    transfer_set(tmp_path / "iol_test_data", 1400, odd_type=["color"])
    own = {"count": 1, "score": 1, "interval": [0, 1]}
    results = own | {"overall": 1, "unparsed": 0, "groups": {"color": own}}
    assert "(published)" not in str(OddGridBenchmark(Released(str(tmp_path))).tables(results))
    monkeypatch.setattr("oddgrid.io.hub.download_dataset", lambda *_: tmp_path)
    (table,) = OddGridBenchmark(Released("hub")).tables(results)
    assert ["humans (published)", "91.33", "87.47"] in table.rows and "not measured here" in table.notes[-1]


def test_the_example_trains_on_a_users_file_with_their_reward(tmp_path, capsys):
    for n in range(4):
        noise_image(32, 32, n).save(tmp_path / f"{n}.png")
    lines = [json.dumps({"image": f"{n}.png", "Prompt": "Name it.", "answer": "noise"}) for n in range(4)]
    (tmp_path / "train.jsonl").write_text("\r\n\r\n".join(lines))
    shutil.copy(tmp_path / "train.jsonl", tmp_path / "val.jsonl")
    (tmp_path / "mine").mkdir()
    copy = (ROOT / "examples/own_task.py").read_text().replace("    return difflib", "    return 10 + difflib")
    (tmp_path / "mine/my_task.py").write_text(copy)
    keys = {"model.name": "tiny", "model.tiny.width": 16, "grpo.steps": 2}
    train.main(
        ["--config=mine/my_task.py", "--workdir=run", *(f"--config.{key}={value}" for key, value in keys.items())]
    )
    rows = read_rows(tmp_path / "run/metrics.jsonl")
    assert len(rows) == 3 and all(10 < row["reward"] < 11 for row in rows) and rows[0]["gradient_norm"] > 0
    assert "Replies before and after" in (tmp_path / "run/report.html").read_text()

    given = [f"--config.{key}={value}" for key, value in (keys | {"grpo.prompts": 4, "grpo.steps": 0}).items()]
    train.main([f"--config={ROOT}/examples/own_env.py", "--workdir=chat", *given])
    (row,) = read_rows(tmp_path / "chat/metrics.jsonl")
    assert row["reply_tokens"] > 16 and {"reward_right", "reward_brief"} < set(row)
    assert "there is no curriculum" in capsys.readouterr().out

    (tmp_path / "3.png").unlink()
    with pytest.raises(UserError, match=r"train.jsonl, line 7: .*3.png: cannot be read"):
        read_examples("train.jsonl")


@pytest.mark.slow
def test_the_ablation_trains_five_methods_from_one_base(tmp_path):
    keys = {"task.icons": write_icons(tmp_path / "icons"), "task.train_images": 14, "task.validation_images": 7}
    keys |= {"warmup.steps": 2, "warmup.prompts": 4, "grpo.steps": 1, "grpo.prompts": 4, "task.ranges.grid": "3,3"}
    keys |= {"model.tiny.width": 16, "model.tiny.layers": 1, "model.tiny.vision_layers": 1}
    tools.main(
        [
            "ablate",
            "--preset=cpu",
            "--seeds=3",
            "--limit=7",
            "--out=out",
            *(f"--config.{k}={v}" for k, v in keys.items()),
        ]
    )
    paths = sorted(tmp_path.glob("out/seed3/g*/config.json"))
    configs = {path.parent.name: json.loads(path.read_text()) for path in paths}
    assert {
        name: (c["objective"]["name"], c["task"]["reward"], c["grpo"]["curriculum"]) for name, c in configs.items()
    } == {
        "grpo_plain": ("grpo", "binary", False),
        "gspo": ("gspo", "binary", False),
        "grpo_no_distance": ("grpo", "binary", True),
        "grpo_no_curriculum": ("grpo", "distance", False),
        "grpo_curriculum": ("grpo", "distance", True),
    }
    assert len({(c["inputs"]["model"], c["grpo"]["steps"], c["warmup"]["steps"]) for c in configs.values()}) == 1
    assert len((tmp_path / "out/seeds-3.csv").read_text().splitlines()) == 7


@pytest.mark.parametrize(
    ("sweep", "cause"),
    [
        ("task.sigma=0.1", "two values"),
        ("task.sigma=0.1,-1", "above 0"),
        ("task.sigm=1,2", "task.sigma'?"),
        ("grpo.updates=1,3", "grpo.prompts"),
        ("", "expected a value"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_training(tmp_path, capsys, sweep, cause):
    with pytest.raises(SystemExit):
        tools.main(["ablate", "--preset=cpu", f"--sweep={sweep}", "--out=out"])
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("sweep", "starts"), [("grpo.stage_starts=(0.1,0.2),(0.3,0.4)", {"base"}), ("warmup.steps=1,2", {"tiny"})]
)
def test_a_sweep_shares_the_warm_up_only_if_its_key_comes_later(monkeypatch, tmp_path, sweep, starts):
    trained, results = [], {"overall": 0.5, "count": 7, "title": "t", "settings": {"benchmark": {}}}
    monkeypatch.setattr(train, "main", lambda flags: trained.append(dict(flag.split("=") for flag in flags)))
    monkeypatch.setattr(evaluate, "main", lambda flags: None)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    monkeypatch.setattr(Evaluation, "read", lambda folder: Evaluation(folder, results, {}))
    tools.main(["ablate", "--preset=cpu", "--seeds=0", f"--sweep={sweep}", "--out=out"])
    key, runs = f"--config.{sweep.partition('=')[0]}", trained[-2:]
    assert ",".join(run[key] for run in runs) == sweep.partition("=")[2]
    assert {Path(run.get("--config.model.name", "tiny/export")).parent.name for run in runs} == starts
    assert len({run["--workdir"] for run in trained}) == len(trained) == 2 + (starts == {"base"})


def test_the_rewards_constants_are_keys_that_leave_older_runs_as_they_were():
    example = types.SimpleNamespace(id="", answer=types.SimpleNamespace(answer=(1, 1), grid=(3, 4), is_sequence=False))
    near_miss = Outcome("", "\\boxed{Row 1, Column 2}")
    reward = OddGridTask(sigma=0.2, beta=0.1, format_weight=0.5).rewards(example, [near_miss])["distance"]
    assert reward == pytest.approx(0.5 * (np.exp(-0.5) - 0.1) + 0.5)
    old, same, other = (Settings(task={"name": "oddgrid", **keys}) for keys in ({}, {"sigma": 0.25}, {"sigma": 0.2}))
    assert fixed_keys(old) == fixed_keys(same) != fixed_keys(other)


def test_one_table_of_several_models_on_several_sets(tmp_path, server, monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    transfer_set(tmp_path / "digits/iol_test_data", 2)
    transfer_set(tmp_path / "parts/iol_test_data", 3, answer="Row 1, Column 1")
    server.usual = lambda body: reply(f"\\boxed{{Row {2 if body['model'] == 'a' else 1}, Column 1}}")
    tools.main(["table", "--models=openai:a,openai:b", "--sets=digits,parts", f"--base_url={server.url}", "--out=out"])
    (path,) = tmp_path.glob("out/table-*.csv")
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [[row[key] for key in ("model", "digits: total", "parts: total")] for row in rows] == [
        ["openai:a", "100.0", "0.0"],
        ["openai:b", "0.0", "100.0"],
    ]
    for names in (["--models=openai:a,./missing", "--sets=digits"], ["--models=openai:a", "--sets=digits,missing"]):
        with pytest.raises(SystemExit):
            tools.main(["table", *names, f"--base_url={server.url}", "--out=never"])
        assert not (tmp_path / "never").exists()


@pytest.mark.parametrize(
    ("main", "arguments", "meant"),
    [
        (train.main, ["--config=x", "--work_dir=a"], "--workdir"),
        (train.main, ["--confg=x", "--config.seed=1"], "--config"),
        (evaluate.main, ["--bench=oddgrid", "--modle=a"], "--model"),
        (tools.main, ["generate", "--out=a", "--cont", "2"], "--count"),
        (tools.main, ["generate", "--out=a", "--count=1", "--from-images", "b"], "--from_images"),
    ],
)
def test_a_mistyped_flag_gets_a_suggestion(capsys, main, arguments, meant):
    with pytest.raises(SystemExit):
        main(arguments)
    assert f"Did you mean {meant}?" in capsys.readouterr().err
