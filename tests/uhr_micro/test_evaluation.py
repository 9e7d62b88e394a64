import json
import shutil

import numpy as np
import pytest
from PIL import Image

from map_agent.agent import read_contract
from map_agent.agent.placement import tiles
from map_agent.agent.replies import read_value
from map_agent.building import build_benchmark
from map_agent.cli import ask, main
from map_agent.imagery import Raster, Rect, views
from map_agent.uhr_micro import UhrMicro, UhrMicroBenchmark, UhrMicroConfig, diagnosis, read_dataset
from oddgrid import UserError
from oddgrid.cli import evaluate as eval_command
from oddgrid.cli import tools
from oddgrid.evaluation import evaluate, score_predictions
from oddgrid.io import files
from tests.helpers import ROOT, read_rows
from tests.uhr_micro.sighted import COLORS, Sighted, paint

SIZE = (4000, 3000)
TASKS = ["GlobalDetection", "RegionDetection", "Classification", "GlobalCount", "RegionCount", "BasicGrounding"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("squares")
    for name, places in {"a": [(2, 3), (3980, 2975)], "b": [(700, 2100), (2900, 500)]}.items():
        colors = list(COLORS)[name == "b" :: 2]
        squares = [(color, (x, y, x + 18, y + 20)) for color, (x, y) in zip(colors, places, strict=True)]
        paint(SIZE, squares).save(folder / f"{name}.png", compress_level=1)
        lines = [f"{x} {y} {r} {y} {r} {b} {x} {b} {color}-square 0" for color, (x, y, r, b) in squares]
        (folder / f"{name}.txt").write_text("\n".join(lines))
    build_benchmark(folder, folder, folder / "out", tasks=TASKS, per_scene=1)
    return folder / "out"


def benchmark(data, **options):
    return UhrMicroBenchmark(read_dataset(data), **options)


@pytest.fixture(scope="module")
def mapped(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("mapped")
    evaluate(benchmark(data), Sighted(), out)
    return out


def timeless(folder):
    rows = read_rows(folder / "samples.jsonl")
    return [row | {"trace": [turn | {"seconds": 0} for turn in row["trace"]]} for row in rows]


def test_a_short_sighted_model_does_far_better_through_map(data, mapped, tmp_path):
    direct = evaluate(benchmark(data, agent="direct"), Sighted(), tmp_path)
    results = json.loads((mapped / "results.json").read_text())
    assert results["mean_over_tasks"] > 0.95 and direct["mean_over_tasks"] < 0.2
    assert results["overall"] is None and len(results["groups"]) == 6 and direct["calls"] == 1


@pytest.mark.parametrize("size", [(3000, 2100), (700, 500)])
@pytest.mark.parametrize("corner", [(0, 0), (0.4, 0.6), (1, 1)])
def test_boxes_from_every_kind_of_view_register_within_a_pixel(tmp_path, size, corner):
    left, top = (round(share * (length - 30)) for share, length in zip(corner, size, strict=True))
    box = Rect(left, top, left + 30, top + 30)
    paint(size, [("red", box)]).save(tmp_path / "a.tif")
    raster, contract = Raster(tmp_path / "a.tif"), read_contract("Box the red square.", size)
    region = box.grown(40.3).clip(Rect.of(size))
    for view in [
        views.window(box.centre, size),
        views.exact(region),
        views.magnified(box),
        *tiles(region, size),
        views.overview(size),
        views.marked_overview(size, []),
    ]:
        pixels = np.asarray(raster.draw(view), int)
        rows, columns = np.nonzero(pixels[..., 0] - pixels[..., 1] > 127)
        seen = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) * 1000 / np.tile(view.canvas, 2)
        (found,) = read_value(json.dumps(seen.tolist()), view, contract)
        assert found == pytest.approx(box, abs=1), view.kind


def test_oracle_crops_need_no_proposal_and_a_papers_table_shows_them(data, mapped, tmp_path, capsys):
    results = evaluate(benchmark(data, oracle_crops=True), Sighted(), tmp_path / "oracle")
    assert "an oracle" in results["title"] and results["mean_over_tasks"] > 0.95
    assert "propose" not in {turn["purpose"] for row in timeless(tmp_path / "oracle") for turn in row["trace"]}
    capsys.readouterr()
    tools.main(["compare", str(mapped), str(tmp_path / "oracle"), "--by_method", "--format=csv"])
    header, *rows = (line.split(",") for line in capsys.readouterr().out.splitlines())
    assert {*TASKS, "calls", "tokens"} < set(header) and [row[0] for row in rows] == [mapped.name, "oracle"]


@pytest.mark.parametrize(("error", "outcome"), [(0, "right"), (27, "partly right")])
def test_only_an_exact_count_is_called_right(error, outcome):
    row = {"task": "Count/GlobalCount", "parsed": 60 - error, "score": 1 - error / 60, "count_error": error}
    assert diagnosis.outcome(row) == outcome


def test_a_killed_run_resumes_to_the_same_results(data, mapped, tmp_path):
    for calls in (3, 25):
        model = Sighted(dies_after=calls)
        model.batch_size = 1
        with pytest.raises(KeyboardInterrupt):
            evaluate(benchmark(data), model, tmp_path)
    assert 0 < len(read_rows(tmp_path / "samples.jsonl")) < 12
    evaluate(benchmark(data), Sighted(), tmp_path)
    assert timeless(tmp_path) == timeless(mapped)


def test_new_answers_are_kept_before_failed_questions_are_asked_again(data, mapped, tmp_path):
    out = shutil.copytree(mapped, tmp_path / "out")
    failed, *done, unasked = read_rows(out / "samples.jsonl")
    files.write_atomically(out / "samples.jsonl", files.json_lines([failed | {"error": "refused"}, *done]))
    with pytest.raises(KeyboardInterrupt):
        evaluate(benchmark(data), Sighted(dies_after=len(unasked["trace"])), out)
    assert read_rows(out / "samples.jsonl")[-1]["id"] == unasked["id"]


def test_only_calls_that_open_with_the_overview_are_said_to_recur(data, tmp_path):
    model, seen = Sighted(), set()
    answer = model.answer
    model.answer = lambda asked: seen.update((one.images[0].size, one.recurs) for one in asked) or answer(asked)
    evaluate(benchmark(data, tasks=["BasicGrounding"]), model, tmp_path)
    opening = [turn["views"][0] for row in read_rows(tmp_path / "samples.jsonl") for turn in row["trace"]]
    assert seen == {(tuple(view["canvas"]), view["kind"] == "overview") for view in opening}
    assert {recurs for _, recurs in seen} == {True, False}


def test_traces_replay_without_a_model_and_a_changed_one_does_not(mapped, tmp_path, capsys):
    main.main(["replay", str(mapped)])
    assert "12 trace(s) replayed" in capsys.readouterr().out
    changed = shutil.copytree(mapped, tmp_path / "changed") / "samples.jsonl"
    changed.write_text(changed.read_text().replace('"reply": "1"', '"reply": "2"'))
    with pytest.raises(SystemExit):
        main.main(["replay", str(changed.parent)])


@pytest.mark.parametrize("keep", [5, 5000])
def test_a_truncated_image_fails_its_own_questions_only(data, tmp_path, keep):
    copy = shutil.copytree(data, tmp_path / "data")
    (copy / "Test.jsonl").unlink()  # So that sizes come from the headers.
    (image,) = copy.glob("Datasource/a_*.png")
    image.write_bytes(image.read_bytes()[:keep])
    assert (
        evaluate(benchmark(copy, tasks=["RegionCount", "Classification"]), Sighted(), tmp_path / "out")["failed"] == 2
    )
    for row in read_rows(tmp_path / "out/samples.jsonl"):
        assert image.name in row["error"] if image.name in row["image"] else row["score"] == 1


def test_the_official_export_scores_the_same(data, mapped, tmp_path):
    score_predictions(benchmark(data), mapped / "official_predictions.jsonl", tmp_path)
    assert [row["score"] for row in read_rows(tmp_path / "samples.jsonl")] == [row["score"] for row in timeless(mapped)]
    row = read_rows(mapped / "official_predictions.jsonl")[0]
    assert len(row) == 27 and row["source_image_size"] == {"width_px": 4000, "height_px": 3000}


def test_official_rows_bring_their_own_protocol_and_status(data, tmp_path):
    first, second = (q for q in read_dataset(data).questions if q.task == "Grounding/BasicGrounding")
    row = {
        "requested_coordinate_protocol": "absolute_model_input",
        "model_input_size": {"width_px": 2000, "height_px": 1500},
        "diagnostics": {"source_from_model_input": {"scale_x": 2, "scale_y": 2, "offset_x": 0, "offset_y": 0}},
    }
    rows = [
        row
        | {"qa_relpath": q.id, "runtime_status": status, "final_response": str([x / 2 for x in json.loads(q.answer)])}
        for q, status in ((first, "success"), (second, "tool_max_turns"))
    ]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    results = score_predictions(benchmark(data, tasks=["basicgrounding"]), tmp_path / "p.json", tmp_path / "out")
    assert results["mean_over_tasks"] == 0.5


def test_unknown_fields_can_be_grouped_by(data, mapped, tmp_path, capsys):
    command = ["--bench=uhr_micro", f"--data={data}", f"--predictions={mapped}/samples.jsonl", f"--out={tmp_path}"]
    eval_command.main([*command, "--group_by=scene", "--split=TEST"])
    assert "By Scene" in capsys.readouterr().out
    groups = json.loads((tmp_path / "results.json").read_text())["group_by"]["Scene"]
    assert {name: own["count"] for name, own in groups.items()} == {"a": 6, "b": 6}


def test_manifest_and_index_read_alike_and_tfds_refers_to_images(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "outer" / "inner")
    (copy / "Test.jsonl").unlink()
    by_manifest, by_index = (read_dataset(folder).questions for folder in (data, tmp_path / "outer"))
    assert [(q.id, q.task, q.size, q.extras) for q in by_manifest] == [
        (q.id, q.task, q.size, q.extras) for q in by_index
    ]
    builder = UhrMicro(config=UhrMicroConfig(name="mine", location=str(data)), data_dir=tmp_path / "tfds")
    builder.download_and_prepare()
    assert builder.as_data_source("test")[0]["image"].decode() == by_manifest[0].image
    assert UhrMicro(data_dir=tmp_path).builder_config.location == "sample", "the default never downloads"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Answer": "seven"}, r"\.json: the Answer 'seven' is invalid"),
        ({"Answer": None}, "expected a field Answer"),
        ({"Question": "How many in [1, 2, 3]?"}, "odd in number"),
    ],
)
def test_a_bad_question_is_named(data, tmp_path, change, message):
    path = next(shutil.copytree(data, tmp_path / "data").glob("Test/Count/RegionCount/*.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path / "data")


def test_an_unknown_layout_lists_what_was_found_and_expected(tmp_path):
    (tmp_path / "part1.rar").touch()
    with pytest.raises(UserError, match=r"Expected a manifest Test\.jsonl.*Found part1\.rar"):
        read_dataset(tmp_path)


def test_ask_prints_source_pixels_and_saves_a_picture(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ask, "open_model", lambda flags: Sighted())
    command = ["ask", str(data.parent / "b.png"), "Locate the green square.", f"--out={tmp_path}"]
    main.main(command)
    assert json.loads(capsys.readouterr().out) == pytest.approx([700, 2100, 718, 2120], abs=0.2)
    red = np.argwhere((np.asarray(Image.open(tmp_path / "answer.png")) == (255, 0, 0)).all(axis=2))
    assert red.mean(axis=0) * 4000 / 2048 == pytest.approx((2110, 709), abs=4)
    main.main(["replay", str(tmp_path)])
    with pytest.raises(SystemExit):
        main.main(command)


def test_with_no_data_the_command_runs_a_sample_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(eval_command, "open_model", lambda flags: Sighted())
    eval_command.main(["--bench=uhr_micro", "--agent=direct", "--sam=none", f"--out={tmp_path}"])
    printed, results = capsys.readouterr().out, json.loads((tmp_path / "results.json").read_text())
    for text in (printed.splitlines()[0], results["title"]):
        assert "Synthetic sample, NOT UHR-Micro" in text and "--data=hub" in text
    assert results["count"] == len(results["groups"]) == 16 and results["overall"] is not None
    assert results["approximate"] and "overall*" in printed and "each box was taken as its mask" in printed


def test_a_batch_holds_only_as_many_scenes_as_fit(data, monkeypatch):
    monkeypatch.setattr("map_agent.uhr_micro.benchmark._OPEN_PIXELS", 20_000_000)
    chosen = benchmark(data)
    parts = [[chosen.env.episode(chosen.example(id)) for id in part] for part in chosen.parts(chosen.ids)]
    assert [len({episode.scene for episode in part}) for part in parts] == [1, 1]
    assert [episode.id for part in parts for episode in part] == chosen.ids


def test_an_agent_and_a_benchmark_of_ones_own(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(eval_command, "open_model", lambda flags: Sighted())
    own, aerial = ROOT / "examples/own_benchmark.py", ["--bench=uhr_micro", f"--data={data}", "--tasks=RegionCount"]
    eval_command.main([*aerial, f"--agent={own}:look_at_the_centre", f"--out={tmp_path / 'a'}"])
    main.main(["replay", str(tmp_path / "a")])
    eval_command.main([f"--bench={own}:Colours", "--limit=3", f"--out={tmp_path / 'b'}"])
    assert [[row["score"] for row in read_rows(tmp_path / name / "samples.jsonl")] for name in "ab"] == [
        [1, 1],
        [0] * 3,
    ]
    assert "2 trace(s) replayed" in capsys.readouterr().out
    for arguments, message in [
        ([*aerial, "--agent=math:pi"], "must be a function that takes a Contract"),
        ([*aerial, "--agent=builtins:repr"], "but it returned"),
        (["--bench=math:pi"], "float is not a benchmark"),
        (["--bench=math:sqrt"], "is called with --data, or else with nothing"),
    ]:
        with pytest.raises(SystemExit):
            eval_command.main([*arguments, f"--out={tmp_path / message[:3]}"])
        assert message in capsys.readouterr().err
