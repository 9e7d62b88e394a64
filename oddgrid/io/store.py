"""Cloud Storage for code that needs local files: mirrors of `gs://` folders, and uploads that look atomic."""

import contextlib
import importlib.util
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.paths import PathLike, cache_folder, digest, is_remote
from oddgrid.io.threads import map_ahead

_TRANSFERS = 16


def connect(url: PathLike) -> Any:
    """The bucket's file system. Call it before the first use of a `gs://` path."""
    require(os.fspath(url).startswith("gs://"), f"{url}: the only remote paths that work are gs:// ones.")
    require(importlib.util.find_spec("gcsfs"), f"{url}: gs:// paths need pip install -e '.[gcs]'.")
    import fsspec
    import gcsfs.core

    for protocol in ("gs", "gcs"):  # By default gcsfs gives an experimental subclass.
        fsspec.register_implementation(protocol, gcsfs.core.GCSFileSystem, clobber=True)
    # Other hosts and TensorStore write to the same folders, so a cached listing would be wrong.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return fsspec.filesystem("gcs")


@contextlib.contextmanager
def _reaching(url: PathLike) -> Iterator[Any]:
    store = connect(url)
    try:
        yield store
    except UserError:
        raise
    except Exception as error:  # gcsfs lets through whatever its HTTP and credential libraries raise.
        raise UserError(f"{url}: Cloud Storage could not be used ({first_line(error)}).") from error


def local_folder(path: PathLike, *, later: Callable[[Path], bool] = lambda _: False) -> Path:
    """The folder itself, or this host's mirror of a remote one.

    A file for which `later` holds is an empty stand-in, of the right size, until `local_file` fetches it.
    """
    if not is_remote(path):
        return Path(path).expanduser()
    prefix = os.fspath(path).removeprefix("gs://").rstrip("/")
    with _reaching(path) as store:
        found = store.find(prefix, detail=True)
    objects = {
        name: (entry["size"], int(entry["generation"]) // 10**6)  # A generation is a time, in microseconds.
        for name, entry in found.items()
        if name.startswith(f"{prefix}/") and not name.endswith("/") and ".." not in name.split("/")
    }
    require(objects, f"{path}: no such folder.")
    mirror = cache_folder("mirrors") / digest([objects, [name for name in objects if later(Path(name))]])

    def add(name: str) -> None:
        stand_in, (size, written) = mirror / name, objects[name]
        stand_in.parent.mkdir(parents=True, exist_ok=True)
        stand_in.unlink(missing_ok=True)
        if later(Path(name)):
            stand_in.touch()
            os.truncate(stand_in, size)
            os.utime(stand_in, (written, written))
        else:
            stand_in.symlink_to(_fetch(name, size, written))

    with filelock.FileLock(f"{mirror}.lock"):
        if not (mirror / ".complete").exists():
            list(map_ahead(add, objects, workers=_TRANSFERS, ahead=4 * _TRANSFERS))
            (mirror / ".complete").touch()
    return mirror / prefix


def data_folder(path: PathLike) -> Path:
    """`local_folder` for a dataset: a host downloads the labels, and only those images that it comes to use."""
    return local_folder(path, later=lambda file: file.suffix.lower() not in (".json", ".jsonl"))


def local_file(path: PathLike) -> Path:
    """The file itself; or for a stand-in or a remote file, this host's copy, which is downloaded once."""
    if is_remote(path):
        name = os.fspath(path).removeprefix("gs://")
        with _reaching(path) as store:
            entry = store.info(name)
            return _fetch(name, entry["size"], int(entry["generation"]) // 10**6)
    if not is_stand_in(path := Path(path)):
        return path
    name = Path(*path.relative_to(cache_folder("mirrors")).parts[1:]).as_posix()
    return _fetch(name, path.stat().st_size, int(path.stat().st_mtime))


def is_stand_in(path: Path) -> bool:
    return path.is_relative_to(cache_folder("mirrors")) and not path.is_symlink() and path.is_file()


def _fetch(name: str, size: int, written: int) -> Path:
    copy = cache_folder("objects") / digest([name, size, written]) / Path(name).name
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        partial = copy.with_name(f".{uuid.uuid4().hex}.partial")
        with _reaching(f"gs://{name}") as store:
            store.get_file(name, str(partial))
        partial.replace(copy)
    return copy


def upload(folder: Path, url: PathLike, *, last: str = "") -> None:
    """A store cannot rename a folder, so its readers go by the file named `last`, which arrives after the rest."""
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    with _reaching(url) as store:

        def put(path: Path) -> None:
            store.put_file(str(path), f"{os.fspath(url).rstrip('/')}/{path.relative_to(folder).as_posix()}")

        for group in ([path for path in paths if path.name != last], [path for path in paths if path.name == last]):
            list(map_ahead(put, group, workers=_TRANSFERS, ahead=_TRANSFERS))


@contextlib.contextmanager
def uploading(url: PathLike, *, last: str = "") -> Iterator[Path]:
    """A local folder to fill, which is uploaded if the block succeeds."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        yield Path(folder)
        upload(Path(folder), url, last=last)


def remove_folder(folder: PathLike) -> None:
    if not is_remote(folder):
        shutil.rmtree(folder, ignore_errors=True)
        return
    with _reaching(folder) as store:
        names = store.find(os.fspath(folder).rstrip("/") + "/")
        list(map_ahead(store.rm_file, names, workers=_TRANSFERS, ahead=_TRANSFERS))
