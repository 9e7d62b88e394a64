"""OddGrid as a task: how a grid is asked and rewarded, and the data of a training run."""

import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array
from PIL import Image

from oddgrid.bench import prompts, replies
from oddgrid.bench.builder import load_split
from oddgrid.bench.difficulty import difficulty
from oddgrid.bench.records import Record
from oddgrid.bench.reward import BETA, FORMAT_WEIGHT, SIGMA, total_reward
from oddgrid.bench.sources import Generated, Released, Source
from oddgrid.envs import Example, Hint, TaskData
from oddgrid.envs.reward_functions import RewardRecord, reply_text
from oddgrid.envs.weighted_sum import Parts, WeightedSum
from oddgrid.io import sources
from oddgrid.io.errors import require
from oddgrid.rollout import Episode, Outcome
from oddgrid.rollout.workers import Pending, Workers
from oddgrid.vlm.messages import IMAGE, Message, as_messages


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


class OddGridEnv:
    """An example's `answer` is its `Record`. `reward` is as the key of `config.task`."""

    def __init__(
        self,
        reward: str = "distance",
        sigma: float = SIGMA,
        beta: float = BETA,
        format_weight: float = FORMAT_WEIGHT,
        max_tokens: int = sys.maxsize,
    ) -> None:
        require(0 < sigma < math.inf, f"task.sigma must be above 0, not {sigma}.")
        require(0 <= beta <= 1 and 0 <= format_weight <= 1, "task.beta and task.format_weight must be from 0 to 1.")
        total = functools.partial(total_reward, sigma=sigma, beta=beta, format_weight=format_weight)
        shipped = {
            "distance": functools.partial(_papers_reward, total),
            "binary": functools.partial(_papers_reward, functools.partial(total, binary=True)),
        }
        self._sum, self._max_tokens = WeightedSum(reward, shipped, _reward_record), max_tokens

    def episode(self, example: Example) -> Episode:
        return example.episode(self._max_tokens)

    def start_rewards(self, example: Example, outcomes: Sequence[Outcome], workers: Workers) -> Pending[Parts]:
        return self._sum.start(example, outcomes, workers)

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> Parts:
        return self.start_rewards(example, outcomes, Workers()).combine()

    def accuracy(self, example: Example, outcome: Outcome) -> float:
        return replies.is_correct(replies.as_for_a_grid(reply_text(outcome), example.answer), example.answer.answer)

    def hint(self, example: Example) -> Hint:
        return Hint(f"The right answer is known to be {example.target}.")

    def legal_replies(self, example: Example) -> list[str]:
        rows, columns = example.answer.grid
        cells = itertools.product(range(1, rows + 1), range(1, columns + 1))
        return [prompts.boxed(cell, example.answer.is_sequence) for cell in cells]


def _papers_reward(total: Callable[..., Array], example: Example, outcomes: Sequence[Outcome]) -> list[float]:
    """The replies are read here, and `total` runs under `jit`."""
    record: Record = example.answer
    texts = [replies.as_for_a_grid(reply_text(outcome), record) for outcome in outcomes]
    predicted = np.array([replies.predicted_cell(text) or (math.nan, math.nan) for text in texts], np.float32)
    answer, grid = np.array([record.answer, record.grid], np.float32)
    return total(predicted, answer, grid, np.array(list(map(replies.keeps_format, texts)))).tolist()


def _reward_record(example: Example) -> RewardRecord:
    """A user's function gets the released labels too, with `row`, `column` and `grid` as numbers."""
    record, messages = example.answer, as_messages(example.prompt, len(example.images))
    row, column = record.answer
    fields = record.to_released() | {"row": row, "column": column, "grid": record.grid, "answer": example.target}
    return RewardRecord(f"grid {example.id}", messages, messages[-1].text, example.target, fields)


class OddGridTask(OddGridEnv):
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
        super().__init__(reward, sigma, beta, format_weight)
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
        self._template, self._data_dir = prompts.template(prompt), data_dir
        prompts.template(test_prompt)  # Used by eval.py; a mistake should show now.
        for split in self._limits:
            self.source.check(split)

    def load(self) -> TaskData:
        train, validation = self._examples("train"), self._examples("val")
        description = f"{len(validation)} images of {self.source.describe('val')}"
        identity, code = list(map(self.source.identity, self._limits)), sources.digests(*self._sum.places)
        return TaskData(train, validation, description, identity, contents=code)

    def _examples(self, split: str) -> list[Example]:
        grids, ranges = load_split(self.source, split, self._data_dir), self.source.ranges
        examples, digests = [], self.source.image_digests(split)
        for index, record in enumerate(grids.records[: self._limits[split] or None]):
            sized = dataclasses.replace(record, image_size=record.image_size or grids.image(index).size)
            example = as_example(sized, self._template, functools.partial(grids.image, index))
            hardness, own = difficulty(record, ranges), tuple(digests[index : index + 1])
            examples.append(dataclasses.replace(example, difficulty=hardness, image_digests=own))
        return examples
