"""Paired differences between evaluations of the same samples."""

import collections
import operator
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from oddgrid.evaluation import endings
from oddgrid.evaluation.folder import FORMAT_VERSION
from oddgrid.io import files
from oddgrid.io.errors import require, unknown
from oddgrid.io.files import Json
from oddgrid.io.journal import journal_rows
from oddgrid.io.paths import PathLike
from oddgrid.io.terminal import Table
from oddgrid.report.statistics import Estimate, mean, mean_of_means

_COLUMNS = (
    "group",
    "run",
    "samples",
    "score",
    "low",
    "high",
    "difference",
    "difference low",
    "difference high",
    "calls",
    "tokens",
    *endings.COLUMNS,
)

_OF_A_TURN = ("finish_reason", "odds", "prompt_tokens", "reply_tokens")


@dataclass(frozen=True)
class Evaluation:
    name: str
    results: Json
    rows: dict[str, Json]

    @classmethod
    def read(cls, folder: PathLike, *, whole: bool = False) -> "Evaluation":
        """Unless `whole`, its rows have only what a comparison needs."""
        root = files.resolve(folder)
        require(
            (root / "results.json").exists(),
            f"{folder} is not a finished evaluation: it has {files.describe_contents(root)}. Give eval.py's --out "
            "folder.",
        )
        results = files.read_object(root / "results.json")
        files.check_version(results, FORMAT_VERSION, root / "results.json")
        rows = journal_rows(root / "samples.jsonl")
        return cls(root.name, results, {row["id"]: row if whole else _figures(row) for row in rows})

    @property
    def data(self) -> Json:
        return {key: self.results["settings"]["benchmark"].get(key) for key in ("name", "split", "data")}


def _figures(row: Json) -> Json:
    """Without its texts, which take most of the memory."""
    kept = {key: own for key, own in row.items() if "score" in key or key in ("task", "group", "record_id", "error")}
    turns = ({key: turn[key] for key in _OF_A_TURN if key in turn} for turn in row.get("trace", ()))
    return kept | {"trace": list(turns)}


def compare(folders: Sequence[PathLike], score: str = "score") -> Table:
    """Compares each run with the first, on the samples that all share. `score` names a field of `samples.jsonl`."""
    require(len(folders) >= 2, "Give two evaluation folders or more.")
    first, *others = runs = [Evaluation.read(folder) for folder in folders]
    for folder, run in zip(folders[1:], others, strict=True):
        require(
            run.data == first.data,
            f"{folder} was evaluated on other data than {folders[0]}, so their samples cannot be paired.",
        )
    ids = [id for id in first.rows if all(id in run.rows for run in others)]
    require(ids, "These runs have no sample in common.")
    if score not in (fields := [key for key in first.rows[ids[0]] if "score" in key]):
        raise unknown("score", score, fields)

    groups = collections.defaultdict(list)
    for id in ids:
        groups[first.rows[id].get("task") or first.rows[id].get("group")].append(id)
    by_task = "mean_over_tasks" in first.results
    strata = {"mean over tasks": list(groups.values())} if by_task else {"total": [ids]}
    strata |= {name: [groups[name]] for name in first.results.get("groups", ()) if name in groups}
    names = [run.name for run in runs] if len({run.name for run in runs}) == len(runs) else list(map(str, folders))
    rows = [
        [group, name, *_cells(run, first, own, score)]
        for group, own in strata.items()
        for name, run in zip(names, runs, strict=True)
    ]
    notes = [
        f"In percent, with 95% intervals. Differences are from {names[0]}, paired by sample. "
        "Calls and tokens are per sample.",
        endings.LEGEND,
    ]
    for name, run in zip(names, runs, strict=True):
        notes += [f"{name} has {len(run.rows) - len(ids)} further samples, which are left out."] * (
            len(run.rows) > len(ids)
        )
        if run.results["settings"]["benchmark"].get("reward") != first.results["settings"]["benchmark"].get("reward"):
            notes.append(f"{name} was scored by another reward than {names[0]}, so a gap is not the models' alone.")
        if run.results.get("approximate"):
            masks = run.results["settings"]["benchmark"]["sam"] or "its boxes"
            notes.append(
                f"The segmentation scores of {name}, and so its mean, are approximate: its masks are from {masks}."
            )
        failed = sum(bool(run.rows[id].get("error")) for id in ids)
        notes += [f"{failed} samples failed in {name}, and score 0."] * bool(failed)
    return Table(f"{first.results['title']} ({score})", _COLUMNS, rows, notes)


def by_method(comparison: Table) -> Table:
    """What `compare` gave, as a paper has it: a row for each run, and a column for each task or group."""
    rows = [dict(zip(_COLUMNS, row, strict=True)) for row in comparison.rows]
    total, *groups = dict.fromkeys(row["group"] for row in rows)
    scores = {(row["run"], row["group"]): row["score"] for row in rows}
    cells = [
        [row["run"], *(scores[row["run"], group] for group in [*groups, total]), row["calls"], row["tokens"]]
        for row in rows
        if row["group"] == total
    ]
    columns = ["method", *(str(group).rpartition("/")[2] for group in [*groups, total]), "calls", "tokens"]
    notes = ["Scores are in percent. Calls and tokens are per sample.", *comparison.notes[2:]]
    return Table(comparison.title, columns, cells, notes)


def _cells(run: Evaluation, baseline: Evaluation, strata: Sequence[Sequence[str]], score: str) -> list[str]:
    def percent(estimate: Estimate, sign: str = "") -> list[str]:
        return [f"{100 * value:{sign}.1f}" for value in estimate]

    def by_record(own: Evaluation, ids: Sequence[str]) -> list[float]:
        """Several replies to one record are not independent, so they count as one."""
        replies = collections.defaultdict(list)
        for id in ids:
            replies[own.rows[id].get("record_id", id)].append(own.rows[id][score])
        return list(map(statistics.fmean, replies.values()))

    scores = [by_record(run, ids) for ids in strata]
    gains = [list(map(operator.sub, own, by_record(baseline, ids))) for own, ids in zip(scores, strata, strict=True)]
    calls = statistics.fmean(len(run.rows[id].get("trace", ())) for ids in strata for id in ids)
    return [
        str(sum(map(len, strata))),
        *percent(mean(scores[0]) if len(scores) == 1 else mean_of_means(scores)),
        *([""] * 3 if run is baseline else percent(mean_of_means(gains, least=-1), "+")),
        f"{calls:.1f}",
        f"{statistics.fmean(endings.tokens(run.rows[id]) for ids in strata for id in ids):.0f}",
        *endings.cells(endings.count([run.rows[id] for ids in strata for id in ids])),
    ]
