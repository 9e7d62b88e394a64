"""UHR-Micro for the evaluation runner."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from map_agent.agent import VERSION, SearchState, State, ZoomSettings, ZoomState
from map_agent.agent.search.sweep import SweepSettings
from map_agent.agent.state import MapSettings
from map_agent.agent.wording import outside_image
from map_agent.imagery import Raster, View, views
from map_agent.imagery.geometry import Shape
from map_agent.imagery.raster import Rasters
from map_agent.questions import tasks as task_table
from map_agent.questions.dataset import PROVENANCE, Dataset, Question
from map_agent.questions.masks import Mask
from map_agent.questions.metrics import GATES
from map_agent.questions.parser import parse_truth_boxes
from map_agent.questions.protocols import PROTOCOLS, Frame
from map_agent.questions.scoring import judge, judge_leniently
from map_agent.questions.tasks import TASKS, Kind
from map_agent.uhr_micro import diagnosis, official, published, summary, traces
from map_agent.uhr_micro.agents import Agent
from map_agent.uhr_micro.env import Labelled, UhrMicroEnv
from map_agent.uhr_micro.prompt import direct_frame
from map_agent.uhr_micro.sam import OFFICIAL_SAM, Sam, sam_is_installed
from oddgrid.envs import Example, Group
from oddgrid.evaluation.benchmark import Benchmark, collect_predictions, even_sample
from oddgrid.io import files, terminal
from oddgrid.io.contents import CONTENTS, file_digests
from oddgrid.io.errors import UserError, require, unknown
from oddgrid.io.files import Json
from oddgrid.io.paths import PathLike, digest
from oddgrid.io.records import read_records
from oddgrid.io.terminal import Table
from oddgrid.report.page import Section
from oddgrid.rollout import Model, Outcome

_UNKNOWN_SIZE = (1, 1)  # For a question whose image has no readable header. It fails at its first view.
_OPEN_PIXELS = 680_000_000  # The most pixels decoded at one time (2 GB). A larger scene is decoded alone.


class UhrMicroBenchmark(Benchmark):
    def __init__(
        self,
        dataset: Dataset,
        *,
        agent: str = "map",
        budget: int | None = None,
        template: str | None = None,
        tasks: Sequence[str] = (),
        limit: int | None = None,
        seed: int = 0,
        protocol: str = "base1000",
        sam: str | None = "auto",
        bands: Sequence[int] = (),
        group_by: Sequence[str] = (),
        run_id: str = "oddgrid",
        registry_id: str | None = None,
        zoom: ZoomSettings | None = None,
        swap_crops: bool = False,
        sweep: SweepSettings | None = None,
        ablation: MapSettings | None = None,
        oracle_crops: bool = False,
        blind: bool = False,
    ) -> None:
        """Selects the dataset's questions, and the agent that answers them.

        `sam` is a SAM 2 checkpoint, None to take each box as its mask, or "auto" for the official one if it loads.
        `swap_crops` is a control, in which every crop is replaced by one from another place in the image.
        `oracle_crops` is another, in which MAP's views go to the true targets. In a `blind` run, all are grey.
        """
        self._agent, self._swaps = Agent(agent, budget, template, zoom, sweep, ablation), swap_crops
        self.env = UhrMicroEnv(self._agent, self._draw, is_oracle=oracle_crops)
        self._is_oracle, self._is_blind = oracle_crops, blind
        require(not oracle_crops or agent == "map", "--oracle_crops is for --agent=map.")
        require(not swap_crops or agent != "direct", "--swap_crops needs an agent that takes crops.")
        if protocol not in PROTOCOLS:
            raise unknown("protocol", protocol, PROTOCOLS)
        require(
            agent == "direct" or protocol == "base1000",
            f"The {agent} agent supports base1000 only. For another --protocol, add --agent=direct.",
        )
        selected = task_table.select(tasks)
        wanted = [question for question in dataset.questions if question.task in selected]
        require(wanted, f"The data has no questions of {', '.join(selected)}.")
        chosen = even_sample(wanted, lambda question: question.task, limit, seed)
        self.ids = [question.id for question in sorted(chosen, key=lambda question: question.image)]
        self._questions = {question.id: question for question in dataset.questions}
        self._root, self._protocol, self._is_released = dataset.root, protocol, dataset.is_released_test
        self._group_by = [_field(name, dataset.questions) for name in group_by]
        self._run_id, self._registry_id = run_id, registry_id
        self._rasters, self._bands, self._declared = Rasters(), bands, dict[str, Frame]()
        self._asked: set[Path] = set()  # The scenes of the episodes that are running.
        self._sam = _open_sam(sam) if any(TASKS[question.task] is Kind.MASK for question in chosen) else None
        self.title = (
            f"{dataset.description}: {dataset.split} split" + ", with every crop swapped for another place" * swap_crops
        )
        self.title += ", with crops placed by the true answers (an oracle, and no score of the agent)" * oracle_crops
        self.title += ", with every picture blank" * blind
        self.settings: Json = {
            "name": "uhr_micro",
            "split": dataset.split,
            "data": digest([(q.id, q.text, q.answer, q.image, q.image_sha256) for q in dataset.questions]),
            "tasks": selected if tasks else [],
            "limit": limit,
            "seed": seed,
            **self._agent.settings,
            "protocol": protocol,
            "bands": list(bands),
            "sam": self._sam and self._sam.name,
            **({"swap_crops": True} if swap_crops else {}),
            **({"oracle_crops": True} if oracle_crops else {}),
            **({"blind": True} if blind else {}),
            CONTENTS: self._agent.contents,
        }

    def image_digests(self) -> dict[str, list[str]]:
        digests = file_digests([self._root / self._questions[id].image for id in self.ids])
        return {id: [own] for id, own in zip(self.ids, digests, strict=True)}

    def example(self, id: str) -> Example:
        question = self._questions[id]
        targets = diagnosis.targets_of(question) if self._is_oracle and question.size else ()
        return Example(id, question.text, (), (), question.answer, Labelled(question, self._frame(question), targets))

    def parts(self, ids: Sequence[str]) -> Iterator[Sequence[str]]:
        for questions in _within_memory([self._questions[id] for id in ids]):
            self._asked = {self._root / question.image for question in questions}
            self._rasters.keep(self._asked)
            yield [question.id for question in questions]

    def _frame(self, question: Question) -> Frame:
        return self._declared.get(question.id) or direct_frame(question.size or _UNKNOWN_SIZE, self._protocol)

    def _raster(self, question: Question) -> Raster:
        raster = self._rasters.open(self._root / question.image, () if question.is_drawn else self._bands)
        require(
            raster.size == question.size,
            f"{raster.path} is {raster.size} pixels, but the manifest says {question.size}.",
        )
        return raster

    def _draw(self, question: Question, view: View) -> Image.Image:
        raster = self._raster(question)
        # The direct prompt clamps such coordinates, as the official code does.
        for place in outside_image(question.text, raster.size) if self._agent.name != "direct" else ():
            raise UserError(
                f"{self._root / question.id}: {place} lies outside the image, which is {raster.size} pixels."
            )
        if self._is_blind:
            return Image.new("RGB", view.canvas, "gray")
        return raster.draw(views.elsewhere(view, raster.size) if self._swaps and view.is_crop else view)

    def _segment(self, question: Question, box: Shape) -> Mask:
        assert self._sam is not None
        self._rasters.keep([*self._asked, self._root / question.image])
        return self._sam(self._raster(question), box)

    def score(self, graded: Group) -> Json:
        """The official score again, with SAM's mask where there is one, and all its details."""
        question, outcome = graded.example.answer.question, graded.outcomes[0]
        try:
            if question.size is None and outcome.response is not None:
                self._raster(question)  # Says why the size is unknown.
            return self._row(question, outcome.response) | _agents_notes(outcome)
        except UserError as error:
            return self._row(question, None) | {"error": str(error)}

    def _row(self, question: Question, reply: str | None) -> Json:
        frame, segment = self._frame(question), functools.partial(self._segment, question) if self._sam else None
        verdict = judge(question.task, question.answer, reply, frame, segment)
        lenient = judge_leniently(verdict, question.task, question.text, question.answer, reply, frame, segment)
        truths = {"truths": len(parse_truth_boxes(question.answer) or ())} if TASKS[question.task] is Kind.BOXES else {}
        return {
            "score": verdict.scores[GATES[0]],
            "score_s_gate": verdict.scores[GATES[1]],
            "lenient_score": lenient.scores[GATES[0]],
            "task": question.task,
            "parse_status": verdict.parse_status,
            "protocol_status": verdict.protocol_status,
            "parsed": verdict.parsed,
            **verdict.details,
            **truths,
            "question": question.text,
            "answer": question.answer,
            "image": question.image,
            "size": frame.size,
            "extras": question.extras,
        }

    def summarise(self, rows: Sequence[Json]) -> Json:
        rows = [row | {"extras": self._questions[row["id"]].extras} for row in rows]
        scores = summary.summarise(rows, official_masks=self.settings["sam"] == OFFICIAL_SAM, group_by=self._group_by)
        zooming = {"zooming": diagnosis.zooming(rows)} if self._agent.name == "zoom" else {}
        return scores | {"outcomes": diagnosis.outcomes(rows)} | zooming

    def tables(self, results: Json) -> list[Table]:
        source = f"masks are from {self._sam.name}" if self._sam else "each box was taken as its mask"
        tables = summary.tables(self.title, results, f"{source}; the official ones are from {OFFICIAL_SAM}.")
        tables += [summary.zooming_table(results["zooming"])] if "zooming" in results else []
        return [*tables, published.table(results)] if self._is_released else tables

    def sections(self, rows: Sequence[Json], model: Model | None) -> list[Section]:
        def draw(id: str, view: View) -> Image.Image:
            self._rasters.keep([self._root / self._questions[id].image])
            return self._draw(self._questions[id], view)

        return [*diagnosis.sections(rows, model), traces.gallery(rows, draw)]

    def read_predictions(self, path: PathLike) -> dict[str, str | None]:
        records = read_records(path, ["qa_relpath", "id"])
        replies = collect_predictions(records, self._questions, ["qa_relpath", "id"], ["final_response", "response"])
        for id, (place, record) in zip(list(replies), records, strict=True):
            question = self._questions[id]
            if "requested_coordinate_protocol" in record and question.size:
                self._declared[id] = official.read_frame(place, record, question, question.size)
            if (status := record.get("runtime_status", "success")) != "success":
                replies[id] = "" if status == "empty_response" else None
        if self._declared:
            self.settings["protocol"] = f"as declared ({digest([vars(frame) for frame in self._declared.values()])})"
        return replies

    def exports(self, rows: Sequence[Json], results: Json) -> dict[str, str]:
        model = results["settings"].get("model", {})
        name = model.get("name", "unknown").removeprefix("openai:").rpartition("/")[2]
        registry_id = self._registry_id or official.REGISTRY_IDS.get(name.lower(), name)
        pairs = [(self._questions[row["id"]], row) for row in rows]
        predictions = [
            official.prediction_row(q, row, self._frame(q), self._run_id, model, registry_id) for q, row in pairs
        ]
        exports = {"official_predictions.jsonl": predictions}
        if self._sam:
            segmented = [(question, row) for question, row in pairs if TASKS[question.task] is Kind.MASK]
            exports["official_masks.jsonl"] = [
                official.mask_row(*pair, self._run_id, self._sam.name) for pair in segmented
            ]
        # Rows about a benchmark that was built here must not pass for rows about the released one.
        stamp = {"benchmark_manifest_sha256": None} if (self._root / PROVENANCE).exists() else {}
        return {name: files.json_lines(row | stamp for row in own) for name, own in exports.items()}


