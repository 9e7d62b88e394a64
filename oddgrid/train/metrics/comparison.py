"""Training runs side by side: their curves, where they ended, and the settings in which they differ."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from oddgrid.io import files
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.journal import read_journal
from oddgrid.io.paths import PathLike
from oddgrid.io.terminal import Table
from oddgrid.report import charts
from oddgrid.report.statistics import proportion
from oddgrid.train.metrics.curves import curve_titles, smoothed
from oddgrid.train.workdir.folder import Workdir


@dataclass(frozen=True)
class RunComparison:
    ends: Table
    settings: Table
    curves: bytes  # A PNG.


def compare_runs(folders: Sequence[PathLike]) -> RunComparison:
    """The runs need not have finished."""
    require(len(folders) >= 2, "Give two workdirs or more.")
    workdirs = [Workdir.at(folder) for folder in folders]
    for folder, workdir in zip(folders, workdirs, strict=True):
        require(workdir.holds_run(), f"{folder} is not a workdir. Compare workdirs with each other, or evaluations.")
    short = [workdir.root.name for workdir in workdirs]
    names = short if len(set(short)) == len(short) else list(map(str, folders))
    rows = [read_journal(workdir.metrics) for workdir in workdirs]
    configs = [files.flatten(workdir.settings().to_config()) for workdir in workdirs]
    cells = {key: [_shown(config, key) for config in configs] for config in configs for key in config}
    differing = [[key, *own] for key, own in cells.items() if len(set(own)) > 1]
    is_alike = len({workdir.inputs()["data"] for workdir in workdirs}) == 1
    columns = ["run", "stage", "step", "validation accuracy (%)", "95% interval", "reward", "minutes in steps"]
    notes = ["The runs differ in their data or prompts, so their accuracies may not compare."] * (not is_alike)
    return RunComparison(
        Table("The last validation of each run", columns, list(map(_end, names, rows)), notes),
        Table("Settings that differ", ["key", *names], differing, ["None do."] * (not differing)),
        _curves(names, rows),
    )


def _shown(config: Json, key: str) -> str:
    return "" if key not in config else config[key] if isinstance(config[key], str) else json.dumps(config[key])


def _end(name: str, rows: Sequence[Json]) -> list[str]:
    minutes = f"{sum(row.get('seconds') or 0 for row in rows) / 60:.1f}"
    if not (last := next((row for row in reversed(rows) if "val_accuracy" in row), None)):
        return [name, *[""] * 5, minutes]
    share = proportion(last["val_accuracy"], last["val_count"])
    figures = f"{100 * share.value:.1f}", share.span(), f"{last['val_reward']:.3f}"
    return [name, str(last["stage"]), str(last["step"]), *figures, minutes]


def _curves(names: Sequence[str], runs: Sequence[Sequence[Json]]) -> bytes:
    """The warm-up lies left of step 0."""
    titles = {"val_accuracy": "validation accuracy", "reward": "training reward"}
    titles |= curve_titles([row for rows in runs for row in rows])
    figure, panels = charts.grid(len(titles), width=3.6, height=2.5)
    for number, rows in enumerate(runs):
        warmup = max((row["step"] for row in rows if row["stage"] == "warmup"), default=0)
        placed = [row | {"step": row["step"] - warmup * (row["stage"] == "warmup")} for row in rows]
        for axes, (key, title) in zip(panels, titles.items(), strict=True):
            smoothed(axes, placed, key, color=f"C{number}")
            axes.set_title(title, fontsize=10, parse_math=False)
    lines = [panels[0].plot([], color=f"C{number}")[0] for number in range(len(runs))]
    legend = figure.legend(lines, list(names), loc="outside upper center", ncols=min(len(names), 4), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.supxlabel("step", fontsize=10)
    return charts.png(figure)
