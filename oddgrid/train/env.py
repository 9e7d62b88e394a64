"""A task as the trainer runs it: an episode for each example, and rewards for its outcomes."""

import collections
import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from numpy.typing import ArrayLike

from oddgrid.io import registry
from oddgrid.io.errors import require
from oddgrid.rollout import Episode, Outcome
from oddgrid.train.task import Example, Task, TaskData

OVERALL = "overall"


class Env(Protocol):
    """A training task: it loads examples, makes an episode of each, and rewards the outcomes.

    Its constructor gets the keys of `config.task` other than `name`, and should only check them, quickly.

    It may have these too:

    - `legal_replies(example)` lists every reply that can earn a reward, for the `exact` method.
    - `demonstration(example)` gives the reply to each of the episode's calls, for SFT, in place of `example.target`.
    - `metrics(example, outcomes)` gives named numbers about a group, or None for one that does not apply, to be logged.
    - The static `most_turns(keys)` says how many calls an episode may make, from the keys of `config.task`.
    """

    def load(self) -> TaskData:
        """Builds or reads the examples, which may take long."""

    def episode(self, example: Example) -> Episode:
        """The episode that answers the example. It may make any model calls, and must not hold the true answer."""

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> Mapping[str, ArrayLike]:
        """Named parts, each with a number for every outcome. An outcome's reward is their sum.

        If one is named "overall", that is the reward, and the others are only logged.
        """

    def accuracy(self, example: Example, outcome: Outcome) -> float:
        """From 0 to 1."""


class TaskEnv:
    """A `Task`, whose episodes are one question and one reply."""

    def __init__(self, task: Task) -> None:
        self._task, self._reward = task, jax.jit(task.reward)
        self.legal_replies = getattr(task, "legal_replies", None)

    def load(self) -> TaskData:
        return self._task.load()

    def episode(self, example: Example) -> Episode:
        return example.episode(max_tokens=sys.maxsize)  # The trainer's model has the limit.

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, np.ndarray]:
        parsed = np.array([[self._task.parse(example, outcome.response or "") for outcome in outcomes]], np.float32)
        return {"reward": np.asarray(self._reward(parsed))[0]}

    def accuracy(self, example: Example, outcome: Outcome) -> float:
        return self._task.score(example, outcome.response or "")


def as_env(task: Any, name: str) -> Env:
    def lacks(*methods: str) -> list[str]:
        return [method for method in methods if not callable(getattr(task, method, None))]

    of_env, of_task = lacks("load", "episode", "rewards", "accuracy"), lacks("load", "parse", "reward", "score")
    require(
        not (of_env and of_task),
        f"The task {name!r} must be an Env or a Task. It lacks {', '.join(of_env)} to be an Env, and "
        f"{', '.join(of_task)} to be a Task.",
    )
    return TaskEnv(task) if of_env else task


def most_turns(task: Mapping[str, Any]) -> int:
    """The most model calls that an episode may make, found from the keys of `config.task` alone."""
    return getattr(registry.find("task", task["name"]), "most_turns", lambda _: 1)(task)


def own_metrics(env: Env, example: Example, outcomes: Sequence[Outcome]) -> dict[str, float | None]:
    return dict(env.metrics(example, outcomes)) if hasattr(env, "metrics") else {}


def mean_metrics(rows: Iterable[Mapping[str, float | None]]) -> dict[str, float | None]:
    """Each metric's mean. The sums are exact, so they do not depend on how the rows were split among hosts."""
    values = collections.defaultdict[str, list[float]](list)
    for row in rows:
        for name, value in row.items():
            values[name] += [] if value is None else [value]
    return {name: statistics.fmean(own) if own else None for name, own in values.items()}


class Grades(NamedTuple):
    """The reward, the accuracy and the named reward parts of each outcome of one example."""

    rewards: np.ndarray
    accuracies: np.ndarray
    parts: dict[str, np.ndarray]


def split_reward(named: Mapping[str, np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The reward of each outcome, and its parts."""
    parts = {name: part for name, part in named.items() if name != OVERALL}
    return named[OVERALL] if OVERALL in named else np.sum(list(parts.values()), axis=0), parts


def grade(env: Env, example: Example, outcomes: Sequence[Outcome]) -> Grades:
    for outcome in outcomes:
        require(not outcome.error, f"Example {example.id!r}: {outcome.error}")
    parts = {name: np.asarray(part, np.float32) for name, part in env.rewards(example, outcomes).items()}
    require(
        parts and all(part.shape == (len(outcomes),) for part in parts.values()),
        f"The task must give one reward for each of the {len(outcomes)} replies to example {example.id!r}.",
    )
    rewards, parts = split_reward(parts)
    require(np.isfinite(rewards).all(), f"The task gave a reward that is not finite, for example {example.id!r}.")
    return Grades(rewards, np.array([env.accuracy(example, outcome) for outcome in outcomes], np.float32), parts)
