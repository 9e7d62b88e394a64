"""`oddgrid table`: several models on several odd-one-out sets, in one table."""

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath

import jax

from oddgrid.bench.sources import GENERATED
from oddgrid.cli import evaluate
from oddgrid.distributed import hosts
from oddgrid.evaluation import endings
from oddgrid.evaluation.comparison import Evaluation
from oddgrid.io import files, terminal
from oddgrid.io.errors import require
from oddgrid.io.paths import digest
from oddgrid.report import tables
from oddgrid.report.statistics import Estimate
from oddgrid.train.workdir.models import Trained
from oddgrid.vlm.pretrained import peek_config


def tabulate(flags: argparse.Namespace, passed_on: Sequence[str]) -> None:
    """Each evaluation has a folder of its own, so the same command goes on after a kill."""
    models, sets, out = list(dict.fromkeys(flags.models)), list(dict.fromkeys(flags.sets)), files.resolve(flags.out)
    require(models and sets, "--models and --sets each need at least one name.")
    taken = {argument.partition("=")[0] for argument in passed_on} & {"--bench", "--model", "--data", "--dataset"}
    require(not taken, f"{', '.join(sorted(taken))} cannot be passed on to the evaluations. Use --models and --sets.")
    for data in sets:  # Mistyped names show before the long work begins.
        if data not in (*GENERATED, "hub"):
            require(files.resolve(data).exists(), f"The set {data}: no such folder.")
    for model in models:
        if not (model.startswith("openai:") or Trained.named(model)):
            peek_config(model)
    found: dict[str, list[Evaluation]] = {model: [] for model in models}
    for model in models:
        for data in sets:
            folder, source = (
                out / _folder(data) / _folder(model, *passed_on),
                "dataset" if data in GENERATED else "data",
            )
            evaluate.main(["--bench=oddgrid", f"--model={model}", f"--{source}={data}", f"--out={folder}", *passed_on])
            found[model].append(Evaluation.read(folder))
        jax.clear_caches()
    terminal.show(table := _table(found, sets))
    if hosts.is_lead():
        tables.save(table, out, f"table-{digest([models, sets, passed_on])[:6]}")


def _folder(name: str, *flags: str) -> str:
    return re.sub(r"[^\w.-]+", "_", f"{PurePath(name).name}-{digest([name, *flags])[:6]}")


def _table(found: Mapping[str, Sequence[Evaluation]], sets: Sequence[str]) -> terminal.Table:
    """A set has a column for each of its groups, as in the paper, and then its total."""

    def cells(data: str, run: Evaluation) -> dict[str, str]:
        results = run.results
        scores = {group: own["score"] for group, own in results["groups"].items()} | {"total": results["overall"]}
        return {f"{data}: {name}": f"{100 * score:.1f}" for name, score in scores.items()} | {
            f"{data}: 95% interval": Estimate(results["overall"], *results["interval"]).span()
        }

    rows = []
    for model, runs in found.items():
        rows.append(row := {"model": model})
        for data, run in zip(sets, runs, strict=True):
            row |= cells(data, run)
        cut_short = endings.count([sample for run in runs for sample in run.rows.values()])
        row |= zip(endings.COLUMNS, endings.cells(cut_short), strict=True)
    first = next(iter(found.values()))
    notes = [
        f"{data}: {run.results['count']} samples. {run.results['title']}."
        for data, run in zip(sets, first, strict=True)
    ]
    if len({run.results["settings"]["benchmark"]["prompt"] for runs in found.values() for run in runs}) > 1:
        notes.append(
            "The models were asked in different words, since a workdir has its own prompt. --prompt sets one for all."
        )
    for model, runs in found.items():
        if failed := sum(run.results["failed"] for run in runs):
            notes.append(f"{failed} samples failed for {model}, and score 0.")
    return terminal.Table("Accuracy (%)", list(rows[0]), [list(row.values()) for row in rows], [*notes, endings.LEGEND])