def _within_memory(questions: Sequence[Question]) -> Iterator[list[Question]]:
    """Consecutive questions whose scenes fit in memory, or in the temporary folder, together."""
    part, pixels = list[Question](), 0
    for _, group in itertools.groupby(questions, lambda question: question.image):
        own = list(group)
        scene = math.prod(own[0].size or _UNKNOWN_SIZE)
        if part and pixels + scene > _OPEN_PIXELS:
            yield part
            part, pixels = [], 0
        part += own
        pixels += scene
    yield part


def _agents_notes(outcome: Outcome) -> Json:
    """What a replay needs besides the trace, and how many replies the agent could not read."""
    notes: Json = {"agent_version": VERSION} if outcome.turns else {}
    if isinstance(outcome.state, State | SearchState | ZoomState):
        notes |= {"contract": outcome.state.contract.stored, "unreadable": outcome.state.unreadable}
    if isinstance(outcome.state, State) and outcome.state.oracle:
        notes["oracle"] = outcome.state.oracle
    if isinstance(outcome.state, SearchState) and outcome.state.query:
        notes |= {"query": outcome.state.query.describe(), "swept": outcome.state.seen}
    return notes


def _field(name: str, questions: Sequence[Question]) -> str:
    known = {key.lower(): key for key in ("task", "family", "image", *(key for q in questions for key in q.extras))}
    if name.lower() not in known:
        raise unknown("field for --group_by", name, known.values())
    return known[name.lower()]


def _open_sam(name: str | None) -> Sam | None:
    if name != "auto":
        return Sam(name) if name else None
    try:
        return Sam() if sam_is_installed() else None
    except UserError as error:
        terminal.warn(f"Segmentation scores will be approximate. {error}")
        return None
