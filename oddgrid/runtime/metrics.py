"""`metrics.jsonl`, and the same rows for TensorBoard."""

import math
import textwrap
from collections.abc import Sequence

from etils import epath

from oddgrid.runtime.errors import require
from oddgrid.runtime.files import Json, flatten
from oddgrid.runtime.journal import Journal, read_journal


class Metrics:
    """Starts from the first `keep` stored rows: later ones belong to steps that will be run again."""

    def __init__(self, workdir: epath.Path, keep: int) -> None:
        import tensorboardX  # It imports torch where that is installed, which takes seconds.

        path, board = workdir / "metrics.jsonl", workdir / "tensorboard"
        rows = read_journal(path)[:keep]
        require(len(rows) == keep, f"{path} has {len(rows)} rows, but the checkpoint follows row {keep}.")
        self._journal = Journal(path, rows)
        if board.exists():
            board.rmtree()
        self._board = tensorboardX.SummaryWriter(str(board), flush_secs=15)
        self._plot(rows)

    @property
    def rows(self) -> list[Json]:
        return self._journal.rows

    def write(self, *rows: Json) -> None:
        finite = [{k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in r.items()} for r in rows]
        self._journal.extend(finite)
        self._plot(finite)

    def close(self) -> None:
        self._board.close()

    def _plot(self, rows: Sequence[Json]) -> None:
        for row in rows:
            phase = "warmup" if row["stage"] == "warmup" else "grpo"
            for key, value in flatten(row).items():
                if key != "step" and isinstance(value, int | float):
                    self._board.add_scalar(f"{phase}/{key}", value, row["step"])
                elif isinstance(value, list):
                    # Indented, because TensorBoard would otherwise render a reply as Markdown.
                    text = textwrap.indent("\n".join(map(str, value)), "    ")
                    self._board.add_text(f"{phase}/{key}", text, row["step"])
