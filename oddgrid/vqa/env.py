"""Questions about images: how one is asked and rewarded, in training and in evaluation."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence

from oddgrid.envs import Example
from oddgrid.envs.weighted_sum import Parts
from oddgrid.io.errors import UserError
from oddgrid.rollout import Episode, Outcome
from oddgrid.rollout.coordinates import Coordinates
from oddgrid.rollout.workers import Pending, Workers
from oddgrid.vqa.records import Record
from oddgrid.vqa.rewards import Rewards

# From an id, an image's path or bytes, and a question: an episode whose response is the bare answer.
StartAgent = Callable[[str, str | bytes, str], Episode]


class VqaEnv:
    """An example's `answer` is its `Record`. Each source has its `rewards`, as `auto` goes by a dataset's answers."""

    def __init__(
        self, rewards: Mapping[str, Rewards], max_tokens: int = sys.maxsize, agent: StartAgent | None = None
    ) -> None:
        self._rewards, self._max_tokens, self._agent = dict(rewards), max_tokens, agent

    def episode(self, example: Example) -> Episode:
        """An agent zooms into one image for one question. Any other record is put to the model as it is."""
        record: Record = example.answer
        if not (self._agent and suits_agent(record)):
            units = Coordinates.PIXELS if self._rewards[example.source].compares_boxes else None
            return dataclasses.replace(example.episode(self._max_tokens), coordinates=units)
        try:
            return self._agent(record.id, record.pictures[0].source, record.question)
        except UserError as error:
            raise UserError(f"{record.place}: {error}") from error

    def start_rewards(self, example: Example, outcomes: Sequence[Outcome], workers: Workers) -> Pending[Parts]:
        return self._rewards[example.source].sum.start(example, outcomes, workers)

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> Parts:
        return self._rewards[example.source].parts(example, outcomes)

    def accuracy(self, example: Example, outcome: Outcome) -> float | None:
        return self._rewards[example.source].accuracy(example, outcome)


def suits_agent(record: Record) -> bool:
    return len(record.pictures) == 1 and all(message.role != "assistant" for message in record.messages)
