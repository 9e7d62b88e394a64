"""`metrics.jsonl`, and the same rows for TensorBoard."""

import math
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path

from etils import epath

from oddgrid.runtime import hosts, store
from oddgrid.runtime.errors import require
from oddgrid.runtime.files import Json, flatten
from oddgrid.runtime.journal import Journal, read_journal
from oddgrid.runtime.paths import is_remote


class Metrics:
    """Starts from the first `keep` stored rows: later ones belong to steps that will be run again.

    Every host has the rows, and the lead writes them.
    """

    def __init__(self, workdir: epath.Path, keep: int) -> None:
        path = workdir / "metrics.jsonl"
        self.rows: list[Json] = hosts.on_lead(lambda: read_journal(path)[:keep])
        require(len(self.rows) == keep, f"{path} has {len(self.rows)} rows, but the checkpoint follows row {keep}.")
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
    """TensorBoard's files grow by appending, so remote ones are written here and uploaded."""

    def __init__(self, folder: epath.Path, rows: Sequence[Json]) -> None:
        import tensorboardX  # It imports torch where that is installed, which takes seconds.

        store.remove_folder(folder)
        self._folder, self._staging = folder, tempfile.TemporaryDirectory() if is_remote(folder) else None
        self._board = tensorboardX.SummaryWriter(self._staging.name if self._staging else str(folder), flush_secs=15)
        self.extend(rows)

    def flush(self) -> None:
        if self._staging:
            self._board.flush()
            store.upload(Path(self._staging.name), self._folder)

    def close(self) -> None:
        self._board.close()
        if self._staging:
            with self._staging:
                store.upload(Path(self._staging.name), self._folder)

    def extend(self, rows: Sequence[Json]) -> None:
        for row in rows:
            phase = "warmup" if row["stage"] == "warmup" else "grpo"
            for key, value in flatten(row).items():
                if key != "step" and isinstance(value, int | float):
                    self._board.add_scalar(f"{phase}/{key}", value, row["step"])
                elif isinstance(value, list):
                    # Indented, because TensorBoard would otherwise render a reply as Markdown.
                    text = textwrap.indent("\n".join(map(str, value)), "    ")
                    self._board.add_text(f"{phase}/{key}", text, row["step"])
