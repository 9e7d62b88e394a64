"""What every command shares: flag types, and how it ends."""

import argparse
import ast
import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from oddgrid.runtime import terminal
from oddgrid.runtime.errors import UserError


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """Quietens the libraries, and turns bad input into one message and a non-zero exit."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Or it warns that PyTorch is absent.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("absl").setLevel(logging.ERROR)
    try:
        yield
    except (UserError, OSError) as error:
        terminal.say(f"error: {error}", stderr=True)
        sys.exit(1)
    except KeyboardInterrupt:
        terminal.say("Interrupted. Run the same command to go on.", stderr=True)
        sys.exit(130)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, not {text!r}")
    return int(text)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def literal(text: str) -> Any:
    """A number, truth value or tuple as typed on a command line; any other text as it is."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.strip().lower(), text.strip()))
    except (ValueError, SyntaxError):
        return text


def boolean(text: str) -> bool:
    if literal(text) not in (True, False):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return bool(literal(text))
