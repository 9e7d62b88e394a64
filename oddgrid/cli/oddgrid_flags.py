"""`--bench=oddgrid`."""

import argparse
from typing import TYPE_CHECKING

from oddgrid.io.errors import require
from oddgrid.io.registry import BenchmarkEntry

if TYPE_CHECKING:
    from oddgrid.bench import OddGridBenchmark


def _add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("oddgrid").add_argument
    add(
        "--dataset",
        choices=["paper", "small"],
        help="the generated set (default: what a workdir trained on, else paper)",
    )
    add(
        "--prompt",
        metavar="strict|long|short|bare|FILE",
        help="the question's wording, or a template (default: a workdir's task.test_prompt, else strict)",
    )
    add("--agent", choices=["direct"], default="direct", help="one call per image")


def _create(flags: argparse.Namespace) -> "OddGridBenchmark":
    from oddgrid.bench import Generated, OddGridBenchmark, Released
    from oddgrid.bench.sources import Source
    from oddgrid.train.workdir.models import trained_settings

    require(not (flags.data and flags.dataset), "Give --data or --dataset, not both.")
    run = trained_settings(flags.model)
    task = run.task if run and run.task["name"] == "oddgrid" else {}
    source: Source
    if flags.dataset:
        source = Generated(flags.dataset)
    elif data := flags.data or task.get("data"):
        source = Released(data)
    else:
        source = Generated(
            task.get("dataset", "paper"),
            **{key: task[key] for key in ("icons", "seed", "ranges") if key in task},
        )
    return OddGridBenchmark(
        source,
        flags.split,
        groups=flags.tasks,
        limit=flags.limit,
        seed=flags.seed,
        prompt=flags.prompt or _wording_of(flags.out) or task.get("test_prompt", "strict"),
        data_dir=flags.data_dir or task.get("data_dir"),
    )


def _wording_of(out: str | None) -> str | None:
    """Ours by name, if the folder holds an evaluation that was begun with one. That goes on as it began."""
    from oddgrid.bench.prompts import WORDINGS
    from oddgrid.evaluation.folder import stored_settings

    template = stored_settings(out).get("benchmark", {}).get("prompt") if out else None
    return next((name for name, wording in WORDINGS.items() if wording == template), None)


ODDGRID = BenchmarkEntry(_create, _add_flags)
