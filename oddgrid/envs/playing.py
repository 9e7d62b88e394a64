"""The one loop that runs an `Env`'s episodes on a model and grades them, in training, validation and evaluation."""

import contextlib
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from oddgrid.envs.env import Env, split_reward
from oddgrid.envs.examples import Example
from oddgrid.io.errors import require
from oddgrid.rollout import Episode, Model, Outcome, Sampling
from oddgrid.rollout.driver import driving
from oddgrid.rollout.workers import Pending, Workers, blaming

GREEDY = (None,)

_BACKLOG = 4  # Decoding pauses while more groups wait for their rewards than this times the limit on calls.


@dataclass(frozen=True)
class Group:
    """The outcomes of one example, graded. One that ended in an error has a reward of 0."""

    example: Example
    outcomes: Sequence[Outcome]
    rewards: Float[np.ndarray, " replies"]
    accuracies: Float[np.ndarray, " replies"]
    parts: Mapping[str, Float[np.ndarray, " replies"]] = field(default_factory=dict)  # Of the reward, by name.
    metrics: Mapping[str, float | None] = field(default_factory=dict)  # The `Env`'s own.

    def singles(self) -> Iterator["Group"]:
        """A group for each outcome."""
        for n, outcome in enumerate(self.outcomes):
            parts = {} if outcome.error else {name: part[[n]] for name, part in self.parts.items()}
            yield Group(self.example, [outcome], self.rewards[[n]], self.accuracies[[n]], parts, self.metrics)

    def require_answers(self) -> None:
        for outcome in self.outcomes:
            require(not outcome.error, f"Example {self.example.id!r}: {outcome.error}")


@dataclass
class _Playing:
    number: int
    example: Example
    outcomes: list[Any]  # None for an episode that has not ended.
    opened: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


def play(
    env: Env,
    asked: Iterable[tuple[Example, Sequence[Sampling | None]]],
    model: Model,
    workers: Workers,
    *,
    keep_images: bool = False,
) -> Iterator[tuple[int, Group]]:
    """Runs an episode of each example for each of its samplings, and yields each group with its place in `asked`.

    `asked` is read as the model has room. A group is graded while others decode. The groups come in the order in
    which their episodes ended, however long their rewards took.
    """
    running: list[tuple[_Playing, int]] = []  # By the driver's numbers: each episode's group, and its place there.
    grading: deque[tuple[_Playing, Pending[Group]]] = deque()

    def episodes() -> Iterator[Episode]:
        for number, (example, samplings) in enumerate(asked):
            group = _Playing(number, example, [None] * len(samplings))
            cleanup.enter_context(group.opened)
            for place, episode in enumerate(open_episodes(env, example, len(samplings), group.opened, workers)):
                running.append((group, place))
                yield dataclasses.replace(episode, id=example.id, sampling=samplings[place], keeps_images=keep_images)

    with contextlib.ExitStack() as cleanup, driving(model, workers) as driver:
        cleanup.callback(lambda: [call.cancel() for _, pending in grading for call in pending.calls])
        driver.add(episodes())
        while grading or not driver.is_idle:
            for number, outcome in driver.step():
                group, place = running[number]
                group.outcomes[place] = outcome
                if all(group.outcomes):
                    grading.append((group, start_grading(env, group.example, group.outcomes, workers)))
            while grading and (grading[0][1].is_done or driver.is_idle or len(grading) > _BACKLOG * workers.limit):
                group, pending = grading.popleft()
                graded, group.outcomes = pending.combine(), []
                with blaming(f"Closing the episodes of example {group.example.id!r}"):
                    group.opened.close()
                yield group.number, graded


def open_episodes(
    env: Env, example: Example, count: int, stack: contextlib.ExitStack, workers: Workers
) -> Iterator[Episode]:
    """`count` episodes of the example. Those that open something are closed by the stack."""

    def begin() -> tuple[Episode, bool]:
        made = env.episode(example)
        is_opened = isinstance(made, contextlib.AbstractContextManager)
        episode = stack.enter_context(made) if isinstance(made, contextlib.AbstractContextManager) else made
        require(isinstance(episode, Episode), f"{what} is {type(episode).__name__}, and not an Episode.")
        return episode, is_opened

    what = f"The episode of example {example.id!r}"
    another = begin if _is_ours(env.episode) else functools.partial(workers.call, what, begin)
    first, is_opened = another()
    yield first
    for _ in range(count - 1):
        yield another()[0] if is_opened else first  # Copies of one episode share the pass over their prompt.


def grade(env: Env, example: Example, outcomes: Sequence[Outcome], workers: Workers = Workers()) -> Group:
    """Grades outcomes that are at hand."""
    return start_grading(env, example, outcomes, workers).combine()


def own_metrics(env: Env, example: Example, outcomes: Sequence[Outcome]) -> dict[str, float | None]:
    return dict(env.metrics(example, outcomes)) if outcomes and hasattr(env, "metrics") else {}


def start_grading(env: Env, example: Example, outcomes: Sequence[Outcome], workers: Workers) -> Pending[Group]:
    places = [place for place, outcome in enumerate(outcomes) if not outcome.error]
    answered = [outcomes[place] for place in places]
    if not answered:
        return Pending([], lambda: Group(example, outcomes, *np.zeros((2, len(outcomes)))))

    def submit(method: Callable[..., Any], graded: Any) -> Future[Any]:
        call = functools.partial(method, example, graded)
        if not _is_ours(method):
            return workers.submit(f"The task's {method.__name__} for example {example.id!r}", call)
        (future := Future[Any]()).set_result(call())
        return future

    if hasattr(env, "start_rewards") and _is_ours(env.rewards):  # Ours call a user's functions for each reply at once.
        named = env.start_rewards(example, answered, workers)
    else:
        named = Pending([call := submit(env.rewards, answered)], call.result)
    accuracy = getattr(env, "accuracy", None)
    accuracies = [submit(accuracy, outcome) for outcome in answered] if accuracy else []

    def spread(values: Any) -> np.ndarray:
        own, every = np.asarray(values, float), np.zeros(len(outcomes))
        require(
            own.shape == (len(places),) and np.isfinite(own).all(),
            f"The task must give a finite number for each of the {len(places)} replies to example {example.id!r}, "
            f"and gave {values!r:.80}.",
        )
        every[places] = own
        return every

    def combine() -> Group:
        given = named.combine()
        require(isinstance(given, Mapping) and given, f"The task's rewards must be named parts, not {given!r:.80}.")
        rewards, parts = split_reward({name: spread(part) for name, part in given.items()})
        right = rewards[places].clip(0, 1)
        for place, call in enumerate(accuracies):
            right[place] = right[place] if call.result() is None else call.result()
        return Group(example, outcomes, rewards, spread(right), parts, own_metrics(env, example, answered))

    return Pending([*named.calls, *accuracies], combine)


def _is_ours(method: Callable[..., Any]) -> bool:
    """Our own code is neither tried again nor moved to a thread, and its bugs keep their tracebacks."""
    return method.__module__.partition(".")[0] in ("oddgrid", "map_agent")
