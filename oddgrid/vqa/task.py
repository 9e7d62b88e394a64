"""A user's data and reward as a training task."""

import collections
import math
import sys
from collections.abc import Mapping, Sequence

import numpy as np
import scipy.cluster.hierarchy

from oddgrid.io import terminal
from oddgrid.io.errors import UserError, require
from oddgrid.io.paths import digest
from oddgrid.reading import on_own_lines, read_options
from oddgrid.rollout import Episode, Outcome
from oddgrid.train import Example, TaskData
from oddgrid.vlm.messages import transcript
from oddgrid.vqa.columns import Columns
from oddgrid.vqa.records import Record, read_records
from oddgrid.vqa.rewards import AUTO, Rewards
from oddgrid.vqa.sources import find, find_named

_MOST_GROUPS = 30
_MOST_LISTED_ANSWERS = 64


class VqaTask:
    """The keywords are the keys of `config.task`."""

    def __init__(
        self,
        *,
        train: str = "",
        validation: str = "",
        reward: str = AUTO,
        columns: Mapping[str, str] | None = None,
        template: str = "",
        system: str = "",
        image_root: str = "",
        validation_share: float = 0.1,
        validation_limit: int = 256,
        split_by: str = "",
        group_by: str = "",
        difficulty: str = "",
        seed: int = 0,
    ) -> None:
        require(train, "Give the data with --config.task.train=DATA: a file, a folder or a hub name.")
        require(0 < validation_share < 1, f"task.validation_share must lie between 0 and 1, not {validation_share}.")
        require(min(validation_limit, seed) >= 0, "task.validation_limit and task.seed cannot be negative.")
        self._columns = Columns(**(columns or {}), template=template, system=system, image_root=image_root)
        self._rewards, self._share, self._limit, self._seed = Rewards(reward), validation_share, validation_limit, seed
        self._split_by, self._group_by, self._difficulty = split_by, group_by, difficulty
        self._train, self._validation = train, validation
        self._answers: list[str] = []

    def load(self) -> TaskData:
        train = read_records(taught := find(self._train, "train"), self._columns)
        source = find(self._validation, "validation") if self._validation else find_named(self._train, "validation")
        if source and not source.is_same(taught):
            validation, origin = read_records(source, self._columns), f"of {source.title}"
            known = set(map(_identity, train))
            if repeated := sum(_identity(record) in known for record in validation):
                terminal.warn(f"{repeated:,} of the {len(validation):,} records {origin} are also trained on.")
        else:
            (train, validation), origin = self._hold_out(train), f"held out of {self._train}"
        order = np.random.default_rng(self._seed).permutation(len(validation))[: self._limit or None]
        validation = [validation[index] for index in sorted(order)]
        self._answers = list(dict.fromkeys(record.target for record in train))
        examples = [[self._example(record) for record in records] for records in (train, validation)]
        require(
            len({example.group for example in examples[1]}) <= _MOST_GROUPS,
            f"task.group_by={self._group_by} has more than {_MOST_GROUPS} values.",
        )
        for records in (train, validation):
            self._rewards.check(records)
        terminal.say(f"Training on {len(train):,} records, and validating on {len(validation):,} {origin}.")
        images = [key for record in [*train, *validation] for key in record.digests]  # The trainer compares the rest.
        return TaskData(examples[0], examples[1], f"{len(validation)} records {origin}", digest(images))

    def episode(self, example: Example) -> Episode:
        return example.episode(max_tokens=sys.maxsize)  # The trainer's model has the limit.

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, np.ndarray]:
        return self._rewards.parts(example, outcomes)

    def accuracy(self, example: Example, outcome: Outcome) -> float:
        return self._rewards.accuracy(example, outcome)

    def legal_replies(self, example: Example) -> list[str]:
        """For the exact method: a question's letters, or else all the answers of the data, if they are few."""
        if example.target in (options := read_options(on_own_lines(example.answer.question))):
            return list(options)
        require(
            len(self._answers) <= _MOST_LISTED_ANSWERS and example.target,
            f"The exact method needs lettered options, or data with 1 to {_MOST_LISTED_ANSWERS} different answers.",
        )
        return self._answers

    def _example(self, record: Record) -> Example:
        try:
            difficulty = float(record.column(self._difficulty)) if self._difficulty else 0.0
        except (TypeError, ValueError):
            difficulty = math.nan
        if not math.isfinite(difficulty):
            raise UserError(f"{record.place}: {self._difficulty} must be a number, to serve as the difficulty.")
        return record.example(difficulty, str(record.column(self._group_by)) if self._group_by else "")

    def _hold_out(self, records: Sequence[Record]) -> tuple[list[Record], list[Record]]:
        """Records that share an image, or a value of `split_by`, stay on one side."""
        kin, first = scipy.cluster.hierarchy.DisjointSet(range(len(records))), dict[object, int]()
        for index, record in enumerate(records):
            keys: list[object] = [picture.key for picture in record.pictures] or [_identity(record)]
            if self._split_by:
                keys.append(("column", str(record.column(self._split_by))))
            for key in keys:
                kin.merge(index, first.setdefault(key, index))
        groups = collections.defaultdict(list)
        for index in range(len(records)):
            groups[kin[index]].append(index)
        require(
            len(groups) > 1,
            f"All records of {self._train} share an image or scene, so none can be held out. Give task.validation.",
        )
        wanted, held, members = min(self._share * len(records), self._limit or math.inf), set[int](), [*groups.values()]
        for index in np.random.default_rng(self._seed).permutation(len(members))[:-1]:
            if len(held) < wanted and len(held) + len(members[index]) <= 2 * math.ceil(wanted):
                held.update(members[index])
        held = held or min(map(set, members), key=len)
        return [r for n, r in enumerate(records) if n not in held], [records[n] for n in sorted(held)]


def _identity(record: Record) -> tuple[str, ...]:
    return transcript(record.messages), *(picture.key for picture in record.pictures)
