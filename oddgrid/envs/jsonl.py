"""Examples from a user's JSON Lines file."""

import functools
import json
import math
from pathlib import Path

from oddgrid.envs.examples import Example
from oddgrid.io import files, store
from oddgrid.io.contents import file_digest
from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.io.image_file import decode_image
from oddgrid.io.paths import PathLike, is_remote
from oddgrid.io.records import read_records
from oddgrid.io.threads import cores, map_ahead
from oddgrid.vlm import IMAGE, Message


def read_examples(path: PathLike) -> list[Example]:
    """Each record has `image` (a path from the file's folder, or a list of them), `prompt` and `answer`.

    `id`, `group` and `difficulty` are optional. Every image is decoded once, so that a bad one stops the run now.
    """
    resolved = files.resolve(path)
    require(resolved.suffix.lower() != ".parquet", f"{path}: this reads JSON Lines. configs/vqa.py trains on parquet.")
    records = read_records(resolved, ["prompt"])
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
        prompt=_prompt(record["prompt"], len(names)),
        images=loaders,
        image_sizes=tuple(load().size for load in loaders),
        target=answer if isinstance(answer := record["answer"], str) else json.dumps(answer, ensure_ascii=False),
        answer=record["answer"],
        difficulty=difficulty,
        group=str(record.get("group") or ""),
        image_digests=tuple(file_digest(store.local_file(path)) for path in paths),
    )


def _prompt(text: str, images: int) -> str | tuple[Message, ...]:
    """`<image>` says where an image stands. Where they all come first, as they do without tags, it stays plain text."""
    first, *others = pieces = text.split("<image>")
    require(len(others) in (0, images), f"the prompt has {len(others)} <image> tag(s) for {images} image(s).")
    if not "".join(pieces[:-1]).strip():
        return pieces[-1].lstrip("\n") if others else text
    return (Message("user", tuple(filter(None, [first, *(part for piece in others for part in (IMAGE, piece))]))),)
