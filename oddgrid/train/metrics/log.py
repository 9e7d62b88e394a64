"""`metrics.jsonl` and `rollouts.jsonl`, and the same metrics for TensorBoard, trackers and a callback."""

import contextlib
import copy
import math
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from oddgrid.distributed import hosts
from oddgrid.io import store
from oddgrid.io.errors import unwritable
from oddgrid.io.files import Json
from oddgrid.io.journal import Journal, read_journal
from oddgrid.io.paths import is_remote
from oddgrid.train.metrics.trackers import Tracker, scalars
from oddgrid.train.settings import Settings
from oddgrid.train.workdir.folder import Workdir

Callback = Callable[[Json], object]


class Metrics:
    """Starts from the given rows: any others in the files belong to steps that will be run again.

    Every host has the rows, and the lead writes them.
    """

    def __init__(self, workdir: Workdir, settings: Settings, rows: Sequence[Json], callback: Callback | None) -> None:
        self.rows, self._callback = list(rows), callback
        self._journals: list[Journal] = []
        self._trackers: list[Tracker] = []
        self._board: _Board | None = None
        if hosts.is_lead():
            last = max((row["step"] for row in rows if row["stage"] != "warmup"), default=-1)
            groups = [group for group in read_journal(workdir.rollouts) if group["step"] <= last]
            self._journals = [Journal(workdir.metrics, self.rows), Journal(workdir.rollouts, groups)]
            self._board = _Board(workdir.root / "tensorboard", self.rows)
            self._trackers = [Tracker(name, settings, workdir) for name in settings.logging.tracker_names]

    def write(self, *rows: Json) -> None:
        finite = [{k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in r.items()} for r in rows]
        self.rows += finite
        if self._board:
            self._journals[0].extend(finite)
            self._board.extend(finite)
            for tracker in self._trackers:
                tracker.extend(finite)
        if self._board and self._callback:
            for row in finite:
                self._callback(copy.deepcopy(row))

    def write_groups(self, step: int, groups: Sequence[Json]) -> None:
        if self._journals:
            self._journals[1].extend({"step": step, **group} for group in groups)

    def flush(self) -> None:
        for journal in self._journals:
            journal.flush()
        if self._board:
            self._board.flush()

    def __enter__(self) -> "Metrics":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for tracker in self._trackers:
            tracker.close(has_failed=failure is not None)
        if self._board:
            self._board.close()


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

    phase, numbers = scalars(row)
    yield from map(summary.scalar, numbers, numbers.values())
    for key, value in row.items():
        if isinstance(value, list):
            # Indented, because TensorBoard would otherwise render a reply as Markdown.
            yield summary.text(f"{phase}/{key}", textwrap.indent("\n".join(map(str, value)), "    "))
