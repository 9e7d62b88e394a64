"""How a question in UHR-Micro's form is asked and scored, in training and in evaluation."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from PIL import Image

from map_agent.imagery import Rect, View, views
from map_agent.questions.dataset import Question
from map_agent.questions.metrics import GATES
from map_agent.questions.protocols import Frame
from map_agent.questions.scoring import judge
from map_agent.questions.tasks import TASKS
from map_agent.uhr_micro.agents import Agent
from oddgrid.envs import Example
from oddgrid.rollout import Episode, Outcome
from oddgrid.rollout.coordinates import Coordinates


class Labelled(NamedTuple):
    """An example's `answer`. Its episode is made from the question's text and the image alone."""

    question: Question
    frame: Frame
    targets: Sequence[Rect] = ()
    replies: Sequence[str] = ()  # That SFT teaches.


class UhrMicroEnv:
    def __init__(self, agent: Agent, draw: Callable[[Question, View], Image.Image], *, is_oracle: bool = False) -> None:
        """`is_oracle` is a control, in which MAP is told where the targets are."""
        self.agent, self._draw, self._is_oracle = agent, draw, is_oracle

    def episode(self, example: Example) -> Episode:
        question, frame, targets, _ = example.answer
        oracle = [target.centre for target in targets] if self._is_oracle else []
        start = self.agent.start(question.text, TASKS[question.task], frame, oracle=oracle)
        draw = functools.partial(self._draw, question)
        units = {"base1000": Coordinates.THOUSANDTHS, "absolute_model_input": Coordinates.PIXELS}.get(frame.protocol)
        return Episode(example.id, *start, draw, scene=question.image, recurs=views.is_overview, coordinates=units)

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, list[float]]:
        return {"answer": [self.accuracy(example, outcome) for outcome in outcomes]}

    def accuracy(self, example: Example, outcome: Outcome) -> float:
        """The official score. A segmentation task's box stands in for its mask, which only a benchmark makes."""
        question, frame, *_ = example.answer
        return judge(question.task, question.answer, outcome.response, frame).scores[GATES[0]]
