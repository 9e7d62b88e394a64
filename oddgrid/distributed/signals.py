"""SIGTERM and Ctrl-C: the first asks for an orderly stop, and a second insists."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from oddgrid.distributed import hosts

_STOPS = (signal.SIGTERM, signal.SIGINT)
_ECHO_SECONDS = 0.1  # A launcher may pass on a signal that its whole process group has had already.


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Puts off the first signal. The function gives, alike on all hosts, a signal that one of them has had, or 0."""
    received, when = 0, 0.0

    def handle(number: int, _: object) -> None:
        nonlocal received, when
        if not received:
            received, when = number, time.monotonic()
            with contextlib.suppress(OSError):  # Not `print`, which the interrupted code may be inside.
                os.write(2, b"\nStopping after this step, to save it. Signal again to end at once.\n")
        elif time.monotonic() - when > _ECHO_SECONDS:
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    catches = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in _STOPS if catches}
    try:
        yield lambda: max(hosts.gather(int(received)))
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
