"""An endpoint's calls in flight. Each goes out when there is a free slot, and none waits for a batch."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import anyio.from_thread

from oddgrid.rollout.models import Reply, Request
from oddgrid.rollout.refusals import Refusal

Result = tuple[Reply | Refusal, Hashable]  # With a key that is equal for prompts with the same pictures.

_PATIENCE = 0.05  # Seconds that a step waits for a reply, before the caller may add or cancel requests.


class EndpointStream:
    """A `Stream`. Refusals are held back until a batch of them, or a reply beside them, shows if the run must stop."""

    def __init__(
        self,
        start: Callable[[Request], concurrent.futures.Future[Result]],
        stop_if_hopeless: Callable[[list[Result]], None],
        room: int,
    ) -> None:
        self._start, self._stop_if_hopeless, self._room = start, stop_if_hopeless, room
        self._calls: dict[Hashable, concurrent.futures.Future[Result]] = {}
        self._refused: dict[Hashable, Result] = {}

    @property
    def has_room(self) -> bool:
        return len(self._calls) + len(self._refused) < self._room

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        self._calls |= {name: self._start(request) for name, request in requests.items()}

    def cancel(self, names: Iterable[Hashable]) -> None:
        for name in names:
            self._refused.pop(name, None)
            if call := self._calls.pop(name, None):
                call.cancel()

    def step(self) -> dict[Hashable, Reply]:
        concurrent.futures.wait(self._calls.values(), _PATIENCE, concurrent.futures.FIRST_COMPLETED)
        done = [name for name, call in self._calls.items() if call.done()]
        results = self._refused = self._refused | {name: self._calls.pop(name).result() for name in done}
        is_telling = any(isinstance(result, Reply) or result.is_fatal for result, _ in results.values())
        if not results or (self._calls and not is_telling):
            return {}
        self._refused = {}
        self._stop_if_hopeless(list(results.values()))
        return {
            name: Reply("", error=str(result)) if isinstance(result, Refusal) else result
            for name, (result, _) in results.items()
        }


@contextlib.contextmanager
def calling(
    client: Any, call: Callable[[Any, Request], Awaitable[Result]], concurrency: int
) -> Iterator[Callable[[Request], concurrent.futures.Future[Result]]]:
    """Gives a function that starts a call. They run on a thread of their own, since a notebook's has an event loop."""
    slots, started = asyncio.Semaphore(concurrency), set[concurrent.futures.Future[Result]]()

    async def in_turn(request: Request) -> Result:
        async with slots:
            return await call(client, request)

    def start(request: Request) -> concurrent.futures.Future[Result]:
        started.add(future := portal.start_task_soon(in_turn, request))
        future.add_done_callback(started.discard)
        return future

    with anyio.from_thread.start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        try:
            yield start
        finally:
            for future in list(started):
                future.cancel()
