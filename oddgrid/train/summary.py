"""What a finished run shows: a before-and-after table, its curves, and how its replies changed."""

import collections
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from oddgrid.io import files
from oddgrid.io.files import Json
from oddgrid.io.journal import read_journal
from oddgrid.io.terminal import Table
from oddgrid.report import charts
from oddgrid.report.page import Card, Gallery, Picture, Section, thumbnails, write_page
from oddgrid.report.statistics import proportion
from oddgrid.train.curves import curve_titles, smoothed
from oddgrid.train.run import Run
from oddgrid.train.task import Example
from oddgrid.train.workdir import Workdir
from oddgrid.vlm.messages import transcript

_PICTURED_GROUPS = 60


def write_report(run: Run, rows: Sequence[Json], workdir: Workdir) -> Table:
    """Writes `curve.png` and `report.html`, and returns the closing table."""
    method, folder = run.settings.objective.title, workdir.root
    moments = _moments(rows, method, bool(run.settings.warmup.steps))
    table, curve = _before_and_after(moments, run.description), _learning_curve(rows, method)
    table = dataclasses.replace(table, notes=list(map(_change_note, workdir.accepted_changes())))
    files.write_atomically(folder / "curve.png", curve)
    sections: list[Section] = [
        table,
        Picture("Learning curve", curve, "The band is the 95% interval of validation accuracy."),
        Picture("Other metrics", _health(_phases(rows)[1], method), "Grey lines mark the curriculum's stages."),
        _replies(moments, run.validate.samples),
        *([_groups(groups, run.examples)] if (groups := read_journal(workdir.rollouts)) else []),
    ]
    write_page(
        folder / "report.html", f"Training {run.settings.model.name}", sections, settings=run.settings.to_config()
    )
    return table


def _change_note(accepted: Json) -> str:
    changed, step = accepted["changed"], accepted["after"].get("step", 0)
    more = " and more" if len(changed) > 3 else ""
    return f"After step {step}, the run went on with changes to {', '.join(changed[:3])}{more}."


def _phases(rows: Sequence[Json]) -> tuple[list[Json], list[Json]]:
    """The rows of the warm-up, and those of the main phase."""
    return [row for row in rows if row["stage"] == "warmup"], [row for row in rows if row["stage"] != "warmup"]


def _moments(rows: Sequence[Json], method: str, warmed_up: bool) -> dict[str, Json]:
    """Those that the rows still have: a cut-short file may have lost the others."""
    warmup, main = _phases(rows)
    moments = {"before training": rows[0]} if rows[0]["step"] == 0 and warmed_up == bool(warmup) else {}
    if warmup and "val_accuracy" in warmup[-1] and main[0]["step"] == 0:
        moments[f"after warm-up ({warmup[-1]['step']} steps)"] = main[0]
    return moments | {f"after {method} ({main[-1]['step']} steps)": main[-1]}


def _before_and_after(moments: dict[str, Json], description: str) -> Table:
    rows = [
        [
            name,
            *(f"{100 * share:.1f}" for share in [*row["val_groups"].values(), row["val_accuracy"]]),
            proportion(row["val_accuracy"], row["val_count"]).span(),
            f"{row['val_reward']:.3f}",
        ]
        for name, row in moments.items()
    ]
    columns = ["", *next(iter(moments.values()))["val_groups"], "total", "95% interval", "reward"]
    return Table(f"Greedy validation accuracy (%): {description}", columns, rows)


