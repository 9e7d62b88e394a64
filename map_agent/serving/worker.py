"""The thread that feeds requests' episodes to the model as they come, and drops those that nobody waits for."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

from oddgrid.rollout import Episode, Model, Outcome
from oddgrid.rollout.driver import driving


@dataclass(eq=False)
class _Job:
    episodes: Sequence[Episode]
    future: Future[list[Outcome]] = field(default_factory=Future)


class Worker:
    def __init__(self, model: Model) -> None:
        self._model, self._jobs = model, queue.SimpleQueue[_Job | None]()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, episodes: Sequence[Episode]) -> Future[list[Outcome]]:
        """Cancelling the future stops the episodes."""
        self._jobs.put(job := _Job(episodes))
        return job.future

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while first := self._jobs.get():
            owners: dict[int, _Job] = {}
            if error := self._attempt(first, owners, takes_more=True):
                # One request must not fail those beside it, so each is tried again alone.
                for job in (jobs := dict.fromkeys(owners.values()) or [first]):
                    if own := error if len(jobs) == 1 else self._attempt(job, {}, takes_more=False):
                        with contextlib.suppress(InvalidStateError):  # Its client has left.
                            job.future.set_exception(own)

    def _attempt(self, first: _Job, owners: dict[int, _Job], *, takes_more: bool) -> Exception | None:
        try:
            self._run(first, owners, takes_more=takes_more)
        except Exception as error:
            return error
        return None

    def _run(self, first: _Job, owners: dict[int, _Job], *, takes_more: bool) -> None:
        """Until nothing is left to do. `owners` has each running episode's job, by the driver's numbers."""
        numbers, arrived, ended = itertools.count(), [first], dict[_Job, dict[int, Outcome]]()
        with driving(self._model) as driver:
            while arrived or not driver.is_idle:
                for job in arrived:
                    owners |= {next(numbers): job for _ in job.episodes}
                    driver.add(job.episodes)
                if unwanted := {number for number, job in owners.items() if job.future.cancelled()}:
                    driver.cancel(unwanted)
                    for number in unwanted:
                        ended.pop(owners.pop(number), None)
                for number, outcome in driver.step():
                    ended.setdefault(job := owners.pop(number), {})[number] = outcome
                    if len(ended[job]) == len(job.episodes):
                        with contextlib.suppress(InvalidStateError):
                            job.future.set_result([own for _, own in sorted(ended.pop(job).items())])
                arrived = self._arrived() if takes_more else []

    def _arrived(self) -> list[_Job]:
        jobs = [self._jobs.get() for _ in range(self._jobs.qsize())]
        if None in jobs:
            self._jobs.put(None)  # For `_work`, which it ends.
        return [job for job in jobs if job]
