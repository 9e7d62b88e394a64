"""From the rows of an evaluation to its results and tables."""

import collections
import json
import statistics
from collections.abc import Callable, Iterable, Sequence

from map_agent.agent import VERSION
from map_agent.questions.metrics import GATES
from map_agent.questions.scoring import aggregate
from map_agent.questions.tasks import TASKS, Kind, family
from oddgrid.evaluation import endings
from oddgrid.io.files import Json
from oddgrid.io.terminal import Table
from oddgrid.report.statistics import Estimate, mean, mean_of_means

_SCORES = ("score", "score_s_gate", "lenient_score")
_COSTS = ("unparsed", "failed", "calls", "tokens", "unreadable", *endings.COLUMNS, "seconds")
_COLUMNS = ("questions", "score", "95% interval", "S gate", "lenient", *_COSTS)


def _grouped(rows: Sequence[Json], key: Callable[[Json], str]) -> dict[str, list[Json]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _costs(rows: Sequence[Json]) -> Json:
    return {
        "count": len(rows),
        "unparsed": statistics.fmean(row["parsed"] is None and not row.get("error") for row in rows),
        "failed": sum(bool(row.get("error")) for row in rows),
        "calls": statistics.fmean(len(row.get("trace", ())) for row in rows),
        "tokens": statistics.fmean(map(endings.tokens, rows)),
        "unreadable": sum(counts) if (counts := [row["unreadable"] for row in rows if "unreadable" in row]) else None,
        **endings.count(rows),
        "seconds": statistics.fmean(sum(turn["seconds"] for turn in row.get("trace", ())) for row in rows),
    }


def _means(rows: Sequence[Json]) -> Json:
    return (
        {key: statistics.fmean(row[key] for row in rows) for key in _SCORES}
        | _costs(rows)
        | {"interval": list(mean([row["score"] for row in rows])[1:])}
    )


def _secondary(kind: Kind, rows: Sequence[Json]) -> Json:
    if kind is Kind.MASK:
        return {"mask_iou": statistics.fmean(row.get("mask_iou", 0) for row in rows)}
    if kind is Kind.COUNT:
        errors = [row["count_error"] for row in rows if "count_error" in row]
        return {
            "exact_match": errors.count(0) / len(rows),
            "mean_absolute_error": statistics.fmean(errors) if errors else None,
        }
    if kind is not Kind.BOXES:
        return {}
    predictions, truths = sum(len(row["parsed"] or ()) for row in rows), sum(row["truths"] for row in rows)
    pairs = {gate: sum(row["matches"][gate] for row in rows if "matches" in row) for gate in GATES}
    return {
        gate: {
            "precision": n / max(predictions, 1),
            "recall": n / max(truths, 1),
            "f1": 2 * n / max(predictions + truths, 1),
        }
        for gate, n in pairs.items()
    }


def summarise(rows: Sequence[Json], *, official_masks: bool, group_by: Sequence[str]) -> Json:
    by_task = _grouped(rows, lambda row: row["task"])
    official, other, lenient = (
        aggregate({task: [row[key] for row in own] for task, own in by_task.items()}) for key in _SCORES
    )
    approximate = [task for task in official["tasks"] if TASKS[task] is Kind.MASK and not official_masks]

    def interval(tasks: Iterable[str]) -> list[float]:
        return list(mean_of_means([row["score"] for row in by_task[task]] for task in tasks)[1:])

    def label(row: Json, name: str) -> str:
        value = ({"task": row["task"], "family": family(row["task"]), "image": row["image"]} | row["extras"]).get(name)
        return "(none)" if value is None else value if isinstance(value, str) else json.dumps(value)

    return {
        **{key: official[key] for key in ("overall", "mean_over_tasks", "families")},
        "interval": interval(by_task),
        "family_intervals": {
            name: interval([t for t in by_task if family(t) == name]) for name in official["families"]
        },
        "approximate": bool(approximate),
        "earlier_agent": sum(row.get("agent_version", 1) != VERSION and len(row.get("trace", ())) > 1 for row in rows),
        "groups": {
            task: _means(by_task[task]) | _secondary(TASKS[task], by_task[task]) | {"approximate": task in approximate}
            for task in official["tasks"]
        },
        "gates": dict(zip(GATES, (official, other), strict=True)),
        "lenient": lenient,
        **_costs(rows),
        "group_by": {
            name: {value: _means(own) for value, own in sorted(_grouped(rows, lambda row: label(row, name)).items())}  # noqa: B023
            for name in group_by
        },
    }


def _shares(scores: Sequence[float], interval: Sequence[float]) -> list[str]:
    first, *others = (f"{100 * score:.2f}" for score in scores)
    return [first, Estimate(scores[0], *interval).span(), *others]


def _cells(figures: Json) -> list[str]:
    shares = _shares([figures[key] for key in _SCORES], figures["interval"])
    costs = (
        f"{100 * figures['unparsed']:.0f}%",
        str(figures["failed"]),
        f"{figures['calls']:.1f}",
        f"{figures['tokens']:.0f}",
        "" if figures.get("unreadable") is None else str(figures["unreadable"]),
        *endings.cells(figures),
        f"{figures['seconds']:.1f}",
    )
    return [str(figures["count"]), *shares, *costs]


def tables(title: str, results: Json, mask_note: str) -> list[Table]:
    groups, aggregates = results["groups"], [*results["gates"].values(), results["lenient"]]
    rows = []
    for name in results["families"]:
        own = {task: figures for task, figures in groups.items() if family(task) == name}
        mark = "*" * any(figures["approximate"] for figures in own.values())
        count = sum(figures["count"] for figures in own.values())
        shares = _shares([each["families"][name] for each in aggregates], results["family_intervals"][name])
        rows.append([name + mark, str(count), *shares, *[""] * len(_COSTS)])
        rows += [
            [f"  {task.partition('/')[2]}{'*' * figures['approximate']}", *_cells(figures)]
            for task, figures in own.items()
        ]
    total = "overall" if results["overall"] is not None else f"mean over {len(groups)} of 16 tasks"
    means = {key: each["mean_over_tasks"] for key, each in zip(_SCORES, aggregates, strict=True)}
    rows.append([total + "*" * results["approximate"], *_cells(results | means)])
    earlier = results.get("earlier_agent")
    notes = [
        "Scores are percentages by the official rules. Boxes match at an IoU of 0.3, or for S gate at a box score of "
        "0.3.",
        "The lenient score reads the unparsed replies with a forgiving parser. "
        "Calls, tokens (read and written) and seconds are per question.",
        f"Unreadable counts the replies that the agent could not read. {endings.LEGEND}",
        *[f"{earlier} questions were answered by an earlier version of the agent. To redo them, use a new --out."]
        * bool(earlier),
        *[f"* Approximate: {mask_note}"] * results["approximate"],
    ]
    breakdowns = [
        Table(
            f"By {name} (means over questions)",
            [name, *_COLUMNS],
            [[value, *_cells(own)] for value, own in values.items()],
        )
        for name, values in results["group_by"].items()
    ]
    return [Table(title, ["task", *_COLUMNS], rows, notes), *breakdowns]


def zooming_table(zooming: Json) -> Table:
    names = {
        "on_target": "hold a target (%)",
        "first_on_target": "first zooms that do (%)",
        "first_by_chance": "by chance (%)",
    }
    shares = ["" if zooming[key] is None else f"{100 * zooming[key]:.1f}" for key in names]
    note = "A zoom holds a target if it shows the target's centre. Chance is for a crop of that size at a random place."
    return Table("Zooms", ["per question", *names.values()], [[f"{zooming['zooms']:.2f}", *shares]], [note])
