"""A JSON Lines file that grows by whole rows and survives a kill."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from etils import epath

from oddgrid.io.errors import UserError, unwritable
from oddgrid.io.files import Json, json_lines, write_atomically
from oddgrid.io.paths import PathLike, is_remote

_SECONDS_BETWEEN_UPLOADS = 30


def read_journal(path: PathLike) -> list[Json]:
    """The complete rows. Text after the last line end is a write that was cut short, and is left out."""
    return list(journal_rows(path))


def journal_rows(path: PathLike) -> Iterator[Json]:
    """As `read_journal`, one row at a time."""
    if not epath.Path(path).exists():
        return
    with epath.Path(path).open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                yield from [json.loads(line)] if line.strip() and line.endswith(b"\n") else []
            except ValueError as error:
                raise UserError(f"{path}, line {number}: not valid JSON. Delete that line to go on.") from error


class Journal:
    """Appends to a file that starts with the given rows. A remote file is uploaded whole, now and then."""

    def __init__(self, path: PathLike, rows: Iterable[Json] = ()) -> None:
        self._path = path
        self.rows, self._stored, self._rewritten = list(rows), 0, 0.0
        self._rewrite()

    def extend(self, rows: Iterable[Json]) -> None:
        self.rows += rows
        if not is_remote(self._path) or time.monotonic() - self._rewritten >= _SECONDS_BETWEEN_UPLOADS:
            self.flush()

    def flush(self) -> None:
        """Afterwards every row is stored."""
        if self._stored == len(self.rows):
            return
        if is_remote(self._path):
            self._rewrite()
            return
        try:
            with Path(self._path).open("a", encoding="utf-8", newline="\n") as file:
                file.write(json_lines(self.rows[self._stored :]))
                file.flush()
                os.fsync(file.fileno())  # Or a checkpoint could outlive the rows before it.
        except OSError as error:
            raise unwritable(self._path, error, "Its earlier rows are intact.") from error
        self._stored = len(self.rows)

    def _rewrite(self) -> None:
        write_atomically(self._path, json_lines(self.rows))
        self._stored, self._rewritten = len(self.rows), time.monotonic()
