"""Examples from a user's JSON Lines file."""

import functools
import math
from pathlib import Path

from oddgrid.io import files
from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.io.image_file import decode_image
from oddgrid.io.paths import PathLike, is_remote
from oddgrid.io.threads import cores, map_ahead
from oddgrid.train.task import Example


def read_examples(path: PathLike) -> list[Example]:
    """Each record has `image` (a path from the file's folder, or a list of them), `prompt` and `answer`.

    `id`, `group` and `difficulty` are optional. Every image is decoded once, so that a bad one stops the run now.
    """
    resolved = files.resolve(path)
    records = files.read_records(resolved)
    require(records, f"{path} holds no records.")

    def read(numbered: tuple[int, tuple[str, Json]]) -> Example:
        number, (place, record) = numbered
        try:
            return _example(str(number), {key.strip().lower(): value for key, value in record.items()}, resolved.parent)
        except UserError as error:
            raise UserError(f"{place}: {error}") from error

    return list(map_ahead(read, enumerate(records, 1), workers=cores(), ahead=4 * cores()))


def _example(number: str, record: Json, folder: PathLike) -> Example:
    missing = [key for key in ("image", "prompt", "answer") if record.get(key) in (None, "")]
    require(not missing, f"{' and '.join(missing)} missing; found {', '.join(record) or 'no field'}.")
    names = record["image"] if isinstance(record["image"], list) else [record["image"]]
    require(all(isinstance(text, str) for text in [*names, record["prompt"]]), "image and prompt must be text.")
    difficulty = record.get("difficulty") or 0
    require(isinstance(difficulty, int | float) and math.isfinite(difficulty), "difficulty must be a number.")
    paths = [
        name if is_remote(name) else files.resolve(folder) / Path(name.strip().replace("\\", "/")) for name in names
    ]
    loaders = tuple(functools.partial(decode_image, path) for path in paths)
    return Example(
        id=str(record.get("id", number)),
        prompt=record["prompt"],
        images=loaders,
        image_sizes=tuple(load().size for load in loaders),
        target=str(record["answer"]),
        answer=record["answer"],
        difficulty=difficulty,
        group=str(record.get("group") or ""),
    )
