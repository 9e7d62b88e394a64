"""What the runner asks of a benchmark."""

import collections
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.io.paths import PathLike
from oddgrid.io.terminal import Table
from oddgrid.report.page import Section
from oddgrid.rollout.episodes import Episode, Outcome
from oddgrid.rollout.models import Model

Item = TypeVar("Item")


class Benchmark(Protocol):
    """What `evaluate` needs. The constructor only checks its input; slow work waits for the first use of `ids`.

    It may also have `image_digests()`, which gives each id's list of them. A reply to other pixels is then not reused.
    """

    @property
    def title(self) -> str:
        """Names the benchmark and says what data this is."""

    @property
    def settings(self) -> Json:
        """Everything that decides its prompts and scores."""

    @property
    def ids(self) -> Sequence[str]:
        """The samples to evaluate, in the order to ask them."""

    def episodes(self, batches: Iterable[Sequence[str]]) -> Iterator[Iterable[Episode]]:
        """Yields the batches' episodes, in parts of any size. Their images must stay loadable until the next yield.

        A part is read as the model has room, and is finished before the next begins. So one lazy part is fastest.
        """

    def score(self, outcome: Outcome) -> Json:
        """A dict with `score`, from 0 to 1, and any further details. An outcome with no response scores 0."""

    def summarise(self, rows: Sequence[Json]) -> Json:
        """`overall`, and the scores of its groups."""

    def tables(self, results: Json) -> Sequence[Table]: ...

    def sections(self, rows: Sequence[Json], model: Model | None) -> Sequence[Section]:
        """What the report shows below the tables. There is no model if the replies were made elsewhere."""

    def read_predictions(self, path: PathLike) -> dict[str, str | None]:
        """Replies made elsewhere, by id."""

    def exports(self, rows: Sequence[Json], results: Json) -> Mapping[str, str]:
        """Further files for the evaluation folder, by name: the replies in the official form."""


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
