"""A run's progress as it is stored: metric rows, and checkpoints that each hold the rows before them.

Row `step` of a phase describes the weights after that many steps, so a phase of N steps has N + 1 rows. A checkpoint
is numbered by the rows before it.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from oddgrid.distributed import hosts
from oddgrid.distributed.checkpoints import Checkpoints, Saved
from oddgrid.io import terminal
from oddgrid.io.files import Json
from oddgrid.io.journal import read_journal
from oddgrid.train.metrics import Callback, Metrics
from oddgrid.train.phases import MAIN, WARMUP
from oddgrid.train.programs import TrainState
from oddgrid.train.run import Run
from oddgrid.train.workdir import Workdir


class Position(NamedTuple):
    """The next row to be written."""

    phase: str
    step: int
    validate_at: int | None = None  # Under `warmup.max_accuracy`, the step of the next validation.


@dataclass(frozen=True)
class Records:
    folder: Workdir
    metrics: Metrics
    checkpoints: Checkpoints
    lost_rows: int

    def save(self, state: TrainState, position: Position, *, final: bool = False) -> None:
        """`final` says that the last row made no update, so the weights are those of the step before `position`."""
        self.metrics.flush()
        notes = {**position._asdict(), "final": final, "rows": self.metrics.rows}
        self.checkpoints.save(self.lost_rows + len(self.metrics.rows), state, notes)


@contextlib.contextmanager
def open_records(
    run: Run,
    folder: Workdir,
    shapes: Callable[[str], TrainState],
    before_reading: Callable[[], None],
    callback: Callback | None,
) -> Iterator[tuple[Records, tuple[TrainState, Position] | None]]:
    """Also gives what the newest sound checkpoint holds, if there is one. `shapes` takes a phase's name."""
    with contextlib.closing(Checkpoints(folder.checkpoints, run.settings.checkpoint.keep)) as checkpoints:
        if hosts.on_lead(checkpoints.numbers):
            before_reading()
        resumed, rows, lost = [], list[Json](), 0
        if saved := checkpoints.restore_newest(lambda notes: shapes(notes["phase"])):
            position, rows, lost = _resume(saved, run, folder)
            resumed.append((saved.state, position))
        else:
            hosts.on_lead(lambda: folder.give_steps(run.settings.grpo.steps, None))
        del saved
        metrics, has_failed = Metrics(folder, run.settings, rows, callback), True
        try:
            yield Records(folder, metrics, checkpoints, lost), resumed.pop() if resumed else None
            has_failed = False
        finally:
            metrics.close(has_failed=has_failed)


def _resume(saved: Saved, run: Run, folder: Workdir) -> tuple[Position, list[Json], int]:
    """Where to go on, the rows before that, and how many more there should be."""
    notes, count = saved.notes, saved.number
    position = Position(notes["phase"], notes["step"], notes.get("validate_at"))
    # Version 1 of the checkpoint has neither of these.
    final = notes.get("final", position.phase == MAIN and position.step > run.steps_given[0])
    hosts.on_lead(
        lambda: folder.give_steps(run.settings.grpo.steps, (position.step - final) * (position.phase == MAIN))
    )
    rows = notes["rows"] if "rows" in notes else hosts.on_lead(lambda: read_journal(folder.metrics))
    if final and (position.step <= run.settings.grpo.steps or len(rows) < count):
        position, count = Position(MAIN, position.step - 1), count - 1
    rows = [row for row in rows if (row["stage"] != WARMUP, row["step"]) < (position.phase == MAIN, position.step)]
    if len(rows) < count:
        terminal.warn(f"{folder.metrics} was cut short and lacks {count - len(rows)} row(s). The weights are intact.")
    return position, rows, count - len(rows)
