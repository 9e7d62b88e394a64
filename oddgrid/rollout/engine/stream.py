"""One caller's requests, on their way through the engine."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from oddgrid.io.errors import UserError
from oddgrid.rollout.engine.engine import Engine
from oddgrid.rollout.engine.sequences import Opening, Sequence
from oddgrid.rollout.models import Reply, Request

# Answers a request: it yields one or more sequences, goes on when they have all finished, and returns the answer.
Recipe = Generator[list[Sequence], None, Any]

_PREPARED_AHEAD = 8  # Prompts. It is not taken from the machine, because it changes the order of the batches.


@dataclass
class _Answering:
    name: Hashable
    recipe: Recipe
    unfinished: int = 0


class EngineStream:
    """A `Stream`. Prompts are prepared in the background, and still reach the engine in the order of `submit`."""

    def __init__(
        self,
        engine: Engine,
        streams: list["EngineStream"],
        lock: threading.RLock,
        prepare: Callable[[Request], Future[Opening]],
        recipe: Callable[[Hashable, Request, Opening], Recipe],
    ) -> None:
        """`streams` are those that are open on this engine, and `lock` guards them all."""
        self._engine, self._streams, self._lock, self._prepare, self._recipe = engine, streams, lock, prepare, recipe
        self._preparing: deque[tuple[Future[Opening], Mapping[Hashable, Request]]] = deque()
        self._answering: dict[Sequence, _Answering] = {}
        self._answers: dict[Hashable, Any] = {}
        self._has_cancelled = False

    def __enter__(self) -> "EngineStream":
        with self._lock:
            self._streams.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._streams.remove(self)
            if (self._answering or self._has_cancelled) and not self._streams:
                self._engine.reset()

    @property
    def has_room(self) -> bool:
        with self._lock:
            self._feed(leaving=_PREPARED_AHEAD - 1)
            return len(self._preparing) < _PREPARED_AHEAD

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        with self._lock:
            self._preparing.append((self._prepare(next(iter(requests.values()))), requests))

    def cancel(self, names: Iterable[Hashable]) -> None:
        """A sequence that the engine has already ends at its next token."""
        with self._lock:
            names = set(names)
            kept = ((opening, {n: one for n, one in own.items() if n not in names}) for opening, own in self._preparing)
            self._preparing = deque(entry for entry in kept if entry[1])
            self._answers = {name: answer for name, answer in self._answers.items() if name not in names}
            for sequence in [one for one, answering in self._answering.items() if answering.name in names]:
                sequence.limit, self._has_cancelled = len(sequence.tokens) + 1, True
                del self._answering[sequence]

    def step(self) -> dict[Hashable, Any]:
        with self._lock:
            self._feed(leaving=0)
            if not self._answers:
                self._step_engine()
            answers, self._answers = self._answers, {}
            return answers

    def run(self, groups: Iterable[Mapping[Hashable, Request]]) -> dict[Hashable, Any]:
        """Submits each group when there is room for it, and gives all the answers."""
        answers: dict[Hashable, Any] = {}
        for requests in groups:
            while not self.has_room:
                answers |= self.step()
            self.submit(requests)
        while self._preparing or self._answering or self._answers:
            answers |= self.step()
        return answers

    def _feed(self, leaving: int) -> None:
        while len(self._preparing) > leaving and self._engine.is_hungry:
            future, requests = self._preparing.popleft()
            try:
                self._engine.check(opening := future.result())
            except UserError as error:  # It fails alone, and the others go on.
                self._answers |= dict.fromkeys(requests, Reply("", error=str(error)))
            else:
                self._advance([_Answering(name, self._recipe(name, one, opening)) for name, one in requests.items()])

    def _step_engine(self) -> None:
        if self._answering and self._engine.is_idle:
            raise RuntimeError("The engine dropped these requests, after a failure or a change of weights.")
        try:
            finished = self._engine.step()
        except BaseException:  # A launch that failed may have taken the cache with it.
            self._engine.reset()
            raise
        for stream in self._streams:
            for answering in [stream._answering.pop(one) for one in finished if one in stream._answering]:
                answering.unfinished -= 1
                if not answering.unfinished:
                    stream._advance([answering])

    def _advance(self, group: list[_Answering]) -> None:
        """Takes the next step of recipes that share an opening."""
        sequences = []
        for answering in group:
            try:
                own = next(answering.recipe)
            except StopIteration as end:
                self._answers[answering.name] = end.value
            else:
                answering.unfinished = len(own)
                self._answering |= dict.fromkeys(own, answering)
                sequences += own
        if sequences:
            self._engine.add(sequences)
