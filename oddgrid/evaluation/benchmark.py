"""A benchmark: the examples of an `Env` that are evaluated, and how their results are shown."""

import abc
import collections
import itertools
import json
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from oddgrid.envs import Env, Example, Group
from oddgrid.evaluation import endings
from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.io.paths import PathLike
from oddgrid.io.records import read_records
from oddgrid.io.terminal import Table
from oddgrid.report.page import Card, Gallery, Section, thumbnails
from oddgrid.report.statistics import Estimate, mean
from oddgrid.rollout import Sampling
from oddgrid.rollout.models import Model
from oddgrid.vlm.messages import transcript

Item = TypeVar("Item")

_PICTURED = 60


class Benchmark(abc.ABC):
    """Its `env` asks and grades. The rest has defaults, which a subclass may replace with its own tables and files."""

    env: Env
    title: str  # Names the benchmark and says what data this is.
    settings: Json  # Everything that decides its prompts and scores.
    ids: Sequence[str]  # The samples to evaluate, in the order to ask them.

    @abc.abstractmethod
    def example(self, id: str) -> Example:
        """Consecutive samples whose examples have one id share the pass over their prompt."""

    def sampling(self, id: str) -> Sampling | None:
        """None is greedy."""
        return None

    def parts(self, ids: Sequence[str]) -> Iterator[Sequence[str]]:
        """The samples in parts, each of which is finished before the next begins. One part is fastest."""
        yield ids

    def image_digests(self) -> Mapping[str, Sequence[str]]:
        """A stored reply to other pixels is not reused."""
        return {id: own for id in self.ids if (own := self.example(id).image_digests)}

    def score(self, graded: Group) -> Json:
        """The row of a group of one outcome: `score`, from 0 to 1, and any further details."""
        parts = {name: part.item() for name, part in graded.parts.items()}
        details = {"reward": graded.rewards.item(), "parts": parts, "metrics": dict(graded.metrics)}
        return {"score": graded.accuracies.item(), **details}

    def summarise(self, rows: Sequence[Json]) -> Json:
        """`overall`, and the scores of its groups."""

        def figures(own: Sequence[Json]) -> Json:
            score, *interval = mean([row["score"] for row in own])
            reward = statistics.fmean(row["reward"] if "reward" in row else row["score"] for row in own)
            return {"count": len(own), "score": score, "interval": interval, "reward": reward, **endings.count(own)}

        groups = collections.defaultdict(list)
        for row in rows:
            example = self.example(row["id"])
            for label in {example.source, example.group} - {""}:
                groups[label].append(row)
        total, calls = figures(rows), statistics.fmean(len(row.get("trace", ())) for row in rows)
        by_group = {label: figures(own) for label, own in sorted(groups.items())}
        return {"overall": total.pop("score"), **total, "calls": calls, "groups": by_group}

    def tables(self, results: Json) -> Sequence[Table]:
        name, rows = results["settings"].get("model", {}).get("name", "predictions"), []
        for label, own in [*results["groups"].items(), (name, results | {"score": results["overall"]})]:
            score = Estimate(own["score"], *own["interval"])
            figures = str(own["count"]), f"{100 * score.value:.1f}", score.span(), f"{own['reward']:.3f}"
            rows.append([label, *figures, *endings.cells(own)])
        return [Table(self.title, ["", "samples", "score (%)", "95% interval", "reward", *endings.COLUMNS], rows)]

    def sections(self, rows: Sequence[Json], model: Model | None) -> Sequence[Section]:
        """What the report shows below the tables. There is no model if the replies were made elsewhere."""
        pictured, cards = {row["id"] for row in even_sample(rows, lambda _: "", _PICTURED, 0)}, []
        for row in rows:
            example = self.example(row["id"])
            facts = {
                "prompt": _last_prompt(row) or transcript(example.prompt) or None,
                "target": example.target or None,
                "reply": row["response"],
                "score": f"{row['score']:.2f}",
                "error": row.get("error"),
            }
            cards.append(Card(row["id"], {}, facts, thumbnails(example.images, 320) if row["id"] in pictured else ()))
        return [Gallery("Replies", cards)]

    def read_predictions(self, path: PathLike) -> dict[str, str | None]:
        """Replies made elsewhere, by id."""
        return collect_predictions(read_records(path), self.known_ids, ["id"], ["response"])

    @property
    def known_ids(self) -> Iterable[str]:
        """Those that a file of predictions may have."""
        return self.ids

    def exports(self, rows: Sequence[Json], results: Json) -> Mapping[str, str]:
        """Further files for the evaluation folder, by name: the replies in the official form."""
        return {}


def _last_prompt(row: Json) -> str:
    """The conversation that a stored trace ends on, with what any tools said."""
    prompt = row["trace"][-1]["prompt"] if row.get("trace") else ""
    if isinstance(prompt, str):
        return prompt
    lines = []
    for message in prompt:
        parts = [message["content"]] if isinstance(message["content"], str) else message["content"]
        lines.append(f"{message['role']}: " + "".join(part if isinstance(part, str) else "<image>" for part in parts))
    return "\n".join(lines)


def even_sample(items: Sequence[Item], group: Callable[[Item], str], limit: int | None, seed: int) -> list[Item]:
    """A seeded sample that takes from the groups in turn. It keeps the items' order."""
    if limit is None:
        return list(items)
    groups = collections.defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(items)):
        groups[group(items[index])].append(index)
    in_turn = (index for turn in itertools.zip_longest(*groups.values()) for index in turn if index is not None)
    return [items[index] for index in sorted(itertools.islice(in_turn, limit))]


def collect_predictions(
    records: Sequence[tuple[str, Json]],
    known: Iterable[str],
    id_keys: Sequence[str],
    reply_keys: Sequence[str],
) -> dict[str, str | None]:
    """Checks the records of a prediction file, whose fields may go by any of the given names."""

    def field(place: str, record: Json, keys: Sequence[str]) -> object:
        lowered = {key.strip().lower(): value for key, value in record.items()}
        for key in keys:
            if key in lowered:
                return lowered[key]
        raise UserError(f"{place}: expected a field {' or '.join(keys)}; found {', '.join(record) or 'none'}.")

    known, replies = set(known), {}
    whole = {name.removesuffix(".0"): name for name in known}  # A table may save whole numbers as floats.
    for place, record in records:
        name, reply = str(field(place, record, id_keys)).strip(), field(place, record, reply_keys)
        name = name if name in known else whole.get(name.removesuffix(".0"), Path(name.replace("\\", "/")).as_posix())
        require(name in known, f"{place}: the data has no sample {name!r}. Check --data and --split.")
        require(name not in replies, f"{place}: {name!r} has a prediction already.")
        replies[name] = _reply_text(reply, place)
    return replies


def _reply_text(reply: object, place: str) -> str | None:
    """A list of one text is that text, as harnesses store it. A number or a list of boxes is taken as its JSON."""
    if isinstance(reply, list) and len(reply) == 1 and isinstance(reply[0], str):
        return reply[0]
    if reply is None or isinstance(reply, str):
        return reply
    if isinstance(reply, float) and reply.is_integer():  # A table's column of counts with a gap is saved as floats.
        reply = int(reply)
    text = json.dumps(reply)
    require(
        not set(text) - set("0123456789.e+-,[] "),
        f"{place}: the reply must be text, a number, a list of boxes, or null for a failed call; found {text[:60]}.",
    )
    return text
