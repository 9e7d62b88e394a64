"""A model as a stream: requests go in at any time, and replies come out as they are ready."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Protocol

from oddgrid.rollout.models import Model, Reply, Request


class Stream(Protocol):
    @property
    def has_room(self) -> bool:
        """Whether more requests now would keep the model busier. Holding others back bounds the pixels held."""

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        """Takes requests that differ only in their `sampling`, each under a name of the caller's."""

    def cancel(self, names: Iterable[Hashable]) -> None:
        """Stops work on these requests, whose replies are then never given."""

    def step(self) -> dict[Hashable, Reply]:
        """Does some work, and gives the replies that it finished, which may be none."""


class _InBatches:
    """For a model that can only `answer` a list."""

    def __init__(self, model: Model) -> None:
        self._model, self._batch, self._prompts = model, dict[Hashable, Request](), 0

    @property
    def has_room(self) -> bool:
        return self._prompts < self._model.batch_size

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        self._batch |= requests
        self._prompts += 1

    def cancel(self, names: Iterable[Hashable]) -> None:
        for name in names:
            self._batch.pop(name, None)

    def step(self) -> dict[Hashable, Reply]:
        batch, self._batch, self._prompts = self._batch, {}, 0
        return dict(zip(batch, self._model.answer(list(batch.values())), strict=True))


@contextlib.contextmanager
def open_stream(model: Model) -> Iterator[Stream]:
    """The model's own, if it has a method `stream`."""
    with model.stream() if hasattr(model, "stream") else contextlib.nullcontext(_InBatches(model)) as stream:
        yield stream
