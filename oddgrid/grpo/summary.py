"""What a finished run shows: a before-and-after table and its learning curve."""

import io
from collections.abc import Sequence

import numpy as np
from etils import epath

from oddgrid.evaluation.page import Picture, write_page
from oddgrid.grpo.settings import Settings
from oddgrid.runtime import files
from oddgrid.runtime.files import Json
from oddgrid.runtime.terminal import Table


def write_report(folder: epath.Path, settings: Settings, rows: Sequence[Json], description: str) -> Table:
    """Writes `curve.png` and `report.html`, and returns the closing table."""
    table, curve = before_and_after(rows, description), learning_curve(rows)
    files.write_atomically(folder / "curve.png", curve)
    sections = [table, Picture("Learning curve", curve)]
    write_page(folder / "report.html", f"Training {settings.model.name}", sections, settings=settings.to_config())
    return table


def phases(rows: Sequence[Json]) -> tuple[list[Json], list[Json]]:
    """The rows of the warm-up, and those of GRPO."""
    return [row for row in rows if row["stage"] == "warmup"], [row for row in rows if row["stage"] != "warmup"]


def before_and_after(rows: Sequence[Json], description: str) -> Table:
    warmup, grpo = phases(rows)
    moments = {"before training": rows[0]}
    if warmup:
        moments[f"after warm-up ({warmup[-1]['step']} steps)"] = grpo[0]
    moments[f"after GRPO ({grpo[-1]['step']} steps)"] = grpo[-1]
    groups = list(rows[0]["val_groups"])
    return Table(
        f"Greedy validation accuracy (%): {description}",
        ["", *groups, "total", "reward"],
        [
            [
                name,
                *(f"{100 * share:.1f}" for share in [*row["val_groups"].values(), row["val_accuracy"]]),
                f"{row['val_reward']:.3f}",
            ]
            for name, row in moments.items()
        ],
    )


def learning_curve(rows: Sequence[Json]) -> bytes:
    """A PNG. The warm-up lies left of step 0."""
    from matplotlib.figure import Figure  # Slow to import, and needed only at the end.

    warmup, grpo = phases(rows)
    offset = warmup[-1]["step"] if warmup else 0
    figure = Figure(figsize=(8, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    steps, rewards = [row["step"] for row in grpo], [row["reward"] for row in grpo]
    window = np.ones(len(grpo) // 50 + 1)
    smooth = np.convolve(rewards, window, "same") / np.convolve(np.ones(len(grpo)), window, "same")
    axes.plot(steps, rewards, color="tab:orange", alpha=0.2, linewidth=0.8)
    axes.plot(steps, smooth, color="tab:orange", label="reward of sampled replies")
    validated = [
        (row["step"] - offset * (row["stage"] == "warmup"), row["val_accuracy"])
        for row in rows
        if "val_accuracy" in row
    ]
    axes.plot(*zip(*validated, strict=True), ".-", color="tab:blue", label="validation accuracy")
    starts = {f"stage {row['stage']}": row["step"] for row in reversed(grpo)} | ({"warm-up": -offset} if offset else {})
    for name, step in starts.items():
        axes.axvline(step, color="0.75", linewidth=0.8, zorder=0)
        axes.annotate(
            name,
            (step, 1),
            xycoords=axes.get_xaxis_transform(),
            xytext=(0, 4),
            textcoords="offset points",
            color="0.35",
        )
    axes.set(xlabel="GRPO step", ylim=(min(0, *rewards), max(1, *rewards)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="best")
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()
