"""SIGTERM and Ctrl-C: the first asks for an orderly stop, and a second insists."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

from oddgrid.distributed import hosts
from oddgrid.io import terminal

_STOPS = (signal.SIGTERM, signal.SIGINT)
_ECHO_SECONDS = 0.1  # A launcher may pass on a signal that its whole process group has had already.


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Defers the first signal. Yields a function that tells every host which signal any of them received, or 0."""
    received, when = 0, 0.0

    def handle(number: int, _: object) -> None:
        nonlocal received, when
        if not received:
            received, when = number, time.monotonic()
        elif time.monotonic() - when > _ECHO_SECONDS:
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            os._exit(128 + number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            reader, writer = socket.socketpair()
            stack.enter_context(writer).setblocking(False)
            threading.Thread(target=_watch, args=(reader,), daemon=True).start()
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False))
            for number in _STOPS:
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield lambda: max(hosts.gather(int(received)))


def _watch(signals: socket.socket) -> None:
    """Python runs a handler only between two statements, so none runs while compiled code hangs. This thread does."""
    first = None
    with signals:
        while number := signals.recv(1):
            if number[0] in _STOPS and first is None:
                first = time.monotonic()
                terminal.say("Stopping after this step, to save it. Signal again to end at once.", stderr=True)
            elif number[0] == signal.SIGTERM and first and time.monotonic() - first > _ECHO_SECONDS:
                os._exit(128 + signal.SIGTERM)
