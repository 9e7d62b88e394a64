"""The benchmark of an `Env` of your own, or of a class with three members like examples/own_benchmark.py."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from oddgrid.envs import Env, Example
from oddgrid.envs.env import as_env, lacks, load_data
from oddgrid.evaluation.benchmark import Benchmark, even_sample
from oddgrid.io import registry, sources
from oddgrid.io.contents import CONTENTS
from oddgrid.io.errors import require, unknown
from oddgrid.io.files import Json
from oddgrid.io.paths import digest
from oddgrid.rollout import Episode, Outcome
from oddgrid.vlm.messages import transcript


class EnvBenchmark(Benchmark):
    def __init__(
        self, env: Env, examples: Sequence[Example], title: str, settings: Json, limit: int | None = None, seed: int = 0
    ) -> None:
        """`settings` has whatever decides the prompts and scores, beside `limit` and `seed`."""
        self.env, self.title, self._examples = env, title, {example.id: example for example in examples}
        require(
            0 < len(self._examples) == len(examples), f"{title} needs at least one id, and its ids must all differ."
        )
        self.ids = [one.id for one in even_sample(examples, lambda one: one.group or one.source, limit, seed)]
        self.settings = {"limit": limit, "seed": seed, **settings}

    def example(self, id: str) -> Example:
        return self._examples[id]

    @property
    def known_ids(self) -> Iterable[str]:
        return self._examples


def as_benchmark(
    given: Any, *, split: str = "test", limit: int | None = None, seed: int = 0, keys: Json | None = None
) -> Benchmark:
    """A `Benchmark` as it is, or one that is made of an `Env`'s split. The `Env` was made with `keys`."""
    if isinstance(given, Benchmark):
        return given
    name, code = type(given).__name__, sources.digests(sources.place_of(type(given)))
    if hasattr(given, "ids"):
        require(not lacks(given, "episode", "score"), f"{name} has ids, and needs episode(id) and score(id, response).")
        examples = [Example(str(id), "", (), (), "", answer=id) for id in given.ids]
        title, own = str(getattr(given, "title", name)), getattr(given, "settings", {})
        settings: Json = {"name": title, "data": digest([one.id for one in examples])}
        settings |= {"source": registry.source_digest([type(given)]), **own, CONTENTS: code}
        return EnvBenchmark(_Scoring(given, title), examples, title, settings, limit, seed)

    require(
        not lacks(given, "load"),
        f"{name} is not a benchmark. One is an Env, or has ids, episode(id) and score(id, response).",
    )
    data, split = load_data(env := as_env(given, name)), split.lower()
    splits = {"train": data.train, "validation": data.validation, "val": data.validation, "test": data.test}
    if split not in splits:
        raise unknown("split", split, splits)
    split = "validation" if split == "test" and not data.test else split
    shown = [(one.id, transcript(one.prompt), one.target, one.image_sizes) for one in splits[split]]
    settings = {"name": name, "split": split, "task": keys or {}, "data": digest([data.identity, shown])}
    title = f"{name}, {split} examples" + f": {data.description}" * split.startswith("val")
    return EnvBenchmark(env, splits[split], title, settings | {CONTENTS: code | dict(data.contents)}, limit, seed)


class _Scoring:
    """The `Env` of a class with `ids`, `episode(id)` and `score(id, response)`."""

    def __init__(self, given: Any, title: str) -> None:
        self._given, self._title = given, title

    def episode(self, example: Example) -> Episode:
        return self._given.episode(example.answer)

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, list[float]]:
        return {"score": [self._score(example, outcome.response) for outcome in outcomes]}

    def _score(self, example: Example, response: str | None) -> float:
        score = 0 if response is None else self._given.score(example.answer, response)
        score = score.item() if hasattr(score, "item") else score
        require(
            isinstance(score, Real) and 0 <= float(score) <= 1,
            f"{self._title}.score gave {score!r:.60} for {example.id!r}, and not a number from 0 to 1.",
        )
        return float(score)
