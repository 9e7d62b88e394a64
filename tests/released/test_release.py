"""What a release offered, and what it stored, still work. `freeze.py` made each folder here, at its commit."""

import json
import re
import tarfile
from pathlib import Path

import pytest

from map_agent.cli import main as map_agent
from oddgrid.bench import OddGridTask
from oddgrid.cli import config_file, evaluate, presets, train
from oddgrid.io.files import flatten
from oddgrid.train import Settings
from tests.helpers import read_rows
from tests.released import surface

FIRST, SECOND = RELEASES = "c751111", "506f723"
FROZEN = json.loads((Path(__file__).with_name(FIRST) / "surface.json").read_text())
CHANGED = {  # See CHANGELOG.md.
    "clip_high=1.3": "clip_high=None",
    "*batch_size=8": "*batch_size=None",
    "*prompt='long'": "*prompt='strict'",
    "*test_prompt='long'": "*test_prompt='strict'",
}
GONE = {"*same_tower=False"}  # No guide showed it.


def stored_by(*releases):
    return pytest.mark.parametrize("commands", releases, indirect=True)


@pytest.fixture
def commands(request, tmp_path, monkeypatch):
    """The arguments that made the stored folders, which are now in the working directory."""
    with tarfile.open(Path(__file__).with_name(request.param) / "stored.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "commands.json").read_text())


def test_every_name_is_there_and_takes_what_it_took():
    today = surface.names()
    assert not FROZEN["names"].keys() - today.keys()
    for name, parameters in FROZEN["names"].items():
        parameters = [CHANGED.get(one, one) for one in parameters if one not in GONE]
        positional = [one for one in parameters if not one.startswith("*")]
        assert today[name][: len(positional)] == positional and set(parameters) <= set(today[name]), name
        assert all("=" in one or one.startswith("**") for one in set(today[name]) - set(parameters)), name


def test_every_flag_is_there():
    today = surface.flags()
    assert all(set(flags) <= set(today[command]) for command, flags in FROZEN["flags"].items())


@pytest.mark.parametrize("preset", surface.PRESETS)
def test_every_config_key_is_there_and_each_presets_old_definition_is_known(preset):
    released = FROZEN["presets"][preset]
    for name in surface.CONFIGS:
        assert released.keys() <= flatten(config_file.load(*config_file.locate(f"{name}:{preset}"))).keys()
    today = config_file.load(*config_file.locate(f"grpo_curriculum:{preset}"))
    built_in = {"sigma": 0.25, "beta": 0.3, "format_weight": 0.2}  # The release had these, but not as keys.
    expected = Settings().to_config() | {"task": {"ranges": {}, **built_in}}
    for key, value in released.items():
        config_file.put(expected, key, value)
    expected["objective"]["clip_high"] = None  # It stands for the released 1.3.
    expected["parallel"] = today["parallel"]  # These may change when a run is resumed.
    known = [json.loads(json.dumps(config)) for config in [today, *presets.earlier_configs(today, ())]]
    assert json.loads(json.dumps(expected)) in [config | {"parallel": today["parallel"]} for config in known]


def test_a_value_that_a_users_file_sets_is_not_taken_for_the_presets():
    config = config_file.load(*config_file.locate("grpo_curriculum:smolvlm"))
    (then,) = presets.earlier_configs(config, ["grpo.steps"], stored={"grpo": {"prompts": 8}})
    assert (then["grpo"]["prompts"], then["grpo"]["steps"], then["warmup"]["prompts"]) == (
        8,
        config["grpo"]["steps"],
        4,
    )


def assert_goes_on_as_released(found, expected):
    for row, wanted in zip(read_rows(found / "metrics.jsonl"), read_rows(expected / "metrics.jsonl"), strict=True):
        for key in wanted.keys() & {"step", "stage", "reward", "loss", "kl", "gradient_norm", "val_accuracy"}:
            close = pytest.approx(wanted[key], rel=0.02, abs=1e-4) if isinstance(wanted[key], float) else wanted[key]
            assert row[key] == close, (key, row)


@stored_by(FIRST)
def test_an_interrupted_run_is_found_by_its_command_and_goes_on_under_its_old_preset(commands, tmp_path, capsys):
    before = sorted((tmp_path / "runs").iterdir())
    train.main(commands["finished"])
    printed = capsys.readouterr().out
    assert "as it was when this run began" in printed and "Resuming at step 3 of grpo" in printed
    assert sorted((tmp_path / "runs").iterdir()) == before
    (resumed,) = (path.parent for path in tmp_path.glob("runs/*/export"))
    assert_goes_on_as_released(resumed, tmp_path / "finished")


@stored_by(SECOND)
@pytest.mark.parametrize(("run", "step"), [("finished", 3), pytest.param("zoom", 2, marks=pytest.mark.slow)])
def test_an_interrupted_run_of_the_second_release_is_found_and_goes_on(commands, tmp_path, capsys, run, step):
    train.main(commands[run])
    assert f"Resuming at step {step} of grpo" in capsys.readouterr().out
    (resumed,) = (path.parent for path in tmp_path.glob("runs/*/export"))
    assert_goes_on_as_released(resumed, tmp_path / run)


@stored_by(FIRST, pytest.param(SECOND, marks=pytest.mark.slow))
def test_an_interrupted_lora_run_goes_on(commands, tmp_path):
    train.main(commands["lora"])
    (resumed,) = (path.parent for path in tmp_path.glob("runs/*/export"))
    assert_goes_on_as_released(resumed, tmp_path / "lora")


@pytest.mark.slow
@stored_by(*RELEASES)
def test_a_run_that_was_stopped_in_its_warm_up_goes_on_from_a_copy_of_the_old_config(commands, tmp_path, capsys):
    train.main(["--config=copied_config.py", *commands["finished"][1:], "--workdir=stopped_in_warmup"])
    assert "Resuming at step 20 of warmup" in capsys.readouterr().out
    assert_goes_on_as_released(tmp_path / "stopped_in_warmup", tmp_path / "finished")


@stored_by(FIRST)
def test_a_finished_run_whose_metrics_were_cut_short_takes_more_steps(commands, tmp_path, capsys):
    path = tmp_path / "finished/metrics.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:64])[:-5])
    train.main([*commands["finished"], "--workdir=finished", "--config.grpo.steps=8"])
    assert "lacks 4 row(s)" in capsys.readouterr().err
    assert [(row["step"], row["stage"]) for row in read_rows(path)[61:]] == [(0, 1), (1, 2), (6, 3), (7, 3), (8, 3)]
    assert [path.name for path in (tmp_path / "finished/checkpoints").iterdir()] == ["70"]


@pytest.mark.parametrize("folder", ["grid_scores", "map_scores", "search_scores"])
@stored_by(*RELEASES)
def test_an_evaluation_resumes_to_the_same_results(commands, tmp_path, folder):
    rows, results = read_rows(tmp_path / folder / "samples.jsonl"), (tmp_path / folder / "results.json").read_text()
    kept = rows[:-1] if folder == "grid_scores" else rows
    (tmp_path / folder / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))
    evaluate.main([*commands[folder], f"--out={folder}"])
    found, stored = (flatten(json.loads(text)) for text in ((tmp_path / folder / "results.json").read_text(), results))
    changed = [key for key in stored if found[key] != stored[key]]
    assert [key for key in changed if not re.search("interval|earlier_agent", key)] == ["format_version"]
    assert read_rows(tmp_path / folder / "samples.jsonl")[-1]["response"] == rows[-1]["response"]


@stored_by(FIRST)
def test_a_trace_of_the_first_search_says_so_where_that_made_up_its_answer(commands, capsys):
    map_agent.main(["replay", "search_scores"])
    assert capsys.readouterr().out.count("was made by version 1 of the agent") == 2


@pytest.mark.parametrize(("folder", "count"), [("asked", 1), ("map_scores", 2)])
@stored_by(*RELEASES)
def test_stored_traces_replay(commands, capsys, folder, count):
    map_agent.main(["replay", folder])
    assert f"{count} trace(s) replayed" in capsys.readouterr().out


@stored_by(*RELEASES)
def test_prepared_data_is_read_and_not_built_again(commands, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("tfds/**/*array_record*")}
    data = OddGridTask(data="grids", data_dir="tfds").load()
    assert len(data.train) == 28 and data.train[-1].images[0]().size == data.train[-1].image_sizes[0]
    assert before and {path: path.stat().st_mtime_ns for path in tmp_path.glob("tfds/**/*array_record*")} == before
