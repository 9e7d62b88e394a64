"""Divides scenes into splits, so that no image and no place is in two."""

import collections
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path, PureWindowsPath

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


def read_places(path: PathLike, scenes: Sequence[Scene]) -> dict[Path, str]:
    """The place of each image that the table lists, by the end of its path, in any case, with or without its suffix."""
    by_name = collections.defaultdict(list)
    for scene in scenes:
        for name in {scene.image.name.lower(), scene.image.stem.lower()}:
            by_name[name].append(scene.image)
    places: dict[Path, str] = {}
    for where, record in read_records(path, _COLUMNS):
        cells = {key.strip().lower(): str(value).strip() for key, value in record.items() if value is not None}
        image, place = (cells.get(column, "") for column in _COLUMNS)
        require(image and place, f"{where}: expected an image and a place, in columns of those names.")
        place = " ".join(place.casefold().split())
        given = PureWindowsPath(image.lower())  # It takes either kind of slash.
        meant = by_name[given.name]
        require(meant, f"{where}: no labelled image is named {image!r}.")
        if len(meant) > 1:
            meant = [
                one for one in meant if f"/{one.parent.as_posix().lower()}".endswith(f"/{given.parent.as_posix()}")
            ]
            require(len(meant) == 1, f"{where}: several images are named {given.name!r}. Give the folder of just one.")
        is_settled = places.setdefault(meant[0], place) == place
        require(is_settled, f"{where}: {image} has been given another place already.")
    require(places, f"{path} lists no images.")
    return places


def divide(
    scenes: Sequence[Scene], shares: Mapping[str, float], seed: int, places: Mapping[Path, str]
) -> dict[str, list[tuple[str, Scene]]]:
    """Each split's scenes, with their digests. Copies count as one scene. The shares are of the places."""
    digests = [sha256(scene.image) for scene in scenes]
    by_bytes = list(dict(zip(digests[::-1], scenes[::-1], strict=True)).items())
    keys = same_pixels([scene.size for _, scene in by_bytes], lambda index: _open(by_bytes[index][1]))
    distinct = dict(zip(keys, by_bytes, strict=True))
    if copied := len(scenes) - len(distinct):
        terminal.warn(f"{copied} image(s) have the very pixels of others. Only the first copy's labels are used.")

    pixels, located = {digest: key for key, (digest, _) in zip(keys, by_bytes, strict=True)}, dict[Hashable, str]()
    for digest, scene in zip(digests, scenes, strict=True):
        if place := places.get(scene.image):
            is_settled = located.setdefault(pixels[digest], place) == place
            require(is_settled, f"{scene.image} has the very pixels of an image of another place.")
    by_place = collections.defaultdict(list)
    for key, (digest, scene) in distinct.items():
        by_place[located.get(key, digest)].append((digest, scene))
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
