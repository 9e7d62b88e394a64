"""Where grids come from: the generator, or a folder in the released layout."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from oddgrid.bench.icons import IconSet
from oddgrid.bench.ranges import PAPER, SMALL, Ranges
from oddgrid.bench.records import Record
from oddgrid.bench.rendering import render
from oddgrid.bench.sampling import SPLITS, draw
from oddgrid.io import files, hub, store
from oddgrid.io.errors import UserError, require, unknown
from oddgrid.io.files import Json
from oddgrid.io.image_file import decode_image
from oddgrid.io.images import encode_png
from oddgrid.io.paths import digest

HUB_DATASET = "wwwtttjjj/OddGridBench"
FORMAT_VERSION = 1  # Of a generated folder.
_TRANSFER_INDEX = "iol_test_data.json"

GENERATED = {
    "paper": (PAPER, {"train": 30_000, "val": 400, "test": 1_400}),
    "small": (SMALL, {"train": 10_500, "val": 420, "test": 1_400}),
}


def split_name(name: str) -> str:
    name = {"validation": "val", "training": "train"}.get(name.strip().lower(), name.strip().lower())
    if name not in SPLITS:
        raise unknown("split", name, SPLITS)
    return name


class Source(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def ranges(self) -> Ranges: ...

    def check(self, split: str) -> None:
        """Finds bad input before the long work begins."""

    def describe(self, split: str) -> str:
        """Says what data this is, wherever a figure from it appears."""

    def identity(self, split: str) -> Json:
        """Changes whenever the split's contents would."""

    def count(self, split: str) -> int: ...

    def sample(self, split: str, index: int) -> tuple[Record, bytes]:
        """A record, and its encoded image. Safe to call from several threads after `count`."""


class Generated:
    def __init__(
        self,
        name: str = "paper",
        *,
        icons: str | None = None,
        seed: int = 0,
        ranges: Mapping[str, Any] | None = None,
        counts: Mapping[str, int] | None = None,
    ) -> None:
        """`ranges` and `counts` change those of the named dataset."""
        if name not in GENERATED:
            raise unknown("dataset", name, GENERATED)
        require(seed >= 0, "The data's seed cannot be negative.")
        self.name, self.seed = name, seed
        self.ranges = GENERATED[name][0].replace(ranges or {})
        self._counts = GENERATED[name][1] | dict(counts or {})
        require(min(self._counts.values()) >= 1, "A split needs at least one image.")
        self._icon_folder = icons

    @functools.cached_property
    def _icons(self) -> IconSet:
        return IconSet(self._icon_folder)

    def check(self, split: str) -> None:
        if self._icon_folder:
            self._icons.split(split)

    def describe(self, split: str) -> str:
        kind = {PAPER: "the paper's distribution", SMALL: "small grids, large differences"}.get(
            self.ranges, "custom ranges"
        )
        return f"generated data ({kind}; {self._icons.name}), not the released set"

    def identity(self, split: str) -> Json:
        return {
            "icons": self._icons.identity,
            "seed": self.seed,
            "ranges": dataclasses.asdict(self.ranges),
            "count": self._counts[split],
        }

    def count(self, split: str) -> int:
        self._icons.split(split)
        return self._counts[split]

    def sample(self, split: str, index: int) -> tuple[Record, bytes]:
        record, drawing = draw(self._icons.split(split), self.ranges, self.seed, split, index)
        return record, encode_png(render(drawing).convert("RGBA"))  # RGBA, as released.


@dataclasses.dataclass(frozen=True)
class _Listing:
    records: list[Record]
    paths: list[Path]
    made_by: Json  # What `oddgrid generate` left beside the records, if it wrote them.


