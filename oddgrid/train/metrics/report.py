"""What a run shows, while it goes on and after: a before-and-after table, its curves, and how its replies changed."""

import collections
import contextlib
import dataclasses
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from oddgrid.distributed import hosts
from oddgrid.distributed.checkpoints import Checkpoints
from oddgrid.envs import TaskData
from oddgrid.envs.examples import Example
from oddgrid.io import files
from oddgrid.io.errors import Stopped, UserError
from oddgrid.io.files import Json
from oddgrid.io.journal import read_journal
from oddgrid.io.terminal import Table
from oddgrid.report import charts
from oddgrid.report.page import Card, Figure, Gallery, Picture, Section, thumbnails, write_page
from oddgrid.report.statistics import proportion
from oddgrid.train.metrics.curves import curve_titles, smoothed
from oddgrid.train.metrics.log import Metrics
from oddgrid.train.settings import Settings
from oddgrid.train.workdir.folder import Workdir
from oddgrid.vlm.messages import transcript

_PICTURED_GROUPS, _PICTURED_REPLIES = 60, 8
_LEAST_PAUSE = 20  # Seconds after which a run rewrites its report...
_TIME_SHARE = 0.02  # ...unless it would then spend more than this share of its time on that.


class RunReport:
    """`curve.png` and `report.html`. Only the lead host writes them."""

    def __init__(
        self, workdir: Workdir, settings: Settings, method: str, data: TaskData, quoted: Sequence[Example]
    ) -> None:
        """`quoted` are the validation examples whose replies the rows hold."""
        self._workdir, self._settings, self._method, self._data, self._quoted = workdir, settings, method, data, quoted
        self._due = time.monotonic() + _LEAST_PAUSE

    def write(self, rows: Sequence[Json]) -> Table:
        """Returns the closing table."""
        workdir, method, began = self._workdir, self._method, time.monotonic()
        moments = _moments(rows, method, bool(self._settings.warmup.steps))
        table, curve = _before_and_after(moments, self._data.description), _learning_curve(rows, method)
        notes = [*map(_change_note, workdir.accepted_changes()), *_best_notes(workdir, rows)]
        table = dataclasses.replace(table, notes=notes)
        files.write_atomically(workdir.root / "curve.png", curve)
        warmup, main = _phases(rows)
        health = _health(main, method) if main else _health(warmup, "warm-up")
        sections: list[Section] = [
            table,
            Picture("Learning curve", curve, "The band is the 95% interval of validation accuracy."),
            Picture("Other metrics", health, "Grey lines mark the curriculum's stages."),
            _replies(moments, self._quoted),
        ]
        if groups := read_journal(workdir.rollouts):
            sections.append(_groups(groups, self._data.train, workdir.root))
        title = f"Training {self._settings.model.name}"
        if not main or main[-1]["step"] < self._settings.grpo.steps:
            title += f", unfinished at step {rows[-1]['step']} of {method if main else 'the warm-up'}"
        write_page(workdir.root / "report.html", title, sections, settings=self._settings.to_config())
        self._due = time.monotonic() + max(_LEAST_PAUSE, (time.monotonic() - began) / _TIME_SHARE)
        return table

    def write_if_due(self, metrics: Metrics) -> None:
        if time.monotonic() >= self._due:
            self._write_so_far(metrics)

    @contextlib.contextmanager
    def written_on_failure(self, metrics: Metrics) -> Iterator[None]:
        try:
            yield
        except (UserError, Stopped, KeyboardInterrupt):
            self._write_so_far(metrics)
            raise

    def _write_so_far(self, metrics: Metrics) -> None:
        """A report that cannot be written neither stops the run nor hides why it stopped."""
        if hosts.is_lead() and any("val_accuracy" in row for row in metrics.rows):
            with contextlib.suppress(UserError):
                metrics.flush()
                self.write(metrics.rows)


def _best_notes(workdir: Workdir, rows: Sequence[Json]) -> list[str]:
    steps = [notes["step"] for _, notes in Checkpoints(workdir.best).notes()[:1]]
    return [
        f"Validation was best at step {row['step']}, at {row['val_accuracy']:.1%}, and those weights are the model "
        f"{workdir.root}@best. Test it on other data, since it was chosen by this score."
        for row in _phases(rows)[1]
        if row["step"] in steps and "val_accuracy" in row
    ]


def _change_note(accepted: Json) -> str:
    changed, step = accepted["changed"], accepted["after"].get("step", 0)
    more = " and more" if len(changed) > 3 else ""
    return f"After step {step}, the run went on with changes to {', '.join(changed[:3])}{more}."


def _phases(rows: Sequence[Json]) -> tuple[list[Json], list[Json]]:
    """The rows of the warm-up, and those of the main phase."""
    return [row for row in rows if row["stage"] == "warmup"], [row for row in rows if row["stage"] != "warmup"]


def _moments(rows: Sequence[Json], method: str, warmed_up: bool) -> dict[str, Json]:
    """Those that the rows still have: a cut-short file may have lost the others."""
    warmup, main = _phases([row for row in rows if "val_accuracy" in row])
    moments = {"before training": rows[0]} if rows[0]["step"] == 0 and warmed_up == bool(warmup) else {}
    if warmup and (not main or main[0]["step"] == 0):
        moments[f"after warm-up ({warmup[-1]['step']} steps)"] = main[0] if main else warmup[-1]
    return moments | {f"after {method} ({row['step']} steps)": row for row in main[-1:]}


