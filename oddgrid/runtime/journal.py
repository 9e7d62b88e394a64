"""A JSON Lines file that grows by whole rows and survives a kill."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from etils import epath

from oddgrid.runtime.errors import UserError
from oddgrid.runtime.files import Json, PathLike, is_remote, json_lines, write_atomically


def read_journal(path: PathLike) -> list[Json]:
    """The complete rows. Text after the last line end is a write that was cut short, and is left out."""
    if not epath.Path(path).exists():
        return []
    *lines, _torn = epath.Path(path).read_bytes().split(b"\n")
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise UserError(f"{path}, line {number}: not valid JSON. Delete that line to go on.") from error
    return rows


class Journal:
    """Appends to a file that starts with the given rows."""

    def __init__(self, path: PathLike, rows: Iterable[Json] = ()) -> None:
        self._path = path
        self.rows = list(rows)
        write_atomically(path, json_lines(self.rows))

    def extend(self, rows: Iterable[Json]) -> None:
        rows = list(rows)
        self.rows += rows
        if is_remote(self._path):
            write_atomically(self._path, json_lines(self.rows))
        else:
            with Path(self._path).open("a", encoding="utf-8", newline="\n") as file:
                file.write(json_lines(rows))
                file.flush()
                os.fsync(file.fileno())  # Or a checkpoint could outlive the rows before it.
