"""Divides scenes into splits, so that no image and no place is in two."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath

import numpy as np

from map_agent.building.scene import Scene
from oddgrid.io import terminal
from oddgrid.io.contents import same_pixels
from oddgrid.io.errors import require
from oddgrid.io.files import sha256
from oddgrid.io.image_file import ImageFile
from oddgrid.io.paths import PathLike
from oddgrid.io.records import read_records

_COLUMNS = ("image", "place")


def read_places(path: PathLike, scenes: Sequence[Scene]) -> dict[str, str]:
    """The place of each image that the table lists, by the image's name in small letters and without its suffix."""
    stems = {name.lower(): one.image.stem.lower() for one in scenes for name in (one.image.name, one.image.stem)}
    places: dict[str, str] = {}
    for where, record in read_records(path, _COLUMNS):
        cells = {key.strip().lower(): str(value).strip() for key, value in record.items() if value is not None}
        image, place = (cells.get(column, "") for column in _COLUMNS)
        require(image and place, f"{where}: expected an image and a place, in columns of those names.")
        name = PureWindowsPath(image).name.lower()  # It takes either kind of slash.
        require(name in stems, f"{where}: no labelled image is named {image!r}.")
        is_settled = places.setdefault(stems[name], place.casefold()) == place.casefold()
        require(is_settled, f"{where}: {image} has been given another place already.")
    require(places, f"{path} lists no images.")
    return places


def divide(
    scenes: Sequence[Scene], shares: Mapping[str, float], seed: int, places: Mapping[str, str]
) -> dict[str, list[tuple[str, Scene]]]:
    """Each split's scenes, with their digests. Copies count as one scene. The shares are of the places."""
    by_bytes = list({sha256(scene.image): scene for scene in reversed(scenes)}.items())
    keys = same_pixels([scene.size for _, scene in by_bytes], lambda index: _open(by_bytes[index][1]))
    distinct = dict(zip(keys, by_bytes, strict=True)).values()
    if copied := len(scenes) - len(distinct):
        terminal.warn(f"{copied} image(s) have the very pixels of others. Only the first copy's labels are used.")

    by_place = collections.defaultdict(list)
    for digest, scene in distinct:
        by_place[places.get(scene.image.stem.lower(), digest)].append((digest, scene))
    groups, unit = list(by_place.values()), "place" if places else "scene"
    require(len(groups) >= len(shares), f"{len(groups)} {unit}(s) cannot fill {len(shares)} splits.")
    ends = (np.cumsum([*shares.values()]) / sum(shares.values()) * len(groups)).round().astype(int)
    least = np.arange(1, len(shares) + 1)  # Each split gets one at least.
    ends = least + np.maximum.accumulate(np.clip(ends - least, 0, len(groups) - len(shares)))
    parts = np.split(np.random.default_rng(seed).permutation(len(groups)), ends[:-1])
    return {
        name: sorted((pair for index in part for pair in groups[index]), key=lambda pair: pair[1].image)
        for name, part in zip(shares, parts, strict=True)
    }


def _open(scene: Scene) -> ImageFile:
    return ImageFile(scene.image, upright=scene.is_turned)
