"""Writes generated grids in the released layout."""

import shutil
from pathlib import Path

from oddgrid.bench.sources import FORMAT_VERSION, Source
from oddgrid.io import files, terminal
from oddgrid.io.errors import require, unwritable
from oddgrid.io.paths import local_path
from oddgrid.io.threads import cores, map_ahead


def write_released(source: Source, split: str, out: str | Path, workers: int | None = None) -> None:
    """Writes one split, and leaves the folder's other splits alone. The output does not depend on `workers`."""
    out, workers = local_path(out), workers or cores()
    index, folder, partial = out / f"{split}_data.json", out / f"{split}_data", out / f".{split}_data.partial"
    staged = out / f".{split}_data.json.partial"
    source.check(split)
    with files.exclusive(out):
        if staged.exists() and not index.exists():  # An earlier run was killed between its last two renames.
            shutil.rmtree(folder, ignore_errors=True)
        require(
            not index.exists() and not folder.exists(),
            f"{out} holds a {split} split already. Choose another --out.",
        )
        shutil.rmtree(partial, ignore_errors=True)
        try:
            records = _write_images(source, split, partial / "image", workers)
            info = {"format_version": FORMAT_VERSION, "description": source.describe(split), **source.identity(split)}
            files.write_json(staged, records)
            files.write_json(out / f"{split}_info.json", info)
        except BaseException as error:
            shutil.rmtree(partial, ignore_errors=True)
            staged.unlink(missing_ok=True)
            if isinstance(error, OSError):
                raise unwritable(folder, error) from error
            raise
        partial.rename(folder)
        staged.rename(index)


def _write_images(source: Source, split: str, folder: Path, workers: int) -> list[files.Json]:
    """Returns their records."""
    folder.mkdir(parents=True)
    records, count = [], source.count(split)
    with terminal.progress(f"generating {split}", count) as advance:
        for record, png in map_ahead(
            lambda n: source.sample(split, n), range(count), workers=workers, ahead=4 * workers
        ):
            (folder / record.image).write_bytes(png)
            records.append(record.to_released())
            advance(len(records))
    return records
