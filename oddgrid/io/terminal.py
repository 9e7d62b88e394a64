"""What the commands print. Text from users and models is shown as text, never as markup or escapes."""

import contextlib
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import rich.box
import rich.console
import rich.progress
import rich.table

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 15
_LONGEST_SILENCE = 30
_WIDE = 10_000  # Columns for a table, so that no name or figure is ever cut short.


@dataclass(frozen=True)
class Table:
    """Formatted cells, for the terminal and for report pages."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


_muted = threading.Event()


def mute() -> None:
    """For all hosts but one, whose output would be merged with it. Errors are still shown."""
    _muted.set()


def _console(stderr: bool = False, width: int | None = None) -> rich.console.Console:
    plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
    return rich.console.Console(stderr=stderr, width=width, quiet=_muted.is_set(), **plain)


def printable(text: str) -> str:
    """The text with control characters spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str, *, stderr: bool = False) -> None:
    _console(stderr).print(printable(text), soft_wrap=True)


def warn(text: str) -> None:
    say(f"warning: {text}", stderr=True)


def error(text: str) -> None:
    print(f"error: {printable(text)}", file=sys.stderr, flush=True)


def show(table: Table) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, column in enumerate(table.columns):
        grid.add_column(printable(column), justify="right" if index else "left")
    for row in table.rows:
        grid.add_row(*map(printable, row))
    say(f"\n{table.title}")
    _console(width=_WIDE).print(grid)
    for note in table.notes:
        say(note)


_listeners: list[Callable[[str], None]] = []


def note_work(text: str) -> None:
    """Says what holds up the progress that is being shown, if any is, until that next advances."""
    for listener in _listeners[-1:]:
        listener(text)


@contextlib.contextmanager
def _listening(listener: Callable[[str], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


class Advance(Protocol):
    def __call__(self, done: int, status: str = "") -> None: ...


@contextlib.contextmanager
def progress(label: str, total: int, start: int = 0) -> Iterator[Advance]:
    """A bar with the time left on a terminal; a line now and then in a log file."""
    console = _console(stderr=True)
    if not console.is_terminal:
        with (
            _progress_lines(label, total, start) as advance,
            _listening(lambda text: say(f"{label}: {text}", stderr=True)),
        ):
            yield advance
        return
    columns = (
        rich.progress.TextColumn(label, markup=False),
        rich.progress.BarColumn(bar_width=16),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.TimeRemainingColumn(),
    )
    with rich.progress.Progress(*columns, console=console, refresh_per_second=2, speed_estimate_period=600) as bar:
        task = bar.add_task("", total=total, completed=start)
        with _listening(lambda text: bar.update(task, description=text)):
            yield lambda done, status="": bar.update(task, completed=done, description=printable(status))


@contextlib.contextmanager
def _progress_lines(label: str, total: int, start: int) -> Iterator[Advance]:
    marks: list[tuple[float, int]] = []  # The pace is taken from the first on, since compiling precedes that.
    newest, spoke, ended = (time.monotonic(), start), time.monotonic(), threading.Event()

    def advance(done: int, status: str = "") -> None:
        nonlocal newest, spoke
        now = time.monotonic()
        newest = now, done
        if not marks:
            marks.append(newest)
        elif done > marks[0][1] and (done == total or now - marks[-1][0] >= _SECONDS_BETWEEN_LINES):
            marks.append(newest)
            left, spoke = timedelta(seconds=round((now - marks[0][0]) / (done - marks[0][1]) * (total - done))), now
            say("  ".join(filter(None, [f"{label} {done}/{total}", status, f"{left} left"])), stderr=True)

    def break_silence() -> None:
        nonlocal spoke
        while not ended.wait(_LONGEST_SILENCE / 10):
            if (now := time.monotonic()) - spoke >= _LONGEST_SILENCE:
                (since, done), spoke = newest, now
                waited = f"  at work on the next for {now - since:.0f} s" * (now - since >= _LONGEST_SILENCE / 2)
                say(f"{label} {done}/{total}{waited}", stderr=True)

    threading.Thread(target=break_silence, daemon=True).start()
    try:
        yield advance
    finally:
        ended.set()
