"""A benchmark of a user's own, which needs three members and gets the rest from here."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Protocol

from oddgrid.evaluation import endings
from oddgrid.evaluation.benchmark import Benchmark, collect_predictions, even_sample
from oddgrid.io import registry, sources
from oddgrid.io.contents import CONTENTS
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.paths import PathLike, digest
from oddgrid.io.records import read_records
from oddgrid.io.terminal import Table
from oddgrid.report.page import Card, Gallery, Section
from oddgrid.report.statistics import Estimate, mean
from oddgrid.rollout import Episode, Model, Outcome

_NEEDED = ("ids", "episode", "score")
_FULL = ("title", "settings", "ids", "episodes", "score", "summarise", "tables", "sections", "exports")


class SimpleBenchmark(Protocol):
    """The least that a benchmark needs. It may also have a `title`, and `settings` that tell its versions apart."""

    @property
    def ids(self) -> Sequence[str]: ...

    def episode(self, id: str) -> Episode:
        """The sample's episode. For a single model call, return `one_question(id, prompt, images)`."""

    def score(self, id: str, response: str) -> float:
        """From 0 to 1."""


def as_benchmark(given: Any, *, limit: int | None = None, seed: int = 0) -> Benchmark:
    """A `Benchmark` as it is, or a `SimpleBenchmark` made into one."""

    def lacks(names: Sequence[str]) -> list[str]:  # Without running a property, which may be slow.
        return [name for name in names if not hasattr(type(given), name) and not hasattr(given, name)]

    if not lacks(_FULL) or (lacks(["episode"]) and not lacks(["episodes"])):
        require(not lacks(_FULL), f"{type(given).__name__} lacks {', '.join(lacks(_FULL))} to be a full Benchmark.")
        return given
    require(
        not lacks(_NEEDED),
        f"{type(given).__name__} is not a benchmark: it lacks {', '.join(lacks(_NEEDED))}. One needs ids, episode(id) "
        "and score(id, response).",
    )
    return _Completed(given, limit, seed)


class _Completed:
    def __init__(self, simple: SimpleBenchmark, limit: int | None, seed: int) -> None:
        self._simple, self._own = simple, {str(id): id for id in simple.ids}
        self.title = str(getattr(simple, "title", type(simple).__name__))
        require(
            0 < len(self._own) == len(simple.ids), f"{self.title} needs at least one id, and its ids must all differ."
        )
        self.ids = even_sample(list(self._own), lambda _: "", limit, seed)
        own = {"source": registry.source_digest([type(simple)]), **getattr(simple, "settings", {})}
        self.settings = {"name": self.title, "data": digest(list(self._own)), "limit": limit, "seed": seed, **own}
        self.settings[CONTENTS] = sources.digests(sources.place_of(type(simple)))

    def episodes(self, batches: Iterable[Sequence[str]]) -> Iterator[Iterable[Episode]]:
        def episode(id: str) -> Episode:
            made = self._simple.episode(self._own[id])
            require(isinstance(made, Episode), f"{self.title}.episode gave {type(made).__name__}, and not an Episode.")
            return replace(made, id=id)

        yield (episode(id) for batch in batches for id in batch)

    def score(self, outcome: Outcome) -> Json:
        score = 0 if outcome.response is None else self._simple.score(self._own[outcome.id], outcome.response)
        score = score.item() if hasattr(score, "item") else score
        require(
            isinstance(score, Real) and 0 <= float(score) <= 1,
            f"{self.title}.score gave {score!r:.60} for {outcome.id!r}, and not a number from 0 to 1.",
        )
        return {"score": float(score)}

    def summarise(self, rows: Sequence[Json]) -> Json:
        overall, *interval = mean([row["score"] for row in rows])
        calls = statistics.fmean(len(row.get("trace", ())) for row in rows)
        return {"overall": overall, "interval": interval, "calls": calls, "groups": {}}

    def tables(self, results: Json) -> list[Table]:
        score = Estimate(results["overall"], *results["interval"])
        name = results["settings"].get("model", {}).get("name", "predictions")
        row = [name, str(results["count"]), f"{100 * score.value:.1f}", score.span(), *endings.cells(results)]
        return [Table(self.title, ["", "samples", "score (%)", "95% interval", *endings.COLUMNS], [row])]

    def sections(self, rows: Sequence[Json], model: Model | None) -> list[Section]:
        facts = ({"reply": row["response"], "score": f"{row['score']:.2f}", "error": row.get("error")} for row in rows)
        return [Gallery("Replies", [Card(row["id"], {}, own) for row, own in zip(rows, facts, strict=True)])]

    def read_predictions(self, path: PathLike) -> dict[str, str | None]:
        return collect_predictions(read_records(path), self._own, ["id"], ["response"])

    def exports(self, rows: Sequence[Json], results: Json) -> Mapping[str, str]:
        return {}
