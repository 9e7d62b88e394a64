"""Reads a dataset's files as rows, in which an embedded image is a reference and not yet pixels."""

import ast
import base64
import binascii
import contextlib
import glob
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import filelock
import pyarrow.parquet
from PIL import Image

from oddgrid.io import files, store
from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.files import Json
from oddgrid.io.images import encode_png
from oddgrid.io.paths import cache_folder, digest
from oddgrid.io.records import read_records, require_distinct
from oddgrid.vqa.sources import Source

_SPOOL_VERSION = 2
_ROWS_AT_ONCE = 32
# A data URL, or how JPEG, PNG, TIFF, WebP, GIF and BMP begin in base64.
_BASE64 = re.compile(r"data:image/[\w.+-]+;base64,|(?=/9j/4|/9j/2|iVBORw0KGgo|SUkqA|TU0AK|UklGR|R0lGOD|Qk.{6}AAAA)")
_LEAST_BASE64 = 64
_LONGEST_LIST = 1_000_000


@dataclass(frozen=True, slots=True)
class Blob:
    """An embedded file, as a stretch of a file in this host's cache."""

    path: Path
    offset: int
    length: int
    digest: str

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.length)


@dataclass(frozen=True, slots=True)
class Row:
    place: str  # For messages.
    folder: Path  # Where its relative paths start.
    fields: Json  # An embedded image is a `Blob` or `bytes`.


def read_rows(source: Source, expected: Collection[str]) -> Iterator[Row]:
    """`expected` are names by which the heading of a CSV file is told from a title."""
    for number, fields in enumerate(() if source.records is None else _in_memory(source.records), 1):
        require(isinstance(fields, dict), f"{source.title}, record {number}: expected a dict, not {fields!r:.60}.")
        yield Row(f"{source.title}, record {number}", source.root, with_images(fields, lambda data: data))
    if source.has_classes:
        for name, label in zip(source.names, source.classes(), strict=True):
            yield Row(str(source.root / name), source.root, {"file_name": name, "label": label})
        return
    for name in source.names:
        path, suffix = source.root / name, PurePosixPath(name).suffix.lower()
        if suffix in (".parquet", ".arrow"):
            records = _spooled(path)
        else:
            records = ((place, with_images(row, lambda data: data)) for place, row in read_records(path, expected))
        folder = path.parent
        yield from (Row(place, folder, fields) for place, fields in records)


def _in_memory(records: Any) -> Iterator[Any]:
    """A list's or a `datasets.Dataset`'s records, as a file would hold them."""
    if not hasattr(records, "to_iterable_dataset"):
        return map(_as_stored, records)
    table = records.with_format(None).to_iterable_dataset()
    return (_decoded(row, table.features) for row in table.decode(enable=False))


def _as_stored(value: Any) -> Any:
    if isinstance(value, Image.Image):
        return encode_png(value)
    if isinstance(value, Mapping):
        return {key: _as_stored(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_stored, value))
    return str(value) if isinstance(value, Path) else value.tolist() if hasattr(value, "tolist") else value


def is_blank(value: Any) -> bool:
    return (
        not value.strip()
        if isinstance(value, str)
        else value is None or (isinstance(value, float) and math.isnan(value))
    )


def as_list(cell: Any) -> list[Any]:
    """A table of text holds a list as it is written in JSON or in Python."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]") and len(cell) <= _LONGEST_LIST:
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return list(parse(cell))
    return cell if isinstance(cell, list) else [cell]


def with_images(value: Any, keep: Callable[[bytes], object]) -> Any:
    """The value, with what `keep` makes of each file that is embedded in it as bytes or in base64."""
    if isinstance(value, str) and len(value) >= _LEAST_BASE64 and (start := _BASE64.match(value)):
        try:
            return keep(base64.b64decode(value[start.end() :]))
        except (binascii.Error, ValueError):
            return value  # If it stands where an image should, it is refused there.
    if isinstance(value, str) and value[:2] in ("['", '["') and _BASE64.match(value, 2):  # VLMEvalKit's several images.
        return with_images(re.findall(r"[^\s'\"\[\],]+(?:(?<=base64),[^'\"]+)?", value), keep)
    if isinstance(value, dict):
        return {key: with_images(inner, keep) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_images(inner, keep) for inner in value]
    return keep(value) if isinstance(value, bytes) else value


def _spooled(path: Path) -> Iterator[tuple[str, Json]]:
    """Parquet cannot be read a row at a time, so its images are copied once to a file that can."""
    local = store.local_file(path)
    stamp = [_SPOOL_VERSION, str(local.resolve()), local.stat().st_size, local.stat().st_mtime_ns]
    folder = cache_folder("tables") / digest(stamp)
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            with files.staged_folder(folder) as staging:
                _spool(local, path, staging)
    blobs = folder / "blobs"
    decoder = json.JSONDecoder(object_hook=lambda one: Blob(blobs, *one["$blob"]) if "$blob" in one else one)
    with (folder / "rows.jsonl").open(encoding="utf-8") as lines:
        yield from ((f"{path}, row {number}", decoder.decode(line)) for number, line in enumerate(lines, 1))


def _spool(local: Path, path: Path, folder: Path) -> None:
    import datasets  # Slow to import, and needed only once for each file.

    with (folder / "blobs").open("wb") as blobs, (folder / "rows.jsonl").open("w", encoding="utf-8") as rows:

        def keep(data: bytes) -> Json:
            blobs.write(data)
            return {"$blob": [blobs.tell() - len(data), len(data), digest(data)]}

        try:
            if path.suffix.lower() == ".arrow":
                table = datasets.IterableDataset.from_file(str(local))
            else:
                require_distinct(pyarrow.parquet.read_schema(local).names, path)
                options = {"streaming": True, "batch_size": _ROWS_AT_ONCE, "cache_dir": str(folder)}
                table = datasets.Dataset.from_parquet(glob.escape(str(local)), **options)
            for row in table.decode(enable=False):
                rows.write(json.dumps(with_images(_decoded(row, table.features), keep), default=str) + "\n")
        except (pyarrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise UserError(f"{path}: not a readable table ({first_line(error)}).") from error


def _decoded(value: Any, feature: Any) -> Any:
    """`datasets` stores a class as its number, and mixed values as JSON text."""
    if value is None or feature is None:
        return value
    if isinstance(value, list):
        return [_decoded(inner, getattr(feature, "feature", None)) for inner in value]
    if isinstance(feature, dict):
        return {key: _decoded(inner, feature.get(key)) for key, inner in value.items()}
    if hasattr(feature, "int2str"):
        return feature.int2str(value) if 0 <= value < feature.num_classes else None
    return json.loads(value) if type(feature).__name__ == "Json" else value
