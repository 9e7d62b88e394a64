"""UHR-Micro in archives or parquet files."""

import collections
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from oddgrid.io import archives, files
from oddgrid.io.errors import require
from oddgrid.io.files import Json

_SPLITS = {"dev": "Development", "val": "Validation", "test": "Test", "train": "Train"}
_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?:elopment|idation)?(?![a-z])")


def _write_rows(rows: Iterator[tuple[str, Json]], folder: Path) -> None:
    """A row has `question`, `answer`, `task_key` or `task`, and an `image`, which is embedded or a path."""
    manifests: dict[str, list[Json]] = collections.defaultdict(list)
    for place, row in rows:
        named = _SPLIT.search(str(row.pop("split", None) or place).lower())
        require(named, f"{place}: neither the file's path nor a column named split says which split this is.")
        split, task = _SPLITS[named[1]], row.pop("task_key", None) or row.pop("task", None)  # type: ignore[index]
        data, image = archives.embedded_image(row.pop("image", None))
        image = row.pop("image_relpath", None) or image
        require(task and (data or image), f"{place}: expected a task_key and an image; found {', '.join(row)}.")
        if data:
            image = f"Datasource/{hashlib.sha256(data).hexdigest()[:16]}{PurePosixPath(image).suffix}"
            if not (folder / image).exists():
                files.write_atomically(folder / image, data)
        name = PurePosixPath(row.pop("qa_relpath", None) or f"{split}/{task}/{len(manifests[split]):06}.json")
        require(not name.is_absolute() and ".." not in name.parts, f"{place}: {name} does not lie inside the dataset.")
        listed: Json = {
            key: row.pop(key) for key in ("image_width_px", "image_height_px", "image_sha256") if key in row
        }
        fields = {key: value for key, value in row.items() if isinstance(value, str | int | list)}
        files.write_json(folder / name, fields)
        manifests[split].append({"qa_relpath": str(name), "task_key": task, "image_relpath": image, **listed})
    for split, own in manifests.items():
        files.write_atomically(folder / f"{split}.jsonl", files.json_lines(own))


_NAMES = "|".join(_SPLITS.values())
LAYOUT = archives.Layout(
    re.compile(rf"(?:^|/)(?:{_NAMES})(?:\.jsonl|/index\.json)$", re.I),
    re.compile(rf"Datasource|{_NAMES}", re.I),
    _write_rows,
)