class Released:
    """`<split>_data.json` beside `<split>_data/image/`, in a folder or, for "hub", the authors' repository.

    The test split may also be one of the paper's transfer sets: `iol_test_data.json` beside `images/`.
    """

    name = "released"

    def __init__(self, location: str = "hub") -> None:
        self._location = location
        self._listing = functools.cache(self._list)

    @property
    def ranges(self) -> Ranges:
        return PAPER.replace(self._listing("train").made_by.get("ranges", {}))

    def check(self, split: str) -> None:
        self._listing(split)

    def describe(self, split: str) -> str:
        if self._location == "hub":
            return f"the released set ({HUB_DATASET})"
        return self._listing(split).made_by.get("description") or f"the data in {self._location}"

    def identity(self, split: str) -> Json:
        listing = self._listing(split)
        contents = [
            (record.to_released(), path.stat().st_size)
            for record, path in zip(listing.records, listing.paths, strict=True)
        ]
        return {"digest": digest(contents), "count": len(contents)}

    def count(self, split: str) -> int:
        return len(self._listing(split).records)

    def is_released_test(self) -> bool:
        """For a folder it is a guess: 1,400 grids that name their differences, and were not generated here."""
        listing = self._listing("test")
        return not listing.made_by and sum(bool(record.attributes) for record in listing.records) == 1400

    def records(self, split: str) -> list[Record]:
        return self._listing(split).records

    def image(self, split: str, index: int) -> Image.Image:
        return decode_image(self._listing(split).paths[index])

    def sample(self, split: str, index: int) -> tuple[Record, bytes]:
        """Decodes the image, so that a damaged one stops the build and not a step hours into training."""
        record, path = self._listing(split).records[index], self._listing(split).paths[index]
        data = files.read_bytes(path)
        return dataclasses.replace(record, image_size=decode_image(data, path).size), data

    def _list(self, split: str) -> _Listing:
        index = self._find_index(split)
        is_transfer = index.name.lower() == _TRANSFER_INDEX
        folder = index.parent / "images" if is_transfer else index.with_suffix("") / "image"
        images = _by_name(index.parent.parent, index.parent.name) if is_transfer else _by_name(index.parent, index.stem)
        records, paths, seen = [], [], set()
        for place, stored in files.read_records(index):
            record = Record.from_released(stored, place)
            require(record.id not in seen, f"{place}: the id {record.id!r} is used twice.")
            name = record.image.replace("\\", "/").rpartition("/")[2]
            path = images.get(name) or images.get(name.lower())
            if path is None:
                raise UserError(f"{place}: the image {record.image} is missing from {folder}.")
            seen.add(record.id)
            records.append(record)
            paths.append(path)
        require(records, f"{index} holds no records.")
        info = index.with_name(f"{split}_info.json")
        made_by = files.read_object(info) if info.exists() else {}
        if "format_version" in made_by:
            files.check_version(made_by, FORMAT_VERSION, info)
        return _Listing(records, paths, made_by)

    def _find_index(self, split: str) -> Path:
        if self._location == "hub":
            root = hub.download(HUB_DATASET, "dataset", [f"*{split}*"])
        else:
            root = store.data_folder(self._location)
        require(root.is_dir(), f"{root}: no such folder. Give the folder that holds {split}_data.json, or 'hub'.")
        names = [f"{split}_data.json", *[_TRANSFER_INDEX] * (split == "test")]
        for name, pattern in itertools.product(names, ("*", "*/*", "*/*/*.[jJ]*")):
            found = sorted(path.absolute() for path in root.glob(pattern) if path.name.lower() == name)
            require(
                len(found) < 2,
                f"{root} holds several datasets ({', '.join(map(str, found))}). Name one's folder.",
            )
            if found:
                return found[0]
        raise UserError(
            f"{root}: expected {split}_data.json beside {split}_data/image/, but found "
            f"{files.describe_contents(root)}. If the data is in an archive, unpack it and give that folder."
        )


def _by_name(root: Path, folder: str) -> dict[str, Path]:
    """The split's images by file name, and by that name in lower case."""
    own = [path for path in root.iterdir() if path.name.lower() == folder.lower() and path.is_dir()]
    paths = [
        path
        for top in own
        for path in top.glob("*/*")
        if path.parent.name.lower() in ("image", "images") and path.is_file()
    ]
    return {path.name.lower(): path for path in paths} | {path.name: path for path in paths}
