"""A run's progress as it is stored: metric rows, checkpoints that each hold the rows before them, and the best weights.

Row `step` of a phase describes the weights after that many steps, so a phase of N steps has N + 1 rows. A checkpoint
is numbered by the rows before it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oddgrid.distributed import hosts
from oddgrid.distributed.checkpoints import Checkpoints, Saved
from oddgrid.io import store, terminal
from oddgrid.io.files import Json
from oddgrid.io.journal import read_journal
from oddgrid.train.settings import Settings
from oddgrid.train.workdir import migration
from oddgrid.train.workdir.folder import Workdir
from oddgrid.vlm.model import Weights

WARMUP, MAIN = "warmup", "grpo"  # As checkpoints name the phases, whatever the main one's algorithm is.


class Position(NamedTuple):
    """The next row to be written."""

    phase: str
    step: int


class Resumed(NamedTuple):
    state: Any
    position: Position
    rows: list[Json]


class Progress:
    """All hosts call every method."""

    def __init__(self, folder: Workdir, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._checkpoints = Checkpoints(folder.checkpoints, settings.checkpoint.keep)
        self._best = Checkpoints(folder.best, keep=1)
        self._best_number, self._best_rank, self.lost_rows = 0, list[float](), 0

    def has_checkpoint(self) -> bool:
        return bool(hosts.on_lead(self._checkpoints.numbers))

    def resume(self, shapes: Callable[[str], Any]) -> Resumed | None:
        """What the newest sound checkpoint holds, if there is one. `shapes` takes a phase's name."""
        folder, steps = self._folder, self._settings.grpo.steps
        if not (saved := self._checkpoints.restore_newest(lambda notes: shapes(notes["phase"]))):
            hosts.on_lead(lambda: folder.give_steps(steps, None))
            hosts.on_lead(lambda: None if folder.holds_export() else store.remove_folder(folder.best))
        for number, notes in hosts.on_lead(self._best.notes)[:1]:
            self._best_number, self._best_rank = number, notes["rank"]
        return self._resumed(saved) if saved else None

    def save(self, state: Any, position: Position, rows: Sequence[Json], *, final: bool = False) -> None:
        """`final` says that the last row made no update, so the weights are those of the step before `position`."""
        self._best.wait()
        notes = {**position._asdict(), "final": final, "rows": rows}
        self._checkpoints.save(self.lost_rows + len(rows), state, notes)

    def keep_if_best(self, trainable: Weights, step: int, scores: Json) -> None:
        """By validation accuracy, and then by reward. Scores from before an accepted change do not compare."""
        changes = len(hosts.on_lead(self._folder.accepted_changes))
        rank = [changes, scores["val_accuracy"], scores["val_reward"]]
        if self._settings.checkpoint.best and rank > self._best_rank:
            self._checkpoints.wait()
            self._best_number, self._best_rank = self._best_number + 1, rank
            notes = {"phase": MAIN, "step": step, "final": False, "rank": rank}
            self._best.save(self._best_number, {"trainable": trainable}, notes)

    def wait(self) -> None:
        self._best.wait()
        self._checkpoints.wait()

    def close(self) -> None:
        try:
            self._best.close()
        finally:
            self._checkpoints.close()

    def _resumed(self, saved: Saved) -> Resumed:
        folder, steps, notes, count = self._folder, self._settings.grpo.steps, saved.notes, saved.number
        position, taken = Position(notes["phase"], notes["step"]), hosts.on_lead(lambda: steps_taken(notes, folder))
        is_main = position.phase == MAIN
        hosts.on_lead(lambda: folder.give_steps(steps, taken if is_main else 0))
        rows = notes["rows"] if "rows" in notes else hosts.on_lead(lambda: read_journal(folder.metrics))
        if taken < position.step and (position.step <= steps or len(rows) < count):  # Its last row is made again.
            position, count = Position(MAIN, taken), count - 1
        rows = [row for row in rows if _precedes(row, position)]
        if lost := count - len(rows):
            terminal.warn(f"{folder.metrics} was cut short and lacks {lost} row(s). The weights are intact.")
        self.lost_rows = lost
        return Resumed(saved.state, position, rows)


def _precedes(row: Json, position: Position) -> bool:
    phase = WARMUP if row["stage"] == WARMUP else MAIN
    return row["step"] < position.step if phase == position.phase else phase == WARMUP


def steps_taken(notes: Json, folder: Workdir) -> int:
    """By the weights of a checkpoint, in its phase."""
    is_final = migration.is_final(notes, notes["phase"] == MAIN, folder.steps_given()[0])
    return notes["step"] - 1 if is_final else notes["step"]
