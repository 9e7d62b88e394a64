"""The ceiling of each agent: its score with a scripted model that replays the true labels. It is no model's score.

    python benchmarks/label_replay.py DOTA_IMAGES:DOTA_LABELS AIRBUS_IMAGES:AIRBUS_LABELS [--pixels=N] [--jitter=PX]

Each class of each scene is counted and detected, and scored by UHR-Micro's rules. The scripted model takes pictures
of up to `--pixels`, and makes out every object that is then 8 pixels long. It lists them all, however many they are,
and proposes MAP's views where they lie thickest. The last rows give the sweep's own boxes to sahi's merging.
"""

import argparse
import collections
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import shapely
from sahi.postprocess.combine import GreedyNMMPostprocess, NMSPostprocess
from sahi.prediction import ObjectPrediction

from map_agent.agent.search import sweep
from map_agent.agent.search.merging import merge
from map_agent.asking.coverage import Coverage
from map_agent.building.labels import read_scenes
from map_agent.imagery import Rect, View
from map_agent.imagery.geometry import Shape, Size
from map_agent.questions.protocols import Frame
from map_agent.questions.scoring import judge
from map_agent.questions.tasks import TASKS
from map_agent.uhr_micro.agents import PIXEL_LIMITS, Agent
from oddgrid.io import terminal
from oddgrid.rollout import Call

_LEGIBLE = 8
_QUESTIONS = {"Count/GlobalCount": "How many {} are there?", "Grounding/GlobalDetection": "Find all {}."}


class _Replayer:
    def __init__(self, truth: Sequence[Rect], size: Size, is_count: bool, flags: argparse.Namespace) -> None:
        self._truth, self._size, self._is_count, self._flags = truth, size, is_count, flags
        self._known: set[Rect] = set()
        self._random = np.random.default_rng(0)

    def input_pixels(self, size: Size) -> int:
        return min(math.prod(size), self._flags.pixels)

    def reply(self, call: Call) -> str:
        view = call.views[0]
        if call.purpose == "propose":
            return json.dumps(self._thickest(view, int(re.findall(r"(\d+) points", str(call.prompt))[0])))
        if call.purpose == "audit":
            return '{"decision": "stop"}'
        scale = math.sqrt(self.input_pixels(view.canvas) / view.frame.area)
        seen = {
            box for box in self._truth if box.clip(view.frame).area and max(box.width, box.height) * scale >= _LEGIBLE
        }
        self._known |= seen
        seen = self._known if call.purpose == "compose" else seen  # It pools its evidence without a mistake.
        if self._is_count and call.purpose != "boxes":
            return str(len(seen))
        jitter = self._random.uniform(-1, 1, (len(seen), 4)) * self._flags.jitter / scale
        moved = [Rect(*box).clip(view.footprint(self._size)) for box in np.reshape(sorted(seen), (-1, 4)) + jitter]
        return json.dumps([np.round(view.to_units(box), 3).tolist() for box in moved if box.area > 0.1])

    def _thickest(self, view: View, count: int) -> list[Shape]:
        left, points = np.array([box.centre for box in self._truth]), list[Shape]()
        while len(left) and len(points) < count:
            near = np.abs(left[:, None] - left).max(axis=2) < 480
            points.append(view.to_units(left[best := near.sum(axis=1).argmax()].tolist()))
            left = left[~near[best]]
        return points


def _by_sahi(found: Mapping[Rect, Sequence[Shape]], name: str) -> list[Shape]:
    """With the default of its sliced prediction, or with its plain suppression."""
    boxes = [ObjectPrediction(list(box), 0, "it", score=1.0) for own in found.values() for box in own]
    merging = GreedyNMMPostprocess(0.5, "IOS") if name == "sahi" else NMSPostprocess(0.5, "IOU")
    return [tuple(one.bbox.to_xyxy()) for one in merging(boxes)] if boxes else []


def _play(agent: str, task: str, size: Size, model: _Replayer) -> tuple[str, list[Call]]:
    state, step = Agent(agent).start(_QUESTIONS[task].format("things"), TASKS[task], Frame(size))
    made, (state, wanted) = list[Call](), step(state, ())
    while not isinstance(wanted, str):
        calls = [call for call in wanted if isinstance(call, Call)]
        made += calls
        state, wanted = step(state, tuple(map(model.reply, calls)))
    return wanted, made


def _results(
    name: str, truths: Sequence[tuple[Size, list[Rect]]], flags: argparse.Namespace
) -> Iterator[tuple[str, float]]:
    merging = (lambda found, _: _by_sahi(found, name)) if name.startswith("sahi") else merge
    for (size, truth), task in itertools.product(truths, _QUESTIONS):
        model = _Replayer(truth, size, is_count := task.startswith("Count"), flags)
        with mock.patch.object(sweep, "merge", merging):
            reply, calls = _play(name if name in PIXEL_LIMITS else "search", task, size, model)
        answer = str(len(truth)) if is_count else json.dumps(truth)
        verdict = judge(task, answer, reply, Frame(size))
        shown = [view for call in calls for view in call.views]
        yield "counting" if is_count else "detection", 100 * verdict.scores["iou_0.3"]
        yield from [("exact counts", 100 * (verdict.parsed == len(truth)))] if is_count else []
        yield "calls", len(calls)
        yield "seen closely", 100 * Coverage.of(shown, shapely.box(0, 0, *size), model.input_pixels).share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sets", nargs="+", metavar="IMAGES:LABELS")
    parser.add_argument("--pixels", type=int, default=1024**2)
    parser.add_argument("--jitter", type=float, default=0, help="the most that an edge is off, in the model's pixels")
    flags, columns = parser.parse_args(), ["counting", "exact counts", "detection", "calls", "seen closely"]
    for given in flags.sets:
        images, labels = map(Path, given.split(":"))
        scenes, rows = read_scenes(images, labels), []
        truths = [
            (one.size, [own.box for own in kind if own.box.area]) for one in scenes for kind in one.classes.values()
        ]
        for name in ("direct", "map", "search", "sahi", "sahi, suppression"):
            results = collections.defaultdict(list)
            for column, value in _results(name, truths, flags):
                results[column].append(value)
            rows.append([name, *(f"{np.mean(results[column]):.1f}" for column in columns)])
        title = f"Ceilings on {given}: {len(truths)} classes of {len(scenes)} scenes"
        terminal.show(terminal.Table(title, ["agent", *columns], rows))


if __name__ == "__main__":
    main()
