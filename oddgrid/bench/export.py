"""Writes generated grids in the released layout."""

import shutil
from pathlib import Path

from oddgrid.bench.sources import FORMAT_VERSION, Generated
from oddgrid.io import files, terminal
from oddgrid.io.errors import require
from oddgrid.io.paths import local_path
from oddgrid.io.threads import cores, map_ahead


def write_released(source: Generated, split: str, out: str | Path, workers: int | None = None) -> None:
    """The bytes do not depend on `workers`. Other splits in the folder are left alone."""
    out, workers = local_path(out), workers or cores()
    index, folder, partial = out / f"{split}_data.json", out / f"{split}_data", out / f".{split}_data.partial"
    staged, count = out / f".{split}_data.json.partial", source.count(split)
    with files.exclusive(out):
        if staged.exists() and not index.exists():  # An earlier run was killed between its last two renames.
            shutil.rmtree(folder, ignore_errors=True)
        require(
            not index.exists() and not folder.exists(),
            f"{out} holds a {split} split already. Choose another --out.",
        )
        shutil.rmtree(partial, ignore_errors=True)
        (partial / "image").mkdir(parents=True)
        records = []
        with terminal.progress(f"generating {split}", count) as advance:
            for record, png in map_ahead(
                lambda n: source.sample(split, n), range(count), workers=workers, ahead=4 * workers
            ):
                (partial / "image" / record.image).write_bytes(png)
                records.append(record.to_released())
                advance(len(records))
        info = {
            "format_version": FORMAT_VERSION,
            "description": source.describe(split),
            **source.identity(split),
        }
        files.write_json(out / f"{split}_info.json", info)
        files.write_json(staged, records)
        partial.rename(folder)
        staged.rename(index)
