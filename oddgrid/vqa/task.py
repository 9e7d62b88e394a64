"""A user's data and reward as a training task."""

import dataclasses
import math
import re
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from oddgrid.io import terminal
from oddgrid.io.errors import UserError, require
from oddgrid.io.paths import digest
from oddgrid.reading import on_own_lines, read_options
from oddgrid.rollout import Episode, Outcome
from oddgrid.train import Example, TaskData
from oddgrid.vlm.messages import transcript
from oddgrid.vqa.columns import Columns
from oddgrid.vqa.hold_out import Keys, by_path, by_pixels, hold_out
from oddgrid.vqa.records import Record, read_records
from oddgrid.vqa.rewards import AUTO, Rewards
from oddgrid.vqa.sources import find, find_named

_MOST_GROUPS = 30
_MOST_LISTED_ANSWERS = 64
_TRACE_WORDS = 5  # A longer text that ends on the answer is taken to lead to it.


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
        first_index: str = "",
        seed: int = 0,
    ) -> None:
        require(train, "Give the data with --config.task.train=DATA: a file, a folder or a hub name.")
        require(0 < validation_share < 1, f"task.validation_share must lie between 0 and 1, not {validation_share}.")
        require(min(validation_limit, seed) >= 0, "task.validation_limit and task.seed cannot be negative.")
        wording = {"template": template, "system": system, "image_root": image_root, "first_index": first_index}
        self._columns = Columns(**(columns or {}), **wording)
        self._rewards, self._share, self._limit, self._seed = Rewards(reward), validation_share, validation_limit, seed
        self._split_by, self._group_by, self._difficulty = split_by, group_by, difficulty
        self._train, self._validation = train, validation
        self._answers: list[str] = []

    def load(self) -> TaskData:
        train = read_records(taught := find(self._train, "train"), self._columns)
        source = find(self._validation, "validation") if self._validation else find_named(self._train, "validation")
        if source and not source.is_same(taught):
            validation = read_records(source, self._columns)
            self._warn_of_repeats(train, validation, source.title)
            self._rewards.check(records := [*train, *validation])
            data = self._data(train, validation, f"of {source.title}")
        else:
            self._rewards.check(records := train)
            data = self._held_out(records, by_pixels(records))
            require(
                data.validation,
                f"All records of {self._train} share an image or scene, so none can be held out. Give task.validation.",
            )
            data = dataclasses.replace(data, as_first_split=lambda: self._held_out(records, by_path))
        self._answers = list(dict.fromkeys(self._rewards.right_reply(example.answer) for example in data.train))
        terminal.say(f"Training on {len(data.train):,} records, and validating on {data.description}.")
        return dataclasses.replace(data, contents=self._rewards.contents(records))

    def demonstration(self, example: Example) -> list[str]:
        """The reply that the data writes out, with its reasoning. If a column's misses the answer, the answer alone."""
        record: Record = example.answer
        reply, written = self._rewards.right_reply(record), record.written_reply or ""
        ends_on_it = len(written.split()) > _TRACE_WORDS and re.search(rf"\b{re.escape(reply)}\W*$", written)
        if record.last_reply or (written and (ends_on_it or self.accuracy(example, Outcome("", written)) > 0.99)):
            reply = record.last_reply or written
        return [reply if "</think>" in reply else record.reasoning + reply]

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

    def _held_out(self, records: Sequence[Record], images: Keys) -> TaskData:
        wanted = min(self._share * len(records), self._limit or math.inf)
        return self._data(*hold_out(records, images, self._split_by, wanted, self._seed), f"held out of {self._train}")

    def _data(self, train: Sequence[Record], validation: Sequence[Record], origin: str) -> TaskData:
        order = np.random.default_rng(self._seed).permutation(len(validation))[: self._limit or None]
        validation = [validation[index] for index in sorted(order)]
        taught, checked = (list(map(self._example, records)) for records in (train, validation))
        require(
            len({example.group for example in checked}) <= _MOST_GROUPS,
            f"task.group_by={self._group_by} has more than {_MOST_GROUPS} values.",
        )
        images = [mark for record in [*train, *validation] for mark in record.sampled_digests]
        return TaskData(taught, checked, f"{len(validation):,} records {origin}", digest(images))

    @staticmethod
    def _warn_of_repeats(train: Sequence[Record], validation: Sequence[Record], title: str) -> None:
        known = {(transcript(record.messages), record.digests) for record in train}
        if repeated := sum((transcript(record.messages), record.digests) in known for record in validation):
            terminal.warn(f"{repeated:,} of the {len(validation):,} records of {title} are also trained on.")
