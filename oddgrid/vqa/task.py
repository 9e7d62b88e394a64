"""A user's data and reward as a training task."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from oddgrid.envs import Example, Hint, TaskData
from oddgrid.envs.weighted_sum import weighted_names
from oddgrid.io import terminal
from oddgrid.io.errors import UserError, require
from oddgrid.io.paths import digest
from oddgrid.reading import on_own_lines, read_options
from oddgrid.rollout import Outcome
from oddgrid.vlm.messages import transcript
from oddgrid.vqa.columns import Columns
from oddgrid.vqa.env import VqaEnv
from oddgrid.vqa.hold_out import Keys, by_path, by_pixels, hold_out
from oddgrid.vqa.records import Record, read_records
from oddgrid.vqa.rewards import AUTO, Rewards
from oddgrid.vqa.sources import Source, find, find_named

_MOST_GROUPS = 30
_MOST_LISTED_ANSWERS = 64
_TRACE_WORDS = 5  # A longer text that ends on the answer is taken to lead to it.


class VqaTask(VqaEnv):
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
        hint: str = "",
        seed: int = 0,
    ) -> None:
        require(train, "Give the data with --config.task.train=DATA: a file, a folder or a hub name.")
        require(0 < validation_share < 1, f"task.validation_share must lie between 0 and 1, not {validation_share}.")
        require(min(validation_limit, seed) >= 0, "task.validation_limit and task.seed cannot be negative.")
        wording = {"template": template, "system": system, "image_root": image_root, "first_index": first_index}
        self._columns = Columns(**(columns or {}), **wording)
        self._share, self._limit, self._seed = validation_share, validation_limit, seed
        self._split_by, self._group_by, self._difficulty = split_by, group_by, difficulty
        self._hint_column, self.hint = hint, self._hint if hint else None
        self._train, self._weights = _datasets(train, "task.train")
        self._validation, _ = _datasets(validation, "task.validation")
        if len(self._train) > 1:
            self._validation = {name: name for name in self._validation.values()}
        super().__init__({label: Rewards(reward) for label in self._train | self._validation})
        self._answers: dict[str, list[str]] = {}  # By source.

    def load(self) -> TaskData:
        """A dataset is validated on `task.validation`, or else on its validation split, or on a share of itself."""
        train, validation, titles, unsplit = list[Record](), list[Record](), [], []
        taught = {label: find(name, "train") for label, name in self._train.items()}
        finder = find if self._validation else find_named
        sources = {label: finder(name, "validation") for label, name in (self._validation or self._train).items()}
        for label, source in taught.items():
            train += self._read(source, label)
        for label, checked in sources.items():
            same = [own for own, source in taught.items() if checked and checked.is_same(source)]
            if checked and not same:
                validation += self._read(checked, label)
                titles.append(f"of {checked.title}")
            else:
                unsplit += same or [label]
        self._warn_of_repeats(train, validation, " and ".join(titles))
        records = [*train, *validation]
        for label, rewards in self._rewards.items():
            if own := [record for record in records if record.source == label]:
                rewards.check(own)
        titles += [f"held out of {taught[label].title}" for label in unsplit]

        def split(images: Keys) -> TaskData:
            return self._data(*self._held_out(train, validation, unsplit, images), " and ".join(titles))

        data = split(by_pixels(train) if unsplit else by_path)
        for example in data.train:
            self._answers.setdefault(example.source, []).append(self._right_reply(example))
        self._answers = {label: list(dict.fromkeys(own)) for label, own in self._answers.items()}
        terminal.say(f"Training on {len(data.train):,} records, and validating on {data.description}.")
        contents = next(iter(self._rewards.values())).contents(records)
        if self._hint_column:
            contents = {**contents, "the hints": digest([self._hint_text(record) for record in records])}
        return dataclasses.replace(
            data, contents=contents, as_first_split=(lambda: split(by_path)) if unsplit else None
        )

    def _read(self, source: Source, label: str) -> list[Record]:
        records = read_records(source, self._columns)
        return [dataclasses.replace(one, id=f"{label}/{one.id}", source=label) for one in records] if label else records

    def _right_reply(self, example: Example) -> str:
        return self._rewards[example.source].right_reply(example.answer)

    def demonstration(self, example: Example) -> list[str]:
        """The reply that the data writes out, with its reasoning. If a column's misses the answer, the answer alone."""
        record: Record = example.answer
        reply, written = self._right_reply(example), record.written_reply or ""
        ends_on_it = len(written.split()) > _TRACE_WORDS and re.search(rf"\b{re.escape(reply)}\W*$", written)
        if record.last_reply or (
            written and (ends_on_it or (self.accuracy(example, Outcome("", written)) or 0) > 0.99)
        ):
            reply = record.last_reply or written
        return [reply if "</think>" in reply else record.reasoning + reply]

    def legal_replies(self, example: Example) -> list[str]:
        """For the exact method: a question's letters, or else all the answers of the data, if they are few."""
        if example.target in (options := read_options(on_own_lines(example.answer.question))):
            return list(options)
        require(
            len(self._answers[example.source]) <= _MOST_LISTED_ANSWERS and example.target,
            f"The exact method needs lettered options, or data with 1 to {_MOST_LISTED_ANSWERS} different answers.",
        )
        return self._answers[example.source]

    def _hint(self, example: Example) -> Hint:
        return Hint(self._hint_text(example.answer))

    def _hint_text(self, record: Record) -> str:
        text = record.column(self._hint_column)
        require(
            isinstance(text, str | int | float) and str(text).strip(),
            f"{record.place}: {self._hint_column} must be text, to serve as the teacher's hint.",
        )
        require(
            self._hint_column.strip().lower() != "hint" or str(text).strip() not in transcript(record.messages),
            f"{record.place}: a column named hint is part of the prompt, so the student would see it too. Rename it.",
        )
        return str(text)

    def _example(self, record: Record) -> Example:
        try:
            difficulty = float(record.column(self._difficulty)) if self._difficulty else 0.0
        except (TypeError, ValueError):
            difficulty = math.nan
        if not math.isfinite(difficulty):
            raise UserError(f"{record.place}: {self._difficulty} must be a number, to serve as the difficulty.")
        return record.example(difficulty, str(record.column(self._group_by)) if self._group_by else "")

    def _held_out(
        self, train: Sequence[Record], validation: Sequence[Record], labels: Sequence[str], images: Keys
    ) -> tuple[list[Record], list[Record]]:
        """Moves a share of each of these datasets to validation. No other dataset then trains on those images."""
        held: list[Record] = []
        for label in labels:
            own = [record for record in train if record.source == label]
            wanted = min(self._share * len(own), self._limit or math.inf)
            _, checked = hold_out(own, images, self._split_by, wanted, self._seed)
            require(
                checked,
                f"All records of {self._train[label]} share an image or scene, so none can be held out. Give "
                "task.validation.",
            )
            held += checked
        ids, shown = {record.id for record in held}, {key for record in held for key in images(record)}
        return [one for one in train if one.id not in ids and shown.isdisjoint(images(one))], [*validation, *held]

    def _data(self, train: Sequence[Record], validation: Sequence[Record], origin: str) -> TaskData:
        """`task.validation_limit` applies to each source."""
        sampled = []
        for label in dict.fromkeys(record.source for record in validation):
            own = [record for record in validation if record.source == label]
            order = np.random.default_rng(self._seed).permutation(len(own))[: self._limit or None]
            sampled += [own[index] for index in sorted(order)]
        validation = sampled
        taught, checked = (list(map(self._example, records)) for records in (train, validation))
        require(
            len({example.group for example in checked}) <= _MOST_GROUPS,
            f"task.group_by={self._group_by} has more than {_MOST_GROUPS} values.",
        )
        images = [mark for record in [*train, *validation] for mark in record.sampled_digests]
        return TaskData(taught, checked, f"{len(validation):,} records {origin}", digest(images), weights=self._weights)

    @staticmethod
    def _warn_of_repeats(train: Sequence[Record], validation: Sequence[Record], title: str) -> None:
        known = {(transcript(record.messages), record.digests) for record in train}
        if repeated := sum((transcript(record.messages), record.digests) in known for record in validation):
            terminal.warn(f"{repeated:,} of the {len(validation):,} records {title} are also trained on.")


def _datasets(text: str, key: str) -> tuple[dict[str, str], dict[str, float]]:
    """From "a.jsonl,2*b.jsonl": each dataset by its label, and the weights if any is given. A lone one has no label."""
    named = [(text, None)] if Path(text).expanduser().exists() and text else weighted_names(text, "dataset")
    if len(named) < 2:
        return {"": named[0][0]} if named else {}, {}
    weights = {name: 1.0 if weight is None else weight for name, weight in named}
    require(len(weights) == len(named), f"{key} names a dataset twice.")
    require(all(0 < weight < math.inf for weight in weights.values()), f"The weights in {key} must be above 0.")
    return {name: name for name in weights}, weights if any(weight is not None for _, weight in named) else {}
