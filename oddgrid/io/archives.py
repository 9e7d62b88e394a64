"""Lays a dataset's archives, parquet files and loose files out as one folder, in this host's cache."""

import glob
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import filelock

from oddgrid.io import files, store, terminal
from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.files import Json
from oddgrid.io.paths import cache_folder, digest

_ARCHIVE = re.compile(r"\.(?:zip|tar|tgz|tar\.(?:gz|bz2|xz))$", re.IGNORECASE)
_ROWS_AT_ONCE = 16


@dataclass(frozen=True)
class Layout:
    """What a dataset looks like once it is unpacked."""

    index: re.Pattern[str]  # Matches the path of a file that lists samples.
    folders: re.Pattern[str]  # Matches the names of its top folders.
    write_rows: Callable[[Iterator[tuple[str, Json]], Path], None]  # From parquet rows and their places, to a folder.


def is_packed(name: str) -> bool:
    return bool(_ARCHIVE.search(name)) or name.lower().endswith(".parquet")


def unpacked(root: Path, names: Sequence[str], layout: Layout) -> Path:
    """`root` itself, unless some of the named files in it are packed. Each set of files is unpacked once."""
    if not any(map(is_packed, names)):
        return root
    stamps = [(name, (root / name).stat().st_size, (root / name).stat().st_mtime_ns) for name in sorted(names)]
    folder = cache_folder("unpacked") / digest([str(root.resolve()), stamps])
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            terminal.say(f"Unpacking {sum(map(is_packed, names))} file(s) of {root} into {folder}.", stderr=True)
            with files.staged_folder(folder) as staging:
                _lay_out(root, sorted(names), layout, staging)
    return folder


def _lay_out(root: Path, names: Sequence[str], layout: Layout, folder: Path) -> None:
    for name in filter(_ARCHIVE.search, names):
        _extract(store.local_file(root / name), folder / name, layout.folders)
    for name in (name for name in names if not is_packed(name) and not (folder / name).exists()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(store.local_file(root / name).resolve())
    # The hub's parquet files are often a second copy, made for its viewer.
    if not any(layout.index.search(path.relative_to(folder).as_posix()) for path in folder.rglob("*")):
        tables = [name for name in names if name.lower().endswith(".parquet")]
        if tables:
            layout.write_rows((row for name in tables for row in parquet_rows(root / name, name)), folder)


def _extract(path: Path, place: Path, folders: re.Pattern[str]) -> None:
    """Beside `place` if the archive's paths name the layout's folders, and otherwise into a folder of its name."""
    try:
        with zipfile.ZipFile(path) if place.suffix.lower() == ".zip" else tarfile.open(path) as archive:
            members: list[tuple[str, int, object]]
            if isinstance(archive, zipfile.ZipFile):
                members = [(one.filename, one.file_size, one) for one in archive.infolist() if not one.is_dir()]
                read: Callable = archive.open
            else:
                members, read = (
                    [(one.name, one.size, one) for one in archive if one.isfile() or one.islnk()],
                    archive.extractfile,
                )
            paths = [PurePosixPath(name.replace("\\", "/")) for name, _, _ in members]
            is_whole = any(folders.fullmatch(part) for inner in paths for part in inner.parts[:-1])
            target = place.parent if is_whole else place.with_name(_ARCHIVE.sub("", place.name))
            target.mkdir(parents=True, exist_ok=True)
            require_room(target, sum(size for _, size, _ in members), f"Unpacking {path}", "ODDGRID_CACHE")
            for inner, (_, _, member) in zip(paths, members, strict=True):
                require(
                    not inner.is_absolute() and ".." not in inner.parts, f"{path}: {inner} lies outside the archive."
                )
                if "__MACOSX" not in inner.parts:
                    (target / inner).parent.mkdir(parents=True, exist_ok=True)
                    with read(member) as source, (target / inner).open("wb") as copy:
                        shutil.copyfileobj(source, copy)
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RuntimeError) as error:
        raise UserError(f"{path}: the archive is damaged or cut short ({first_line(error)}).") from error


def require_room(folder: Path, size: int, work: str, variable: str) -> None:
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    require(
        size <= free,
        f"{work} takes {size / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} free. Set {variable} to another disk.",
    )


def parquet_rows(path: Path, name: str) -> Iterator[tuple[str, Json]]:
    """Each row with its place, a few at a time, since they hold images."""
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(store.local_file(path)).iter_batches(_ROWS_AT_ONCE)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{name}, row {number}", {key.strip().lower(): value for key, value in row.items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path}: not a readable parquet file ({first_line(error)}).") from error


def embedded_image(value: object) -> tuple[bytes | None, str]:
    """The bytes and the file name in a parquet cell, either of which may be missing."""
    data, name = (value.get("bytes"), value.get("path")) if isinstance(value, dict) else (value, value)
    return data if isinstance(data, bytes) else None, name if isinstance(name, str) else ""


def visible_files(root: Path) -> list[str]:
    names = glob.iglob("**", root_dir=root, recursive=True)  # noqa: PTH207  `Path.rglob` skips linked folders.
    return [name for name in names if (root / name).is_file()]
