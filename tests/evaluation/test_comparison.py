import csv
import io
import json

import numpy as np
import pytest

from oddgrid.cli import tools
from oddgrid.io.terminal import Table
from oddgrid.report import statistics, tables


def folder(root, name, scores, data="d"):
    rows = [{"id": f"q{n}", "score": score, "task": "big" if n else "small"} for n, score in enumerate(scores)]
    results = {"format_version": 1, "title": "T", "mean_over_tasks": 0, "groups": {"small": {}, "big": {}}}
    (root / name).mkdir()
    (root / name / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (root / name / "results.json").write_text(json.dumps(results | {"settings": {"benchmark": {"data": data}}}))
    return str(root / name)


def test_pairing_finds_a_small_gain_that_separate_intervals_would_hide(tmp_path, capsys):
    base = np.random.default_rng(0).uniform(0, 0.9, 60)
    better = base[1:50] + np.linspace(0.01, 0.03, 49)
    runs = [folder(tmp_path, "old", base.tolist()), folder(tmp_path, "=new", [0.99, *better])]
    tools.main(["compare", *runs, "--format=csv", f"--out={tmp_path}/tables"])
    rows = {(row["group"], row["run"]): row for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}
    old, new = rows["big", "old"], rows["big", "'=new"]
    assert float(new["low"]) < float(old["high"]) and new["samples"] == "49"
    assert 1.5 < float(new["difference low"]) < 2 < float(new["difference high"]) < 2.5
    expected = 100 * (0.99 - base[0] + 0.02) / 2  # Each task weighs the same.
    assert float(rows["mean over tasks", "'=new"]["difference"]) == pytest.approx(expected, abs=0.05)
    assert "10 further samples" in (tmp_path / "tables/comparison.md").read_text()
    assert r"95\%" in (tmp_path / "tables/comparison.tex").read_text()

    for other, message in (
        (folder(tmp_path, "other", [1], "e"), "cannot be paired"),
        (str(tmp_path), "not a finished"),
    ):
        with pytest.raises(SystemExit):
            tools.main(["compare", runs[0], other])
        assert message in capsys.readouterr().err


def test_intervals_cover_the_truth_about_95_times_in_100():
    random = np.random.default_rng(0)
    assert statistics.proportion(0.5, 100)[1:] == pytest.approx((0.4038, 0.5962), abs=1e-4)
    for estimate in (
        lambda: statistics.mean_of_means([random.uniform(0, 1, 60), random.uniform(0, 1, 30)]),
        lambda: statistics.mean_of_means(random.uniform(0, 1, (16, 1))),
        lambda: statistics.mean_of_means(random.uniform(0, 1, (16, 2))),
        lambda: statistics.mean_of_few(random.normal(0.5, 1, 3)),
    ):
        assert 0.9 <= np.mean([low < 0.5 < high for _, low, high in (estimate() for _ in range(300))]) <= 0.98


def test_ties_are_not_taken_for_certainty():
    assert statistics.mean_of_means([[0, 0], [0]]) == pytest.approx(statistics.proportion(0, 3))
    assert statistics.mean_of_means([[1] * 10], least=-1) == pytest.approx((1, 0.445, 1), abs=1e-3)


def test_text_stays_text_in_every_format():
    table = Table("t", ["a", "b"], [["=1+1", "-2.5"], ["x|y <b>\n", r"\input{z} 5%"]])
    assert tables.as_csv(table).splitlines()[1] == "'=1+1,-2.5"
    assert r"| x\|y \<b\> |" in tables.as_markdown(table)
    assert r"\textbackslash{}input\{z\} 5\%" in tables.as_latex(table)


def test_three_close_scores_leave_a_wide_interval():
    assert statistics.mean([0.978, 0.985, 0.991]).low < 0.5
