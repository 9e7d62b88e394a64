"""OddGridBench for the evaluation runner."""

import functools
import json
import statistics
from collections.abc import Sequence

from oddgrid.bench import diagnosis, prompts, replies
from oddgrid.bench.builder import Grids, load_split
from oddgrid.bench.published import PUBLISHED
from oddgrid.bench.records import GROUPS, Record
from oddgrid.bench.sources import Released, Source, split_name
from oddgrid.bench.task import OddGridEnv, as_example
from oddgrid.envs import Example, Group
from oddgrid.evaluation import endings
from oddgrid.evaluation.benchmark import Benchmark, collect_predictions, even_sample
from oddgrid.io.errors import UserError, require, unknown
from oddgrid.io.files import Json
from oddgrid.io.paths import PathLike
from oddgrid.io.records import read_records
from oddgrid.io.terminal import Table
from oddgrid.report.page import Section
from oddgrid.report.statistics import Estimate, mean
from oddgrid.rollout import Model

_MAX_TOKENS = 1024


class OddGridBenchmark(Benchmark):
    def __init__(
        self,
        source: Source,
        split: str = "test",
        *,
        groups: Sequence[str] = (),
        limit: int | None = None,
        seed: int = 0,
        prompt: str = "strict",
        data_dir: str | None = None,
    ) -> None:
        self._source, self._split, self._data_dir = source, split_name(split), data_dir
        self._groups, self._limit, self._seed = [group.lower() for group in groups], limit, seed
        self._template = prompts.template(prompt)
        for group in set(self._groups) - set(GROUPS):
            raise unknown("group", group, GROUPS)
        source.check(self._split)
        self.env = OddGridEnv(max_tokens=_MAX_TOKENS)
        self.title = f"OddGridBench, {self._split} split of {source.describe(self._split)}"
        self.settings = {
            "name": "oddgrid",
            "split": self._split,
            "data": source.identity(self._split),
            "groups": self._groups,
            "limit": limit,
            "seed": seed,
            "prompt": self._template,
            "max_tokens": _MAX_TOKENS,
        }

    @functools.cached_property
    def _grids(self) -> Grids:
        source, split = self._source, self._split
        if isinstance(source, Released):  # Read once and in order, so a prepared copy would gain nothing.
            return Grids(source.records(split), functools.partial(source.image, split))
        return load_split(source, split, self._data_dir)

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {record.id: index for index, record in enumerate(self._grids.records)}

    def _record(self, id: str) -> Record:
        return self._grids.records[self._places[id]]

    @functools.cached_property
    def ids(self) -> Sequence[str]:  # type: ignore[override]
        wanted = [record for record in self._grids.records if not self._groups or record.group in self._groups]
        require(wanted, f"The data has no samples in {', '.join(self._groups)}.")
        return [record.id for record in even_sample(wanted, lambda record: record.group, self._limit, self._seed)]

    def image_digests(self) -> dict[str, list[str]]:
        digests = self._source.image_digests(self._split)
        return {id: [digests[self._places[id]]] for id in self.ids} if digests else {}

    def example(self, id: str) -> Example:
        return as_example(self._record(id), self._template, functools.partial(self._grids.image, self._places[id]))

    def score(self, graded: Group) -> Json:
        record: Record = graded.example.answer
        reply = replies.as_for_a_grid(graded.outcomes[0].response or "", record)
        return {
            "score": graded.accuracies.item(),
            "group": record.group,
            "parsed": replies.stated_answer(reply),
            "record": record.to_released(),
        }

    def summarise(self, rows: Sequence[Json]) -> Json:
        scores = {group: [row["score"] for row in rows if row["group"] == group] for group in GROUPS}
        estimates = {group: mean(own) for group, own in scores.items() if own}
        overall, *interval = mean([row["score"] for row in rows])
        return {
            "overall": overall,
            "interval": interval,
            "groups": {
                group: {"count": len(scores[group]), "score": score, "interval": [low, high]}
                | endings.count([row for row in rows if row["group"] == group])
                for group, (score, low, high) in estimates.items()
            },
            "unparsed": statistics.fmean(row["parsed"] is None and not row.get("error") for row in rows),
            "thresholds": diagnosis.thresholds(self._answers(rows)),
        }

    def _answers(self, rows: Sequence[Json]) -> list[diagnosis.Answered]:
        return [diagnosis.Answered.of(row, self._record(row["id"])) for row in rows]

    def tables(self, results: Json) -> list[Table]:
        columns = results["groups"] | {"total": results | {"score": results["overall"]}}
        rows = [
            ["accuracy (%)", *(f"{100 * column['score']:.2f}" for column in columns.values())],
            ["95% interval", *(Estimate(column["score"], *column["interval"]).span() for column in columns.values())],
            ["images", *(str(column["count"]) for column in columns.values())],
            *map(list, zip(endings.COLUMNS, *map(endings.cells, columns.values()), strict=True)),
        ]
        notes = [f"{results['unparsed']:.1%} of the replies did not give exactly one boxed answer."]
        if self._split == "test" and isinstance(self._source, Released) and self._source.is_released_test():
            for name, scores in PUBLISHED.items():
                known = dict(zip([*GROUPS, "total"], scores, strict=True))
                rows.append([f"{name} (published)", *(f"{known[key]:.2f}" if known[key] else "" for key in columns)])
            notes.append(
                "Published rows are the paper's, for all 1,400 images and its own prompt. They were not measured here."
            )
            if self._template != prompts.WORDINGS["strict"]:
                notes.append("That prompt asks for the result alone. Of our wordings, --prompt=strict does the same.")
        return [Table(self.title, ["", *columns], rows, notes)]

    def sections(self, rows: Sequence[Json], model: Model | None) -> list[Section]:
        return diagnosis.sections(self._answers(rows), lambda record: self._grids.image(self._places[record.id]))

    def read_predictions(self, path: PathLike) -> dict[str, str | None]:
        records = read_records(path)
        predictions = collect_predictions(records, self._places, ["id"], ["response", "predict_answer"])
        for id, (place, stored) in zip(predictions, records, strict=True):
            # Different datasets use the same ids, but the official form repeats each grid's labels.
            try:
                theirs, ours = Record.from_released(stored, place), self._record(id)
            except UserError:
                continue
            require(
                (theirs.grid, theirs.answer) == (ours.grid, ours.answer),
                f"{place}: {id!r} has another grid_size or answer in this data. Check --data, --dataset and --split.",
            )
        return predictions

    def exports(self, rows: Sequence[Json], results: Json) -> dict[str, str]:
        official = []
        for row in rows:
            text = row["response"] or ""
            extracted = replies.extracted_answer(replies.as_for_a_grid(text, self._record(row["id"])))
            official.append(row["record"] | {"predict_answer": text, "extract_answer": extracted})
        return {"official_predictions.json": json.dumps(official, indent=1) + "\n"}
