"""The interface of a task."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from numpy.typing import ArrayLike

from oddgrid.envs.examples import Example, TaskData
from oddgrid.io import registry
from oddgrid.io.errors import UserError, require, unknown
from oddgrid.io.files import Json
from oddgrid.rollout import Episode, Outcome

OVERALL = "overall"


class Env(Protocol):
    """A task: it loads examples, makes an episode of each, and rewards the outcomes.

    Its constructor gets the keys of `config.task` other than `name`, and should only check them, quickly. Its
    `load()` builds or reads the examples, which may take long, and gives them as `TaskData`.

    It may have these too:

    - `accuracy(example, outcome)` is from 0 to 1. Without it, or where it gives None, that is the reward, clipped.
    - `legal_replies(example)` lists every reply that can earn a reward, for the `exact` method.
    - `demonstration(example)` gives the reply to each of the episode's calls, for SFT, in place of `example.target`.
    - `hint(example)` gives a `Hint`, the text or images that only the teacher sees, for the `distill` method.
    - `metrics(example, outcomes)` gives named numbers about a group, or None for one that does not apply, to be logged.
    - The static `most_turns(keys)` says how many calls an episode may make, from the keys of `config.task`.
    """

    def episode(self, example: Example) -> Episode | contextlib.AbstractContextManager[Episode]:
        """The episode that answers the example. It may make any calls, and must not hold the true answer.

        A context manager is entered for each reply, and left once that has its reward.
        """

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> Mapping[str, ArrayLike]:
        """Named parts, each with a number for every outcome. An outcome's reward is their sum.

        If one is named "overall", that is the reward, and the others are only logged.
        """


def create_env(keys: Json) -> Env:
    """From the keys of `config.task`."""
    keys = dict(keys)
    made = registry.find("task", name := keys.pop("name"))
    if callable(made):
        signature = inspect.signature(made)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
            for key in keys.keys() - signature.parameters.keys():
                raise unknown("config key", f"task.{key}", [f"task.{known}" for known in signature.parameters])
        try:
            signature.bind(**keys)
        except TypeError as error:
            raise UserError(f"The task {name} is {error}. Give it as --config.task.KEY=VALUE.") from error
        made = made(**keys)
    return as_env(made, name)


def as_env(task: Any, name: str) -> Env:
    if not lacks(task, "load", "parse", "reward", "score") and lacks(task, "episode"):
        return _Parsing(task)
    missing = lacks(task, "load", "episode", "rewards")
    require(not missing, f"The task {name!r} lacks {', '.join(missing)} to be an Env.")
    return task


def load_data(env: Any) -> TaskData:
    data = env.load()
    require(isinstance(data, TaskData), f"The task's load gave {type(data).__name__}, and not TaskData.")
    return data


def lacks(task: Any, *methods: str) -> list[str]:
    return [method for method in methods if not callable(getattr(task, method, None))]


def most_turns(keys: Mapping[str, Any]) -> int:
    """The most model calls that an episode may make, found from the keys of `config.task` alone."""
    return getattr(registry.find("task", keys["name"]), "most_turns", lambda _: 1)(keys)


def split_reward(named: Mapping[str, np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The reward of each outcome, and its parts."""
    parts = {name: part for name, part in named.items() if name != OVERALL}
    return named[OVERALL] if OVERALL in named else np.sum(list(parts.values()), axis=0), parts


class _Parsing:
    """The `Env` of a task like examples/own_task.py: one reply, parsed into numbers for a reward under `jit`."""

    def __init__(self, task: Any) -> None:
        self._task, self._reward = task, jax.jit(task.reward)
        self.load, self.legal_replies = task.load, getattr(task, "legal_replies", None)
        self.hint = getattr(task, "hint", None)

    def episode(self, example: Example) -> Episode:
        return example.episode()

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, np.ndarray]:
        parsed = np.array([[self._task.parse(example, outcome.response or "") for outcome in outcomes]], np.float32)
        return {"reward": np.asarray(self._reward(parsed))[0]}

    def accuracy(self, example: Example, outcome: Outcome) -> float:
        return self._task.score(example, outcome.response or "")
