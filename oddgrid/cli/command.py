"""What every command shares: flag types, and how it ends."""

import argparse
import ast
import contextlib
import difflib
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from oddgrid.distributed import process
from oddgrid.io import terminal
from oddgrid.io.errors import Stopped, UserError, first_line

_LESS_MEMORY = (
    "To use less in training, lower parallel.micro_batch or "
    "model.max_pixels, or set model.remat or model.lora_rank. "
    "To use less in evaluation, lower --max_pixels."
)


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """Quietens the libraries, and turns bad input into one message and a non-zero exit."""
    process.configure()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Or it warns that PyTorch is absent.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("absl").setLevel(logging.ERROR)
    logging.getLogger("absl").addFilter(_not_a_full_disk)
    try:
        yield
    except (UserError, OSError) as error:
        terminal.error(str(error))
        _exit(1)
    except Stopped as stop:
        terminal.say(f"{stop} Run the same command to go on.", stderr=True)
        sys.exit(143)
    except KeyboardInterrupt as stop:
        terminal.say(f"{str(stop) or 'Interrupted.'} Run the same command to go on.", stderr=True)
        _exit(130)
    except Exception as error:
        if re.search(r"RESOURCE_EXHAUSTED.*(memory|allocat)", str(error), re.IGNORECASE | re.DOTALL):
            terminal.error(f"A device ran out of memory ({first_line(error)}). {_LESS_MEMORY}")
            _exit(1)
        if not _among_hosts():
            raise
        traceback.print_exc()
        terminal.error(
            "This host has failed, or has lost contact with another. Run the same command on all hosts to go on."
        )
        _exit(1)


def _not_a_full_disk(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a traceback for that, which would bury our one message."""
    return not (record.exc_info and "No space left" in str(record.exc_info[1]))


def _among_hosts() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _exit(status: int) -> NoReturn:
    if _among_hosts():  # An orderly exit would wait for the others, who may be waiting for this one.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


class Parser(argparse.ArgumentParser):
    """Where a required flag is missing because it was mistyped, it says that and not that the flag is missing."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._given = sys.argv[1:] if args is None else args
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        missing = re.findall(r"--\w+", message.partition("arguments are required")[2])
        flags = [given for given in self._given if re.match(r"--[\w-]+(=|$)", given)]
        refuse_unknown(self, [given for given in flags if _likely_flag(self, given) in missing])
        super().error(message)


def _likely_flag(parser: argparse.ArgumentParser, argument: str) -> str | None:
    known = re.findall(r"^  (--\w+)", parser.format_help(), re.MULTILINE)
    return next(iter(difflib.get_close_matches(argument.partition("=")[0], known, n=1, cutoff=0.75)), None)


def unknown_argument(parser: argparse.ArgumentParser, argument: str) -> str:
    """A message that names the flag which was most likely meant."""
    near = _likely_flag(parser, argument)
    return f"Unknown argument {argument!r}. " + (f"Did you mean {near}?" if near else "See --help.")


def refuse_unknown(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    """As argparse's own refusal, without the screen of usage above it."""
    if arguments:
        terminal.error(unknown_argument(parser, arguments[0]))
        sys.exit(2)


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