def _learning_curve(rows: Sequence[Json], method: str) -> bytes:
    """The warm-up lies left of step 0."""
    warmup, main = _phases(rows)
    offset = warmup[-1]["step"] if warmup else 0
    figure, (axes,) = charts.panels(1, width=8, height=4)
    smoothed(axes, main, "reward", color="tab:orange", label="training reward")
    validated = [row for row in rows if "val_accuracy" in row]
    steps = [row["step"] - offset * (row["stage"] == "warmup") for row in validated]
    value, low, high = zip(*(proportion(row["val_accuracy"], row["val_count"]) for row in validated), strict=True)
    axes.plot(steps, value, ".-", color="tab:blue", label="validation accuracy")
    axes.fill_between(steps, low, high, color="tab:blue", alpha=0.15, linewidth=0)
    for name, step in (_stages(axes, main) | ({"warm-up": -offset} if offset else {})).items():
        above = {"xycoords": axes.get_xaxis_transform(), "xytext": (0, 4), "textcoords": "offset points"}
        axes.annotate(name, (step, 1), color="0.35", fontsize=9, **above)
    rewards = [row["reward"] for row in main if row["reward"] is not None]
    axes.set(xlabel=f"{method} step", ylim=(min([0, *rewards]), max([1, *rewards])))
    axes.legend(frameon=False, loc="best")
    return charts.png(figure)


def _health(main: Sequence[Json], method: str) -> bytes:
    titles = curve_titles(main)
    figure, panels = charts.grid(len(titles), width=3.3, height=2.2)
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        smoothed(axes, main, key, color="tab:orange" if key.startswith("reward") else "tab:blue")
        _stages(axes, main)
        axes.set_title(title, fontsize=10, parse_math=False)
    figure.supxlabel(f"{method} step", fontsize=10)
    return charts.png(figure)


def _stages(axes: Any, main: Sequence[Json]) -> dict[str, int]:
    """Marks where each stage starts, and returns those steps."""
    starts = {f"stage {row['stage']}": row["step"] for row in reversed(main)}
    for step in starts.values():
        axes.axvline(step, color="0.75", linewidth=0.8, zorder=0)
    return starts


def _replies(moments: dict[str, Json], examples: Sequence[Example]) -> Gallery:
    cards = []
    for index, example in enumerate(examples):
        replies = {name.partition(" (")[0]: row["val_samples"][index]["reply"] for name, row in moments.items()}
        figures = thumbnails(example.images, 300)
        cards.append(
            Card(example.id, {}, {"prompt": transcript(example.prompt), "target": example.target, **replies}, figures)
        )
    return Gallery("Replies before and after", cards, "Greedy replies to a few validation examples.", wide=True)


def _groups(groups: Sequence[Json], examples: Sequence[Example]) -> Gallery:
    """Evenly spaced over the run, newest first."""
    by_id, cards = {example.id: example for example in examples}, []
    for group in groups[::-1][:: -(-len(groups) // _PICTURED_GROUPS)]:
        ranked = sorted(group["replies"], key=lambda reply: -reply["reward"])
        copies = collections.Counter(map(json.dumps, ranked))
        facts = {"prompt": group["prompt"], "target": group["target"]}
        for rank, (stored, count) in enumerate(copies.items(), 1):
            reply = json.loads(stored)
            parts = ", ".join(f"{name} {part:.3g}" for name, part in reply["parts"].items() if len(reply["parts"]) > 1)
            figures = f"reward {reply['reward']:.3g}{f' ({parts})' * bool(parts)}, advantage {reply['advantage']:+.2f}"
            notes = ", cut off" * (reply["finish_reason"] == "length") + f", {count} times" * (count > 1)
            facts[f"reply {rank}"] = "\n".join([*reply.get("turns", [reply["reply"]]), f"[{figures}{notes}]"])
        tags = {
            "rewards": "differ" if ranked[0]["reward"] > ranked[-1]["reward"] else "all tie",
            "cut off": "some" if any(reply["finish_reason"] == "length" for reply in ranked) else "none",
        }
        pictures = thumbnails(by_id[group["id"]].images, 240) if group["id"] in by_id else []
        cards.append(Card(f"step {group['step']}: {group['id']}", tags, facts, pictures))
    note = f"{len(cards)} of the {len(groups)} groups in rollouts.jsonl, each with its best reply first."
    return Gallery("Sampled groups", cards, note, wide=True)
