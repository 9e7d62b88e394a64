"""How much of the search's score on UHR-Micro questions is owed to seeing, by a permutation test.

    python benchmarks/shuffled_replies.py EVALUATION [--draws=200]

The agent is run again with no model. Each call gets what the evaluation's model said to the same prompt about a picture
drawn at random. That keeps the agent's parsing and geometry and the model's habits, and takes away what it saw.
"""

import argparse
import collections
import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from map_agent.uhr_micro import TASKS, aggregate, judge
from map_agent.uhr_micro.agents import Agent
from map_agent.uhr_micro.prompt import direct_frame
from oddgrid.cli.command import as_command, positive
from oddgrid.evaluation import Call
from oddgrid.evaluation.comparison import Evaluation
from oddgrid.runtime import terminal
from oddgrid.runtime.errors import require
from oddgrid.runtime.files import Json

_MEAN = "mean over tasks"


def _shuffler(rows: Sequence[Json]) -> Callable[[Call], Any]:
    """A prompt that the evaluation never used gets a reply to another of the same purpose."""
    heard = collections.defaultdict[object, dict[str, Any]](dict)
    for row in rows:
        for turn in row.get("trace", ()):
            call = str([row["image"], turn["views"], turn["prompt"]])  # One that questions share counts once.
            for key in (turn["prompt"], (turn["purpose"], tuple(turn.get("choices", ())))):
                heard[key][call] = tuple(turn["odds"]) if "odds" in turn else turn["reply"]
    pools, choose = {key: list(own.values()) for key, own in heard.items()}, random.Random(0).choice
    return lambda call: choose(pools.get(call.prompt) or pools.get((call.purpose, call.choices)) or [_nothing(call)])


def _nothing(call: Call) -> Any:
    return tuple(1 / len(call.choices) for _ in call.choices) or ""


def _score(row: Json, settings: Json, reply: Callable[[Call], Any]) -> float:
    frame = direct_frame(tuple(row["size"]), settings["protocol"])
    state, step = Agent.from_settings(settings).start(row["question"], TASKS[row["task"]], frame)
    state, wanted = step(state, ())
    while not isinstance(wanted, str):
        state, wanted = step(state, tuple(map(reply, wanted)))
    return judge(row["task"], row["answer"], wanted, frame).scores["iou_0.3"]


def _by_task(rows: Sequence[Json], score: Callable[[Json], float]) -> dict[str, float]:
    means = aggregate({task: [score(row) for row in rows if row["task"] == task] for task in TASKS})
    return means["tasks"] | {_MEAN: means["mean_over_tasks"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("evaluation", help="the --out folder of eval.py --bench=uhr_micro --agent=search --sam=none")
    parser.add_argument("--draws", type=positive, default=200)
    flags = parser.parse_args()
    with as_command():
        run = Evaluation.read(flags.evaluation)
        rows, settings = list(run.rows.values()), run.results["settings"]["benchmark"]
        # The other agents' prompts quote the question, so each has been put to only one picture.
        require(settings.get("agent") == "search", f"{flags.evaluation} is not an evaluation of --agent=search.")
        require(not settings["sam"], f"{flags.evaluation} has SAM's masks, which these would lack. Use --sam=none.")
        reply, real = _shuffler(rows), _by_task(rows, lambda row: row["score"])
        draws = [_by_task(rows, lambda row: _score(row, settings, reply)) for _ in range(flags.draws)]
        lines = []
        for task, score in real.items():
            own = [draw[task] for draw in draws]
            figures = score, statistics.fmean(own), *np.percentile(own, [2.5, 97.5])
            lines.append([task, *(f"{100 * figure:.1f}" for figure in figures)])
        columns = ["task", "score", "shuffled", "2.5th percentile", "97.5th"]
        terminal.show(terminal.Table(f"{run.results['title']}, {flags.draws} draws", columns, lines))


if __name__ == "__main__":
    main()
