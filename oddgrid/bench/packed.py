"""OddGridBench in archives or parquet files, as a hub with a limit of 10,000 files to a folder needs it."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from oddgrid.bench.records import Record
from oddgrid.io import archives, files
from oddgrid.io.files import Json
from oddgrid.io.paths import digest

_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
NOT_ASKED = re.compile(r"image_(?:number|red)\b")  # Copies of the test images with numbers, or with the answer.


def layout(split: str) -> archives.Layout:
    index, folders = re.compile(rf"(?:^|/)(?:iol_)?{split}_data\.json$", re.I), re.compile(r"\w+_data", re.I)
    return archives.Layout(index, folders, functools.partial(_write_rows, split))


def is_needed(split: str, name: str) -> bool:
    """The split's own files, and packed ones whose path names no split."""
    splits = _SPLIT.findall(name.lower())
    return (split in splits if splits else archives.is_packed(name)) and not NOT_ASKED.search(name)


def _write_rows(split: str, rows: Iterator[tuple[str, Json]], folder: Path) -> None:
    records, images = [], folder / f"{split}_data" / "image"
    images.mkdir(parents=True, exist_ok=True)
    for place, row in rows:
        if row.get("split") and not is_needed(split, str(row["split"])):
            continue
        data, name = archives.embedded_image(row.get("image"))
        if data:
            name = f"{digest(data)}.png"
            (images / name).write_bytes(data)
        stored = {key: value for key, value in row.items() if key != "image"} | {"image": name}
        records.append(Record.from_released(stored, place).to_released())
    files.write_atomically(folder / f"{split}_data.json", json.dumps(records))
