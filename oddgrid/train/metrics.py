"""`metrics.jsonl`, and the same rows for TensorBoard."""

import contextlib
import math
import tempfile
import textwrap
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from oddgrid.distributed import hosts
from oddgrid.io import store
from oddgrid.io.errors import unwritable
from oddgrid.io.files import Json, flatten
from oddgrid.io.journal import Journal
from oddgrid.io.paths import is_remote


class Metrics:
    """Starts from the given rows: any others in the files belong to steps that will be run again.

    Every host has the rows, and the lead writes them.
    """

    def __init__(self, workdir: epath.Path, rows: Sequence[Json] = ()) -> None:
        path, self.rows = workdir / "metrics.jsonl", list(rows)
        self._writers = (
            (Journal(path, self.rows), _Board(workdir / "tensorboard", self.rows)) if hosts.is_lead() else ()
        )

    def write(self, *rows: Json) -> None:
        finite = [{k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in r.items()} for r in rows]
        self.rows += finite
        for writer in self._writers:
            writer.extend(finite)

    def flush(self) -> None:
        for writer in self._writers:
            writer.flush()

    def close(self) -> None:
        if self._writers:
            self._writers[1].close()


class _Board:
    """TensorBoard's files grow by appending, so remote ones are written here and uploaded.

    It writes in this thread. tensorboardX's own thread dies if the disk is full, and its queue then blocks for ever.
    """

    def __init__(self, folder: epath.Path, rows: Sequence[Json]) -> None:
        # It imports torch where that is installed, which takes seconds.
        from tensorboardX.event_file_writer import EventsWriter

        store.remove_folder(folder)
        self._folder, self._staging = folder, tempfile.TemporaryDirectory() if is_remote(folder) else None
        local = Path(self._staging.name if self._staging else folder)
        local.mkdir(exist_ok=True)
        self._events = EventsWriter(str(local / "events"))
        self.extend(rows)

    def flush(self) -> None:
        if self._staging:
            store.upload(Path(self._staging.name), self._folder)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # All is flushed, unless a write has failed and been reported.
            self._events.close()
        if self._staging:
            with self._staging:
                self.flush()

    def extend(self, rows: Sequence[Json]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        try:
            for row in rows:
                for summary in _summaries(row):
                    self._events.write_event(Event(wall_time=time.time(), step=row["step"], summary=summary))
            self._events.flush()
        except OSError as error:
            raise unwritable(self._folder, error, "The checkpoints are intact.") from error


def _summaries(row: Json) -> Iterator[Any]:
    from tensorboardX import summary

    phase = "warmup" if row["stage"] == "warmup" else "grpo"
    for key, value in flatten(row).items():
        if key != "step" and isinstance(value, int | float):
            yield summary.scalar(f"{phase}/{key}", value)
        elif isinstance(value, list):
            # Indented, because TensorBoard would otherwise render a reply as Markdown.
            yield summary.text(f"{phase}/{key}", textwrap.indent("\n".join(map(str, value)), "    "))