def _breakdown(row: Json) -> dict[str, float]:
    return row.get("val_sources", {}) | row["val_groups"]


def _before_and_after(moments: dict[str, Json], description: str) -> Table:
    rows = [
        [
            name,
            *(f"{100 * share:.1f}" for share in [*_breakdown(row).values(), row["val_accuracy"]]),
            proportion(row["val_accuracy"], row["val_count"]).span(),
            f"{row['val_reward']:.3f}",
        ]
        for name, row in moments.items()
    ]
    columns = ["", *_breakdown(next(iter(moments.values()))), "total", "95% interval", "reward"]
    return Table(f"Greedy validation accuracy (%): {description}", columns, rows)


def _learning_curve(rows: Sequence[Json], method: str) -> bytes:
    """The warm-up lies left of step 0."""
    warmup, main = _phases(rows)
    offset = warmup[-1]["step"] if warmup else 0
    has_rewards = any(row["reward"] is not None for row in main)
    figure, panels = charts.panels(1, 1 + has_rewards, width=8, height=2.8, sharex=True)
    accuracy, *rewards = panels
    validated = [row for row in rows if "val_accuracy" in row]
    steps = [row["step"] - offset * (row["stage"] == "warmup") for row in validated]
    value, low, high = zip(*(proportion(row["val_accuracy"], row["val_count"]) for row in validated), strict=True)
    lines = accuracy.plot(steps, value, ".-", color="tab:blue")
    accuracy.fill_between(steps, low, high, color="tab:blue", alpha=0.15, linewidth=0)
    accuracy.set(ylabel="validation accuracy", ylim=(-0.02, 1.02))
    if sources := list(validated[0].get("val_sources", ())):
        for number, source in enumerate(sources):
            own = [row.get("val_sources", {}).get(source) for row in validated]
            lines += accuracy.plot(steps, own, "--", color=f"C{number + 2}", linewidth=1)
        for text in accuracy.legend(lines, ["all", *sources], frameon=False, fontsize=8).get_texts():
            text.set_parse_math(False)
    for name, step in (_stages(accuracy, main) | ({"warm-up": -offset} if offset else {})).items():
        above = {"xycoords": accuracy.get_xaxis_transform(), "xytext": (0, 4), "textcoords": "offset points"}
        accuracy.annotate(name, (step, 1), color="0.35", fontsize=9, **above)
    for axes in rewards:
        smoothed(axes, main, "reward", color="tab:orange")
        _stages(axes, main)
        axes.set(ylabel="training reward")
    panels[-1].set(xlabel=f"{method} step")
    return charts.png(figure)


def _health(main: Sequence[Json], method: str) -> bytes:
    titles = curve_titles(main)
    figure, panels = charts.grid(len(titles), width=3.3, height=2.2)
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        smoothed(axes, main, key, color="tab:orange" if title.startswith("reward") else "tab:blue")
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


def _groups(groups: Sequence[Json], examples: Sequence[Example], root: epath.Path) -> Gallery:
    """Evenly spaced over the run, newest first."""
    by_id, cards = {example.id: example for example in examples}, []
    for group in groups[::-1][:: -(-len(groups) // _PICTURED_GROUPS)]:
        ranked = sorted(group["replies"], key=lambda reply: -reply["reward"])
        copies = collections.Counter(map(json.dumps, ranked))
        facts = {"prompt": group["prompt"], "target": group["target"]}
        shown: dict[str, list[str]] = {}  # Each picture's file, and the replies that it was shown to.
        for rank, (stored, count) in enumerate(copies.items(), 1):
            reply = json.loads(stored)
            parts = ", ".join(f"{name} {part:.3g}" for name, part in reply["parts"].items() if len(reply["parts"]) > 1)
            figures = f"reward {reply['reward']:.3g}{f' ({parts})' * bool(parts)}, advantage {reply['advantage']:+.2f}"
            notes = ", cut off" * (reply["finish_reason"] == "length") + f", {count} times" * (count > 1)
            facts[f"reply {rank}"] = "\n".join([*_conversation(reply), f"[{figures}{notes}]"])
            for turn, told in enumerate(reply.get("observations", ()) if rank <= _PICTURED_REPLIES else (), 1):
                for name in told["images"]:
                    shown.setdefault(name, []).append(f"reply {rank}, after turn {turn}")
        tags = {
            "rewards": "differ" if ranked[0]["reward"] > ranked[-1]["reward"] else "all tie",
            "cut off": "some" if any(reply["finish_reason"] == "length" for reply in ranked) else "none",
        }
        pictures = thumbnails(by_id[group["id"]].images, 240) if group["id"] in by_id else []
        for name, captions in shown.items():
            pictures += [Figure((root / name).read_bytes(), "; ".join(captions))] if (root / name).exists() else []
        cards.append(Card(f"step {group['step']}: {group['id']}", tags, facts, pictures))
    note = f"{len(cards)} of the {len(groups)} groups in rollouts.jsonl, each with its best reply first."
    return Gallery("Sampled groups", cards, note, wide=True)


def _conversation(reply: Json) -> list[str]:
    """Its turns, with what it was told between them."""
    first, *later = reply.get("turns", [reply["reply"] or ""])
    lines = [first]
    for text, told in itertools.zip_longest(later, reply.get("observations", ())):
        lines += [f"> {told['text']}", text] if told else [text]
    return lines
