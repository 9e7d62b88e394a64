"""The exceptions that mean something other than "report a bug"."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input. The message names the file, record and cause; commands print it without a traceback."""


class Stopped(Exception):
    """A run was asked to stop by SIGTERM, and has saved its state. Ctrl-C saves too, and raises its own."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, with the nearest match if there is one."""
    known = list(known)
    near = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    hint = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known)}."
    return UserError(f"Unknown {kind} {name!r}. {hint}")


def unwritable(path: object, error: OSError, assurance: str = "") -> UserError:
    """The error for a failed write. `assurance` says what is still intact."""
    return UserError(f"{path}: cannot be written ({error.strerror}). {assurance}".rstrip())


def require(condition: object, message: str) -> None:
    """Raises `UserError` unless the condition holds."""
    if not condition:
        raise UserError(message)


def first_line(error: BaseException) -> str:
    """A library's exception, cut to what fits inside one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
