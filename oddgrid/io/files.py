"""Reading files as people save them, and writing ours so that a kill loses nothing."""

import contextlib
import errno
import hashlib
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from etils import epath

from oddgrid.io import store
from oddgrid.io.errors import UserError, first_line, require, unwritable
from oddgrid.io.paths import PathLike, is_remote

Json = dict[str, Any]


def resolve(path: PathLike) -> epath.Path:
    """An absolute path, with `~` expanded; or a remote one, ready for use."""
    if is_remote(path):
        store.connect(path)
        return epath.Path(path)
    return epath.Path(Path(path).expanduser().resolve())


def read_bytes(path: PathLike) -> bytes:
    try:
        return (resolve(path) if is_remote(path) else store.local_file(path)).read_bytes()
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or first_line(error)}).") from error


def read_text(path: PathLike) -> str:
    """UTF-8, with or without a byte-order mark, and with any line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def parse_json(text: str, path: PathLike, first: int = 1) -> Any:
    """`first` is the line of the file on which the text begins."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {first + error.lineno - 1}: not valid JSON ({error.msg}).") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, line {first}: not valid JSON ({first_line(error)}).") from error


def read_json(path: PathLike) -> Any:
    return parse_json(read_text(path), path)


def read_object(path: PathLike) -> Json:
    """Reads a JSON file that must hold one object."""
    value = read_json(path)
    if not isinstance(value, dict):
        raise UserError(f"{path}: expected a JSON object, found {type(value).__name__}.")
    return value


def write_atomically(path: PathLike, content: str | bytes) -> None:
    """Replaces the file in one step, so that a reader sees the old content or the new."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if is_remote(path):
        resolve(path).write_bytes(data)  # An object appears only when its upload completes.
        return
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    partial = Path(path).with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        partial.unlink(missing_ok=True)


def usual_mode(folder: Path) -> int:
    """The permissions of a new file there. Reading the umask would change it for a moment, in every thread."""
    probe = folder / f".{uuid.uuid4().hex}.partial"
    probe.touch()
    mode = probe.stat().st_mode
    probe.unlink()
    return mode


def write_json(path: PathLike, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def visible_names(folder: PathLike) -> list[str]:
    """The folder's entries, less hidden files; empty if there is no such folder."""
    entries = epath.Path(folder).iterdir() if epath.Path(folder).is_dir() else ()
    return sorted(entry.name for entry in entries if not entry.name.startswith("."))


def describe_contents(folder: PathLike) -> str:
    """A few of the folder's entries, for a message about a layout that we do not recognise."""
    names = visible_names(folder)
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return ", ".join(names[:12]) + more if names else "nothing"


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Json:
    """Nested settings as one level of dotted keys."""
    flat: Json = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, str]:
    """For each dotted key on which two sets of settings disagree, a phrase that says how."""
    old, new = (flatten(json.loads(json.dumps(settings))) for settings in (stored, wanted))
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return {key: f"{key} is {old.get(key)!r:.80} there and {new.get(key)!r:.80} now" for key in changed}


def check_version(document: Mapping[str, Any], supported: int, path: PathLike) -> None:
    """Refuses a stored file whose format this release does not know. It reads every version up to `supported`."""
    version = document.get("format_version")
    if version is None:
        raise UserError(f"{path} was not written by oddgrid. Choose another folder.")
    if version not in range(1, supported + 1):
        raise UserError(f"{path} has format version {version}; this release reads {supported}. Upgrade oddgrid.")


@contextlib.contextmanager
def staged_folder(path: PathLike, *, last: str = "") -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `path` only if the block succeeds.

    A remote folder fills file by file, and is complete once it has the file named `last`.
    """
    if is_remote(path):
        require(not (last and (resolve(path) / last).exists()), f"{path} is not empty. Choose another folder.")
        with store.uploading(path, last=last) as staging:
            yield staging
        return
    folder = Path(path).expanduser().resolve()
    require(not folder.exists() or not any(folder.iterdir()), f"{folder} is not empty. Choose another folder.")
    staging = folder.with_name(f".{folder.name}.partial")
    with exclusive(staging):
        shutil.rmtree(staging / "new", ignore_errors=True)  # Left by a process that was killed.
        (staging / "new").mkdir()
        try:
            yield staging / "new"
            (staging / "new").replace(folder)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise unwritable(folder, error) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def exclusive(folder: PathLike) -> Iterator[None]:
    """Creates the folder, and keeps other processes on this machine from writing to it."""
    if is_remote(folder):
        yield
        return
    lock = filelock.FileLock(Path(folder) / ".lock", blocking=False)
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise UserError(f"{folder} is in use by another process.") from error
    except OSError as error:
        raise unwritable(folder, error) from error
    try:
        yield
    finally:
        lock.release()
