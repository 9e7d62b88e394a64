"""OddGrid as a training task."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxtyping import Array, Float
from PIL import Image

from oddgrid.bench import prompts, replies
from oddgrid.bench.builder import load_split
from oddgrid.bench.difficulty import difficulty
from oddgrid.bench.records import Record
from oddgrid.bench.reward import total_reward
from oddgrid.bench.sources import Generated, Released, Source
from oddgrid.io.errors import require, unknown
from oddgrid.train import Example, TaskData


def as_example(record: Record, template: str, load: Callable[[], Image.Image]) -> Example:
    """A grid as training, validation and evaluation all ask it."""
    question, sizes = prompts.question(record, template), (record.image_size,) if record.image_size else ()
    return Example(record.id, question, (load,), sizes, prompts.boxed(record.answer), record, group=record.group)


class OddGridTask:
    """The keywords are the keys of `config.task`."""

    def __init__(
        self,
        *,
        dataset: str = "paper",
        data: str = "",
        icons: str = "",
        seed: int = 0,
        ranges: Mapping[str, Any] | None = None,
        train_images: int = 0,
        validation_images: int = 0,
        reward: str = "distance",
        prompt: str = "short",
        test_prompt: str = "long",
        data_dir: str = "",
    ) -> None:
        if reward not in ("distance", "binary"):
            raise unknown("task.reward", reward, ("distance", "binary"))
        require(
            min(train_images, validation_images) >= 0,
            "task.train_images and validation_images cannot be negative.",
        )
        require(not (data and icons), "task.icons is for generated data, so it cannot go with task.data.")
        self._limits = {"train": train_images, "val": validation_images}
        counts = {split: count for split, count in self._limits.items() if count}
        self.source: Source = (
            Released(data) if data else Generated(dataset, icons=icons, seed=seed, ranges=ranges, counts=counts)
        )
        self._template, self._binary, self._data_dir = prompts.template(prompt), reward == "binary", data_dir
        prompts.template(test_prompt)  # Used by eval.py; a mistake should show now.
        for split in self._limits:
            self.source.check(split)

    def load(self) -> TaskData:
        train, validation = self._examples("train"), self._examples("val")
        description = f"{len(validation)} images of {self.source.describe('val')}"
        return TaskData(train, validation, description, list(map(self.source.identity, self._limits)))

    def _examples(self, split: str) -> list[Example]:
        grids, ranges = load_split(self.source, split, self._data_dir), self.source.ranges
        return [
            dataclasses.replace(
                as_example(record, self._template, functools.partial(grids.image, index)),
                image_sizes=(record.image_size or grids.image(index).size,),
                difficulty=difficulty(record, ranges),
            )
            for index, record in enumerate(grids.records[: self._limits[split] or None])
        ]

    def legal_replies(self, example: Example) -> list[str]:
        rows, columns = example.answer.grid
        return list(map(prompts.boxed, itertools.product(range(1, rows + 1), range(1, columns + 1))))

    def parse(self, example: Example, reply: str) -> tuple[float, ...]:
        predicted = replies.predicted_cell(reply) or (math.nan, math.nan)
        return *predicted, *example.answer.answer, *example.answer.grid, replies.keeps_format(reply)

    def reward(self, parsed: Float[Array, "prompts replies 7"]) -> Float[Array, "prompts replies"]:
        return total_reward(
            parsed[..., 0:2], parsed[..., 2:4], parsed[..., 4:6], parsed[..., 6] > 0, binary=self._binary
        )

    def score(self, example: Example, reply: str) -> float:
        return replies.is_correct(reply, example.answer.answer)
