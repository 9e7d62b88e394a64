"""Keeps a model's replies on disk as they come, so that a command that was stopped need not ask again."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from map_agent.imagery.geometry import Size
from oddgrid.io.files import Json
from oddgrid.io.journal import Journal, read_journal
from oddgrid.io.paths import digest
from oddgrid.rollout import Model, Reply, Request
from oddgrid.rollout.streams import Stream, open_stream

_KEPT = ("text", "prompt_tokens", "reply_tokens", "first_token", "tokens", "finish_reason", "refused", "prefill")


class Remembering:
    """A `Model`. It knows a reply by the other model's settings, the prompt and the very pixels."""

    def __init__(self, model: Model, path: Path) -> None:
        self._model, self._journal = model, Journal(path, read_journal(path))
        self.batch_size, self.settings = model.batch_size, model.settings
        self.known = {row["key"]: row for row in self._journal.rows}

    def input_pixels(self, size: Size) -> int:
        return self._model.input_pixels(size)

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        replies: dict[Hashable, Reply] = {}
        with self.stream() as stream:
            for number, request in enumerate(requests):
                stream.submit({number: request})
            while len(replies) < len(requests):
                replies |= stream.step()
        return [replies[number] for number in range(len(requests))]

    @contextlib.contextmanager
    def stream(self) -> Iterator["_Stream"]:
        with open_stream(self._model) as inner:
            yield _Stream(inner, self.settings, self.known, self._journal)


class _Stream:
    def __init__(self, inner: Stream, settings: Json, known: dict[str, Json], journal: Journal) -> None:
        self._inner, self._settings, self._known, self._journal = inner, digest(settings), known, journal
        self._keys: dict[Hashable, str] = {}  # Of the requests that the model is working on.
        self._ready: dict[Hashable, Reply] = {}

    @property
    def has_room(self) -> bool:
        return self._inner.has_room

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        for name, request in requests.items():
            pictures = [(image.size, digest(image.tobytes())) for image in request.images]
            key = digest([self._settings, repr(request.prompt), request.max_tokens, request.choices, pictures])
            if row := self._known.get(key):
                fields: Json = {one: tuple(row[one]) if isinstance(row[one], list) else row[one] for one in _KEPT}
                self._ready[name] = Reply(**fields)
            else:
                self._keys[name] = key
                self._inner.submit({name: request})

    def cancel(self, names: Iterable[Hashable]) -> None:
        self._inner.cancel([name for name in names if self._keys.pop(name, None)])

    def step(self) -> dict[Hashable, Reply]:
        replies = self._inner.step() if self._keys else {}
        for name, reply in replies.items():
            key = self._keys.pop(name)
            if not reply.error:
                self._known[key] = {"key": key} | {field: getattr(reply, field) for field in _KEPT}
                self._journal.extend([self._known[key]])
        ready, self._ready = self._ready, {}
        return ready | replies
