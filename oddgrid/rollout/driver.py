"""Makes the calls of many episodes. An episode takes its next turn as soon as its own replies are in."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import time
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oddgrid.io.errors import UserError
from oddgrid.rollout.coordinates import IN_PIXELS, fitted
from oddgrid.rollout.episodes import Call, Episode, Outcome, ToolCall, Turn, with_tokens
from oddgrid.rollout.models import Model, Reply, Request, Sampling
from oddgrid.rollout.streams import Stream, open_stream
from oddgrid.rollout.workers import Workers
from oddgrid.vlm.messages import Message

_MOST_TOOL_CALLS = 256  # Whose results have not been taken.


@dataclass
class _Running:
    number: int
    episode: Episode
    state: Any
    turns: list[Turn] = field(default_factory=list)
    awaited: list["Turn | _ToolResult | None"] = field(default_factory=list)  # One for each of its latest calls.


class _ToolResult(NamedTuple):
    observation: Any
    error: str | None = None


class _Listener(NamedTuple):
    running: _Running
    place: int  # In `awaited`.


@dataclass(eq=False)
class _Job:
    """A call that is to be made, and the episodes that wait for it."""

    episode: Episode
    call: Call
    prompt: str | tuple[Message, ...]  # The call's, with the tokens of the episode's own replies.
    sampling: Sampling | None
    listeners: list[_Listener] = field(default_factory=list)
    began: float = 0.0  # On the driver's clock.
    images: tuple[Any, ...] = ()
    turn: Turn | None = None


class Driver:
    """`add` episodes at any time, and `step` until it `is_idle`.

    An episode is begun, and a call's views are drawn, only when the model has room. Later turns go before new episodes.

    Tools run beside decoding. Their results are taken in order, when the model has no other work or too many have
    piled up. So which calls share a batch never depends on how long a tool took.
    """

    def __init__(self, model: Model, stream: Stream, workers: Workers) -> None:
        self._model, self._stream, self._workers, self._count = model, stream, workers, 0
        self._tool_calls: deque[tuple[_Listener, Future[Any]]] = deque()
        self._sources: deque[Iterator[Episode]] = deque()
        self._unsent: dict[Hashable, list[_Job]] = {}  # Sampled copies of one call are listed, and drawn, together.
        self._in_flight: set[_Job] = set()
        self._shared: dict[Hashable, _Job] = {}  # Greedy calls about a scene, each of which is made once.
        self._ended: list[tuple[int, Outcome]] = []
        self._cancelled: set[int] = set()  # Episodes that had not begun.
        self._clock = 0.0  # Seconds for each call in flight.

    @property
    def is_idle(self) -> bool:
        return not (self._sources or self._unsent or self._in_flight or self._tool_calls or self._ended)

    def add(self, episodes: Iterable[Episode]) -> None:
        self._sources.append(iter(episodes))

    def cancel(self, numbers: Collection[int]) -> None:
        """Drops these episodes, and every call that no other waits for. They never end."""
        self._cancelled.update(number for number in numbers if number >= self._count)
        self._ended = [ended for ended in self._ended if ended[0] not in numbers]
        self._tool_calls = deque(own for own in self._tool_calls if own[0].running.number not in numbers)
        for job in itertools.chain(self._in_flight, *self._unsent.values()):
            job.listeners = [listener for listener in job.listeners if listener.running.number not in numbers]
        self._stream.cancel(unwanted := {job for job in self._in_flight if not job.listeners})
        self._in_flight -= unwanted
        wanted = {key: [job for job in jobs if job.listeners] for key, jobs in self._unsent.items()}
        self._unsent = {key: jobs for key, jobs in wanted.items() if jobs}
        self._shared = {key: job for key, job in self._shared.items() if job.listeners or job.turn}

    def close(self) -> None:
        """Afterwards no tool is running, so what the episodes have opened may be closed."""
        concurrent.futures.wait([call for _, call in self._tool_calls if not call.cancel()])

    def step(self) -> list[tuple[int, Outcome]]:
        """The episodes that have ended, each with its number in the order in which they were added."""
        began = time.perf_counter()
        while self._stream.has_room:
            while self._may_be_joined and self._begin_next():
                pass
            if not self._unsent:
                break
            self._send(self._unsent.pop(next(iter(self._unsent))))
        if self._in_flight:
            replies: dict[Any, Reply] = self._stream.step()
            self._clock += (time.perf_counter() - began) / len(self._in_flight)
            self._in_flight -= replies.keys()
            for job, reply in replies.items():
                self._finish(job, reply)
        has_other_work = self._sources or self._unsent or self._in_flight
        for _ in range(len(self._tool_calls) - (_MOST_TOOL_CALLS if has_other_work else 0)):
            self._take_tool_result()
        ended, self._ended = self._ended, []
        return ended

    @property
    def _may_be_joined(self) -> bool:
        """Whether there is no call to send, or the next is one of the newest episode, whose copies may follow."""
        first = next(iter(self._unsent.values()), None)
        if first is None:
            return len(self._tool_calls) <= _MOST_TOOL_CALLS
        return first[-1].listeners[0].running.number == self._count - 1

    def _begin_next(self) -> bool:
        while self._sources:
            if (episode := next(self._sources[0], None)) is not None:
                self._count += 1
                if self._count - 1 not in self._cancelled:
                    self._advance(_Running(self._count - 1, episode, episode.state))
                return True
            self._sources.popleft()
        return False

    def _advance(self, running: _Running) -> None:
        """Tells the agent its replies, for as long as it has them all."""
        episode = running.episode
        while None not in running.awaited:
            latest = [one for one in running.awaited if one]
            running.turns += [one for one in latest if isinstance(one, Turn)]
            errors = (one.reply.error if isinstance(one, Turn) else one.error for one in latest)
            if error := next(filter(None, errors), None):
                self._ended.append((running.number, Outcome(episode.id, None, tuple(running.turns), error)))
                return
            running.state, wanted = episode.step(running.state, tuple(one.observation for one in latest))
            if isinstance(wanted, str) or not wanted:
                response = wanted if isinstance(wanted, str) else None
                outcome = Outcome(episode.id, response, tuple(running.turns), state=running.state)
                self._ended.append((running.number, outcome))
                return
            running.awaited = [self._ask(_Listener(running, place), call) for place, call in enumerate(wanted)]

    def _take_tool_result(self) -> None:
        (running, place), call = self._tool_calls.popleft()
        try:
            running.awaited[place] = _ToolResult(call.result())
        except UserError as error:
            running.awaited[place] = _ToolResult(None, str(error))
        self._advance(running)

    def _ask(self, listener: _Listener, call: Call | ToolCall) -> Turn | None:
        """The turn, if an identical call has been answered already."""
        if isinstance(call, ToolCall):
            work = functools.partial(call.function, *call.arguments)
            self._tool_calls.append((listener, self._workers.submit("A tool", work, waits=True)))
            return None
        episode, turns = listener.running.episode, listener.running.turns
        sampling = episode.sampling
        sampling = sampling and dataclasses.replace(sampling, seed=sampling.seed + len(turns) + listener.place)
        job = new = _Job(episode, call, with_tokens(call, turns), sampling)
        if episode.scene and not sampling:
            job = self._shared.setdefault((episode.scene, call, job.prompt), job)
        if job is new:
            self._unsent.setdefault((id(episode.draw), call, job.prompt) if sampling else job, []).append(job)
        if not job.turn:
            job.listeners.append(listener)
        return job.turn

    def _send(self, jobs: Sequence[_Job]) -> None:
        episode, call, prompt = jobs[0].episode, jobs[0].call, jobs[0].prompt
        for job in jobs:
            job.began = self._clock
        wanted = episode.coordinates if getattr(self._model, "settings", {}).get(IN_PIXELS) else None
        try:
            images = tuple(map(episode.draw, call.views))
            if wanted:
                images = tuple(fitted(image, wanted, self._model.input_pixels) for image in images)
        except UserError as error:
            for job in jobs:
                self._finish(job, Reply("", error=str(error)))
            return
        for job in jobs:
            job.images = images if episode.keeps_images else ()
        recurs = bool(episode.recurs and call.views and episode.recurs(call.views[0]) and not wanted)
        request = Request(prompt, images, call.max_tokens, bool(call.choices), None, call.choices, recurs)
        self._stream.submit({job: dataclasses.replace(request, sampling=job.sampling) for job in jobs})
        self._in_flight.update(jobs)

    def _finish(self, job: _Job, reply: Reply) -> None:
        """The first episode that asked is charged the time."""
        turn = Turn(job.call, reply, self._clock - job.began, job.images)
        job.turn = dataclasses.replace(turn, seconds=0.0)
        listeners, job.listeners = job.listeners, []
        for running, place in listeners:
            running.awaited[place], turn = turn, job.turn
            self._advance(running)


@contextlib.contextmanager
def driving(model: Model, workers: Workers = Workers()) -> Iterator[Driver]:
    with open_stream(model) as stream, contextlib.closing(Driver(model, stream, workers)) as driver:
        yield driver


def stream_episodes(episodes: Iterable[Episode], model: Model) -> Iterator[tuple[int, Outcome]]:
    """Each episode's number and outcome, as it ends. `episodes` is read only as fast as the model takes calls."""
    with driving(model) as driver:
        driver.add(episodes)
        while not driver.is_idle:
            yield from driver.step()


def run_episodes(episodes: Iterable[Episode], model: Model) -> list[Outcome]:
    """Runs the episodes side by side, and gives their outcomes in order."""
    outcomes = dict(stream_episodes(episodes, model))
    return [outcomes[number] for number in range(len(outcomes))]
