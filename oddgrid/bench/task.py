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
from oddgrid.bench.reward import BETA, FORMAT_WEIGHT, SIGMA, total_reward
from oddgrid.bench.sources import Generated, Released, Source
from oddgrid.io.errors import require, unknown
from oddgrid.train import Example, TaskData
from oddgrid.vlm.messages import IMAGE, Message


def as_example(record: Record, template: str, load: Callable[[], Image.Image]) -> Example:
    """A grid as training, validation and evaluation all ask it."""
    question, sizes = prompts.question(record, template), (record.image_size,) if record.image_size else ()
    target = prompts.boxed(record.answer, record.is_sequence)
    if not record.is_sequence:
        return Example(record.id, question, (load,), sizes, target, record, group=record.group)
    count = record.grid[1]

    def item(place: int) -> Image.Image:
        row = load()
        return row.crop((place * (width := row.width // count), 0, (place + 1) * width, row.height))

    numbered = [part for place in range(count) for part in (f"Image {place + 1}:", IMAGE)]
    items = tuple(functools.partial(item, place) for place in range(count))
    item_sizes = tuple((width // count, height) for width, height in sizes) * count
    return Example(
        record.id, (Message("user", (*numbered, question)),), items, item_sizes, target, record, group=record.group
    )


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
        test_prompt: str = "strict",
        data_dir: str = "",
        sigma: float = SIGMA,
        beta: float = BETA,
        format_weight: float = FORMAT_WEIGHT,
    ) -> None:
        if reward not in ("distance", "binary"):
            raise unknown("task.reward", reward, ("distance", "binary"))
        require(
            min(train_images, validation_images) >= 0,
            "task.train_images and validation_images cannot be negative.",
        )
        require(0 < sigma < math.inf, f"task.sigma must be above 0, not {sigma}.")
        require(0 <= beta <= 1 and 0 <= format_weight <= 1, "task.beta and task.format_weight must be from 0 to 1.")
        require(not (data and icons), "task.icons is for generated data, so it cannot go with task.data.")
        self._limits = {"train": train_images, "val": validation_images}
        counts = {split: count for split, count in self._limits.items() if count}
        self.source: Source = (
            Released(data) if data else Generated(dataset, icons=icons, seed=seed, ranges=ranges, counts=counts)
        )
        self._template, self._data_dir = prompts.template(prompt), data_dir
        self._reward = functools.partial(
            total_reward, binary=reward == "binary", sigma=sigma, beta=beta, format_weight=format_weight
        )
        prompts.template(test_prompt)  # Used by eval.py; a mistake should show now.
        for split in self._limits:
            self.source.check(split)

    def load(self) -> TaskData:
        train, validation = self._examples("train"), self._examples("val")
        description = f"{len(validation)} images of {self.source.describe('val')}"
        return TaskData(train, validation, description, list(map(self.source.identity, self._limits)))

    def _examples(self, split: str) -> list[Example]:
        grids, ranges = load_split(self.source, split, self._data_dir), self.source.ranges
        examples, digests = [], self.source.image_digests(split)
        for index, record in enumerate(grids.records[: self._limits[split] or None]):
            sized = dataclasses.replace(record, image_size=record.image_size or grids.image(index).size)
            example = as_example(sized, self._template, functools.partial(grids.image, index))
            hardness, own = difficulty(record, ranges), tuple(digests[index : index + 1])
            examples.append(dataclasses.replace(example, difficulty=hardness, image_digests=own))
        return examples

    def legal_replies(self, example: Example) -> list[str]:
        rows, columns = example.answer.grid
        cells = itertools.product(range(1, rows + 1), range(1, columns + 1))
        return [prompts.boxed(cell, example.answer.is_sequence) for cell in cells]

    def parse(self, example: Example, reply: str) -> tuple[float, ...]:
        reply = replies.as_for_a_grid(reply, example.answer)
        predicted = replies.predicted_cell(reply) or (math.nan, math.nan)
        return *predicted, *example.answer.answer, *example.answer.grid, replies.keeps_format(reply)

    def reward(self, parsed: Float[Array, "prompts replies 7"]) -> Float[Array, "prompts replies"]:
        return self._reward(parsed[..., 0:2], parsed[..., 2:4], parsed[..., 4:6], parsed[..., 6] > 0)

    def score(self, example: Example, reply: str) -> float:
        return replies.is_correct(replies.as_for_a_grid(reply, example.answer), example.answer.answer)
