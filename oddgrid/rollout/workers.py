"""Calls users' rewards and tools, which may be slow and may fail, beside decoding."""

import asyncio
import collections
import contextlib
import functools
import inspect
import json
import site
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from oddgrid.io.errors import UserError, first_line
from oddgrid.io.sources import closed_over, names_in
from oddgrid.rollout.refusals import Refusal

Result = TypeVar("Result")

_FIRST_PAUSE = 0.25  # Seconds before the second attempt. Each later pause is twice as long.
_LEAST_WAIT, _MOST_WORK = (
    0.01,
    0.1,
)  # A call has waited if it took these seconds, and computed for less than this share.
_WAITS = 2  # In a row, after which a function is taken to be one that waits.
# These keep time by signals, which only the main thread can take. A reward often hides that failure, and gives 0.
_MAIN_THREAD_ONLY = {"math_verify", "mathruler", "signal", "timeout_decorator", "verl"}
_BUGS = (TypeError, ValueError, LookupError, NameError, AttributeError, ArithmeticError, AssertionError, ImportError)
_LIBRARIES = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), *site.getsitepackages(), "<frozen")

_waits = collections.Counter[Hashable]()  # For each function's code, its latest calls in a row that have waited.


@dataclass(frozen=True)
class Workers:
    """Calls a function on this thread until it is seen to wait, as for a server, and from then on in a pool.

    A function that only computes gains nothing from threads, and may not be safe in them.
    """

    limit: int = 64  # Calls at a time. With 1, rewards stay on the main thread.
    attempts: int = 6

    def submit(self, what: str, call: Callable[[], Result], *, waits: bool = False) -> Future[Result]:
        """`what` names the call in an error. `waits` says that it belongs in the pool, where errors wait too."""
        function = _function_of(call)
        has_waited = _waits[_code_of(function)] >= _WAITS and not _needs_main_thread(function, set())
        if waits or (self.limit > 1 and (has_waited or inspect.iscoroutinefunction(function))):
            return _pool(self.limit).submit(self.call, what, call)
        future = Future[Result]()
        future.set_result(self.call(what, call))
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
    has_waited = seconds > _LEAST_WAIT and time.thread_time() - worked < _MOST_WORK * seconds
    if _waits[code := _code_of(_function_of(call))] < _WAITS:
        _waits[code] = _waits[code] + 1 if has_waited else 0
    return result


def _function_of(call: Callable[..., Any]) -> Any:
    """What all calls of one function have in common, whatever their arguments and their `self`."""
    while isinstance(call, functools.partial):
        call = call.func
    return getattr(call, "__func__", call) if inspect.isroutine(call) else type(call).__call__


def _code_of(function: Any) -> Hashable:
    return getattr(inspect.unwrap(function), "__code__", None)


def _needs_main_thread(value: Any, seen: set[int]) -> bool:
    """Whether it is from one of those libraries, or is a function that leads to one through the names that it uses."""
    package = str(value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")).partition(".")[0]
    if package in _MAIN_THREAD_ONLY:
        return True
    if not inspect.isfunction(value) or id(value) in seen or value.__code__.co_filename.startswith(_LIBRARIES):
        return False
    seen.add(id(value))
    names = names_in(value.__code__)
    used = [value.__globals__[name] for name in names & value.__globals__.keys()]
    used += [vars(module)[name] for module in filter(inspect.ismodule, used) for name in names & vars(module).keys()]
    is_imported_within = any(name.partition(".")[0] in _MAIN_THREAD_ONLY for name in names)
    return is_imported_within or any(_needs_main_thread(one, seen) for one in [*used, *closed_over(value)])


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """A failure of the user's code in the block becomes a `UserError` that names their line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{what} failed{_describe(error, 1)}") from error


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
