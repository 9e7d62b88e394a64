"""A folder in UHR-Micro's layout, and an agent, as a training task."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from map_agent.agent import Situation, read_contract
from map_agent.agent.search.sweep import SweepSettings
from map_agent.agent.zoom import LAST_TURN, ZoomSettings, ZoomState
from map_agent.building import roofs
from map_agent.building.scene_labels import read_labels
from map_agent.imagery import Rect, views
from map_agent.imagery.ground import Length
from map_agent.questions import tasks as task_table
from map_agent.questions.dataset import HUB_DATASET, Dataset, Question, has_split, read_dataset
from map_agent.questions.packed import LAYOUT
from map_agent.questions.parser import parse_truth_boxes
from map_agent.questions.protocols import Frame
from map_agent.training import hints
from map_agent.training.demonstrations import answer_on, demonstrate
from map_agent.training.pictures import Pictures
from map_agent.training.rewards import zoom_reward
from map_agent.training.sweep import SweepEnv
from map_agent.uhr_micro import diagnosis
from map_agent.uhr_micro.agents import Agent
from map_agent.uhr_micro.env import Labelled, UhrMicroEnv
from oddgrid.envs import Example, Hint, TaskData
from oddgrid.evaluation.benchmark import even_sample
from oddgrid.io import hub, terminal
from oddgrid.io.contents import file_digests
from oddgrid.io.errors import require, unknown
from oddgrid.io.files import Json
from oddgrid.io.paths import PathLike
from oddgrid.rollout import Call, Episode, Outcome

_AGENTS = ("zoom", "direct", "search")


class ZoomTask(UhrMicroEnv):
    """Trains an agent on questions in UHR-Micro's layout. The arguments are the keys of `config.task`."""

    def __init__(
        self,
        *,
        data: str = "",
        agent: str = "zoom",
        zoom: Mapping[str, Any] | None = None,
        zoom_weight: float = 0.5,
        sweep: Mapping[str, Any] | None = None,
        objects: str = "",
        tiles: int = 4096,
        hint: str = "auto",
        tasks: str = "",
        max_boxes: int = 0,
        validation_limit: int = 256,
        bands: str = "",
        seed: int = 0,
    ) -> None:
        require(data, "Give the data with --config.task.data: a folder from `map-agent build`, hub, or roofs.")
        if agent not in _AGENTS:
            raise unknown("task.agent", agent, _AGENTS)
        require(
            min(zoom_weight, max_boxes, validation_limit, seed) >= 0,
            "task.zoom_weight, task.max_boxes, task.validation_limit and task.seed cannot be negative.",
        )
        require(tiles >= 2, f"task.tiles must be at least 2, not {tiles}.")
        if hint not in hints.KINDS:
            raise unknown("task.hint", hint, hints.KINDS)
        chosen = bands.replace(",", " ").split()
        require(
            len(chosen) in (0, 1, 3) and all(map(str.isdecimal, chosen)),
            "task.bands must be one number, or three as in 3,2,1.",
        )
        settings = ZoomSettings(**zoom or {}) if agent == "zoom" else None
        swept = SweepSettings(**{"tile_answer": "boxes", **(sweep or {})}) if agent == "search" else None
        require(not swept or swept.tile_answer != "auto", "task.sweep.tile_answer must be boxes or count.")
        scale = swept and (swept.object_size or swept.resolution)
        require(not scale or Length.read(scale).unit == "px", "In training, a tile's scale is in pixels, as in 80px.")
        # Among an agent's own crops, one more would change which image is the newest, and their numbers.
        takes_crops = bool(swept or (settings and settings.zooms))
        require(not (takes_crops and "crop" in hint), f"task.hint={hint} is for a model that answers in one call.")
        super().__init__(
            Agent(agent, zoom=settings, sweep=swept), lambda question, view: self._pictures.draw(question, view)
        )
        self.bands, self._tasks = list(map(int, chosen)), task_table.select(tasks.replace(",", " ").split())
        self._data, self._zoom_weight, self._limit, self._seed = data, zoom_weight, validation_limit, seed
        self._max_boxes = max_boxes or math.inf
        self._objects, self._tiles = [name.strip().lower() for name in objects.split(",") if name.strip()], tiles
        self._hint = hint if hint != "auto" else "place" if takes_crops else "crop"
        self._sweep: SweepEnv | None = None  # For the search, whose examples are tiles and not questions.

    @staticmethod
    def most_turns(keys: Json) -> int:
        return ZoomSettings(**keys.get("zoom", {})).zooms + 1 if keys.get("agent", "zoom") == "zoom" else 1

    def folder(self) -> PathLike:
        """Draws or fetches the data, if that has not been done."""
        if self._data == "roofs":
            return roofs.cached(self._seed)
        return hub.download_dataset(HUB_DATASET, LAYOUT) if self._data == "hub" else self._data

    def load(self) -> TaskData:
        folder = self.folder()
        split = next((name for name in ("Train", "Development") if has_split(folder, name)), None)
        require(
            split and has_split(folder, "Validation"),
            f"{folder} needs a Train or a Development split, and a Validation split; a Test split is never trained on. "
            "Build it with --splits=Train=0.8,Validation=0.2.",
        )
        train, validation = read_dataset(folder, str(split)), read_dataset(folder, "Validation")
        self._pictures = Pictures(Path(train.root), self.bands)
        if self.agent.sweep:
            self._sweep = SweepEnv(self.agent.sweep, self._pictures)
            return self._tile_data(self._sweep, train, validation)
        taught, checked = self._examples(train, None), self._examples(validation, self._limit or None)
        if len(taught) < len(train.questions):
            terminal.say(f"Training on {len(taught):,} of the {split} split's {len(train.questions):,} questions.")
        return TaskData(
            _with_difficulties(taught),
            checked,
            f"{len(checked)} questions of the Validation split. {validation.description}",
            [(one.answer.question.image, one.answer.question.image_sha256) for one in [*taught, *checked]],
            texts=[LAST_TURN, *(reply for example in taught for reply in example.answer.replies)],
        )

    def episode(self, example: Example) -> Episode:
        return self._sweep.episode(example) if self._sweep else super().episode(example)

    def accuracy(self, example: Example, outcome: Outcome) -> float:
        return self._sweep.accuracy(example, outcome) if self._sweep else super().accuracy(example, outcome)

    def demonstration(self, example: Example) -> Sequence[str]:
        return [example.target] if self._sweep else example.answer.replies

    def hint(self, example: Example) -> Hint:
        if self._sweep:
            return self._sweep.hint(example)
        question, frame, targets, _ = example.answer
        return hints.hint(self._hint, targets, frame.size, functools.partial(self._pictures.draw, question))

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, list[float]]:
        if self._sweep:
            return self._sweep.rewards(example, outcomes)
        answers = [self.accuracy(example, outcome) for outcome in outcomes]
        if not (self.agent.zoom and self._zoom_weight):
            return {"answer": answers}
        zooms = [zoom_reward(outcome.state, example.answer.targets) for outcome in outcomes]
        overall = [answer + self._zoom_weight * zoom for answer, zoom in zip(answers, zooms, strict=True)]
        return {"overall": overall, "answer": answers, "zoom": zooms}

    def metrics(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, float | None]:
        if self._sweep:
            return self._sweep.metrics(example, outcomes)
        targets = example.answer.targets
        crops = [view for one in outcomes if isinstance(one.state, ZoomState) for view in one.state.views[1:]]
        held = [diagnosis.holds_target(crop, targets) for crop in crops]
        return {"zooms": len(crops) / len(outcomes), "on_target": statistics.fmean(held) if held and targets else None}

    def _tile_data(self, sweep: SweepEnv, train: Dataset, validation: Dataset) -> TaskData:
        root, scenes = train.root, [read_labels(one.root, one.split) for one in (train, validation)]
        require(
            not any(scene.is_drawn for scene in scenes[0]),
            f"{root} holds only windows around objects, and so no empty tiles. Build it without --window.",
        )
        known = sorted({name for scene in scenes[0] for name in scene.objects})
        for name in set(self._objects) - set(known):
            raise unknown("class in task.objects", name, known)
        taught, checked = (
            sweep.examples(root, split, own, self._objects or known, count, self._max_boxes, self._seed)
            for split, own, count in zip(
                (train.split, validation.split), scenes, (self._tiles, self._limit or self._tiles), strict=True
            )
        )
        empty = sum(one.group == "empty" for one in taught)
        terminal.say(f"Training on {len(taught):,} tiles of {len(scenes[0]):,} scenes. {empty:,} are empty.")
        return TaskData(taught, checked, f"{len(checked)} tiles of the Validation split. {validation.description}")

    def _examples(self, dataset: Dataset, limit: int | None) -> list[Example]:
        asked = [question for question in dataset.questions if question.task in self._tasks]
        wanted = [question for question in asked if _boxes(question) <= self._max_boxes]
        require(
            wanted,
            f"The {dataset.split} split of {dataset.root} has no questions that task.tasks and task.max_boxes allow.",
        )
        if left_out := len(asked) - len(wanted):
            terminal.say(f"{left_out} questions of the {dataset.split} split are left out by task.max_boxes.")
        chosen = even_sample(wanted, lambda question: question.task, limit, self._seed)
        for question in {question.image: question for question in chosen}.values():
            self._pictures.open(question)
        return list(map(self._example, chosen, file_digests([Path(dataset.root, one.image) for one in chosen])))

    def _example(self, question: Question, image_digest: str) -> Example:
        assert question.size is not None
        frame, targets = Frame(question.size), _places(question)
        state, step = self.agent.start(question.text, task_table.TASKS[question.task], frame)
        call = step(state, ())[1][0]
        assert isinstance(call, Call)
        if isinstance(state, ZoomState):
            replies = demonstrate(state, question, targets)
        else:
            replies = [answer_on(views.overview(question.size or (1, 1)), question)]
        return Example(
            question.id,
            call.prompt,
            tuple(functools.partial(self._pictures.draw, question, view) for view in call.views),
            tuple(view.canvas for view in call.views),
            "\n".join(replies),
            Labelled(question, frame, targets, replies),
            group=question.task.partition("/")[2],
            image_digests=(image_digest,),
        )


def _boxes(question: Question) -> int:
    is_list = task_table.TASKS[question.task] is task_table.Kind.BOXES
    return len(parse_truth_boxes(question.answer) or ()) if is_list else 0


def _places(question: Question) -> Sequence[Rect]:
    """What a zoom should show: the regions that the question gives, or else the objects that it is about."""
    contract = read_contract(
        question.text, question.size or (1, 1), task_table.ANSWER_TYPES[task_table.TASKS[question.task]]
    )
    is_regional = contract.situation in (Situation.REGION, Situation.DIFFERENCE)
    return contract.given if is_regional and contract.given else diagnosis.targets_of(question)


def _with_difficulties(examples: Sequence[Example]) -> list[Example]:
    """The smaller the targets' share of the image, the harder. A question that gives no targets is of middling size."""
    shares = {
        example.id: statistics.median(target.area for target in targets) / math.prod(example.answer.question.size)
        for example in examples
        if (targets := example.answer.targets)
    }
    middling = statistics.median(shares.values() or [0])
    return [dataclasses.replace(example, difficulty=-shares.get(example.id, middling)) for example in examples]
