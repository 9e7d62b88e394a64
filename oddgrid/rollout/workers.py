"""Calls users' rewards and tools, which may be slow and may fail, beside decoding."""

import asyncio
import functools
import inspect
import json
import site
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from oddgrid.io.errors import UserError, first_line
from oddgrid.rollout.refusals import Refusal

Result = TypeVar("Result")

_FIRST_PAUSE = 0.25  # Seconds before the second attempt. Each later pause is twice as long.
_LEAST_WAIT, _MOST_WORK = (
    0.05,
    0.1,
)  # A call has waited if it took these seconds, and computed for less than this share.
_BUGS = (TypeError, ValueError, LookupError, NameError, AttributeError, ArithmeticError, AssertionError, ImportError)
_LIBRARIES = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), *site.getsitepackages(), "<frozen")

_waiting: set[Hashable] = set()  # The functions that have been seen to wait.


@dataclass(frozen=True)
class Workers:
    """Calls a function on this thread until it is seen to wait, as for a server, and from then on in a pool.

    A function that only computes gains nothing from threads, and may not work in one: math-verify does not.
    """

    limit: int = 64  # Calls at a time. With 1, no thread is used.
    attempts: int = 6

    def submit(self, what: str, call: Callable[[], Result], *, waits: bool = False) -> Future[Result]:
        """`what` names the call in an error. `waits` says that it belongs in the pool from the start."""
        function = _function_of(call)
        if self.limit > 1 and (waits or function in _waiting or inspect.iscoroutinefunction(function)):
            return _pool(self.limit).submit(self.call, what, call)
        future = Future[Result]()
        try:
            future.set_result(self.call(what, call))
        except UserError as error:
            future.set_exception(error)
        return future

    def call(self, what: str, call: Callable[[], Result]) -> Result:
        """Tries again after a failure that may pass. Any other becomes a `UserError` that names the user's line."""
        attempt = 1
        while True:
            try:
                return _timed(call)
            except UserError:
                raise
            except Exception as error:
                if attempt >= self.attempts or not _may_pass(error):
                    raise UserError(f"{what} failed{_describe(error, attempt)}") from error
            time.sleep(_FIRST_PAUSE * 2 ** (attempt - 1))
            attempt += 1


@dataclass(frozen=True)
class Pending(Generic[Result]):
    """A value that is made of the results of calls, once all have returned."""

    calls: Sequence[Future[Any]]
    combine: Callable[[], Result]  # It waits for them.

    @property
    def is_done(self) -> bool:
        return all(call.done() for call in self.calls)


def _timed(call: Callable[[], Any]) -> Any:
    began, worked = time.perf_counter(), time.thread_time()
    result = call()
    if inspect.iscoroutine(result):
        result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
    seconds = time.perf_counter() - began
    if seconds > _LEAST_WAIT and time.thread_time() - worked < _MOST_WORK * seconds:
        _waiting.add(_function_of(call))
    return result


def _function_of(call: Callable[..., Any]) -> Any:
    """What all calls of one function have in common, whatever their arguments and their `self`."""
    while isinstance(call, functools.partial):
        call = call.func
    return getattr(call, "__func__", call) if inspect.isroutine(call) else type(call).__call__


def _may_pass(error: Exception) -> bool:
    """By its HTTP status, wherever its client keeps that. Without one, anything may pass but what marks a bug."""
    places = (error, "status_code"), (getattr(error, "response", None), "status_code"), (error, "status")
    for status in (getattr(holder, name, None) for holder, name in places):
        if isinstance(status, int):
            return Refusal("", status).is_retryable
    return isinstance(error, json.JSONDecodeError) or not isinstance(error, (*_BUGS, FileNotFoundError))


def _describe(error: Exception, attempts: int) -> str:
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    times = f" {attempts} times" if attempts > 1 else ""
    where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
    return f"{times}{where}: {type(error).__name__}: {first_line(error).rstrip('.')}."


@functools.cache
def _pool(limit: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(limit, "oddgrid-call")


_loop_lock = threading.Lock()


def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all coroutines, since an asynchronous client belongs to the loop in which it was first used."""
    with _loop_lock:
        return _started_loop()


@functools.cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
