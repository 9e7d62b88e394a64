"""The search's score beside what it would score blind.

    python benchmarks/shuffled_replies.py EVALUATION [--draws=200]

The search is run again with no model. Each call gets a reply that the evaluation's model gave about another scene: to
the same prompt if there is one, and at the same zoom. That keeps the search's parsing and geometry and the model's
habits, and takes away what it saw.
"""

import argparse
import collections
import functools
import math
import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from map_agent.asking.replaying import replay_folder
from map_agent.imagery import View
from map_agent.questions.metrics import GATES
from map_agent.uhr_micro import TASKS, Frame, aggregate, judge
from map_agent.uhr_micro.agents import Agent
from oddgrid.cli.command import as_command, positive
from oddgrid.evaluation.comparison import Evaluation
from oddgrid.io import terminal
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.terminal import Table
from oddgrid.rollout import Call
from oddgrid.rollout.episodes import stored_observation

Replier = Callable[[str, str, Call], Any]  # From a scene, one of its images, and a call.


def _scene(row: Json) -> str:
    return str(row["extras"].get("Scene", row["image"]))  # A built benchmark also has a ringed copy of each.


def _likenesses(call: Call) -> list[object]:
    """What another call may have in common with this one, closest first."""
    zoom, kind = round(math.log2(call.views[0].frame.area) / 2), (call.purpose, call.choices)
    return [(call.prompt, zoom), call.prompt, (kind, zoom), kind]


class _OtherScenes:
    def __init__(self, rows: Sequence[Json]) -> None:
        self._observed: dict[object, dict[tuple[str, str, Call], Any]] = collections.defaultdict(dict)
        for row in rows:
            for turn in row["trace"]:
                views, choices = tuple(map(View.from_stored, turn["views"])), tuple(turn.get("choices", ()))
                call = Call(turn["purpose"], turn["prompt"], views, turn["max_tokens"], choices)
                for key in _likenesses(call):
                    self._observed[key][_scene(row), row["image"], call] = stored_observation(turn)
        self._pool = functools.cache(self._elsewhere)

    def _elsewhere(self, scene: str, key: object) -> list[Any]:
        return [reply for (own, _, _), reply in self._observed[key].items() if own != scene]

    def replier(self, seed: int) -> Replier:
        """Like a model, it gives one reply to a call that several questions share."""
        choose = random.Random(seed).choice

        def reply(scene: str, image: str, call: Call) -> Any:
            pools = (self._pool(scene, key) for key in _likenesses(call))
            return choose(next(filter(None, pools), [() if call.choices else ""]))

        return functools.cache(reply)


def _score(agent: Agent, reply: Replier, row: Json) -> float:
    frame = Frame(tuple(row["size"]))
    state, step = agent.start(row["question"], TASKS[row["task"]], frame)
    state, wanted = step(state, ())
    while not isinstance(wanted, str):
        calls = [call for call in wanted if isinstance(call, Call)]
        state, wanted = step(state, tuple(reply(_scene(row), row["image"], call) for call in calls))
    return judge(row["task"], row["answer"], wanted, frame).scores[GATES[0]]


def _by_task(rows: Sequence[Json], score: Callable[[Json], float]) -> dict[str, float]:
    means = aggregate({task: [score(row) for row in rows if row["task"] == task] for task in TASKS})
    return means["tasks"] | {"mean over tasks": means["mean_over_tasks"]}


def beside_blind(folder: str, draws: int) -> Table:
    run = Evaluation.read(folder, whole=True)
    rows, settings = list(run.rows.values()), run.results["settings"]["benchmark"]
    # The other agents' prompts quote the question, so no other scene has been asked the like.
    require(settings.get("agent") == "search", f"{folder} is not an evaluation of --agent=search.")
    require(not settings["sam"], f"{folder} has SAM's masks, which the blind runs would lack. Use --sam=none.")
    require(replay_folder(folder).repeated == len(rows), f"{folder} has questions that failed or do not replay.")
    require(len(set(map(_scene, rows))) > 1, f"{folder} has only one scene.")
    agent, others = Agent.from_settings(settings), _OtherScenes(rows)
    blind = [_by_task(rows, functools.partial(_score, agent, others.replier(seed))) for seed in range(draws)]
    lines = []
    for task, score in _by_task(rows, lambda row: row["score"]).items():
        own = [draw[task] for draw in blind]
        figures = score, statistics.fmean(own), *np.percentile(own, [2.5, 97.5])
        lines.append([task, *(f"{100 * figure:.1f}" for figure in figures)])
    return Table(run.results["title"], ["task", "score", "blind", "low", "high"], lines, [f"95% of {draws} draws."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("evaluation", help="the --out folder of eval.py --bench=uhr_micro --agent=search --sam=none")
    parser.add_argument("--draws", type=positive, default=200)
    flags = parser.parse_args()
    with as_command():
        terminal.show(beside_blind(flags.evaluation, flags.draws))


if __name__ == "__main__":
    main()
