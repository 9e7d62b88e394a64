"""Where grids come from: the generator, or a folder in the released layout."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from oddgrid.bench import packed
from oddgrid.bench.icons import IconSet
from oddgrid.bench.layout import is_sequence
from oddgrid.bench.ranges import PAPER, SMALL, Ranges
from oddgrid.bench.records import Record
from oddgrid.bench.rendering import render
from oddgrid.bench.sampling import SPLITS, draw
from oddgrid.io import archives, files, hub, store
from oddgrid.io.contents import file_digests
from oddgrid.io.errors import UserError, require, unknown
from oddgrid.io.files import Json
from oddgrid.io.image_file import SUFFIXES, decode_image
from oddgrid.io.images import encode_png
from oddgrid.io.paths import digest
from oddgrid.io.records import read_records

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

    def image_digests(self, split: str) -> list[str]:
        """Of each image's file. Empty if `identity` decides the pixels."""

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
        layout: str = "grid",
    ) -> None:
        """`ranges` and `counts` change those of the named dataset. A "sequence" has as many items as a grid's row."""
        if name not in GENERATED:
            raise unknown("dataset", name, GENERATED)
        require(seed >= 0, "The data's seed cannot be negative.")
        self.name, self.seed = name, seed
        self.ranges = GENERATED[name][0].replace(ranges or {})
        self._is_sequence = is_sequence(layout)
        if self._is_sequence:  # The odd icon must stay within its own image.
            self.ranges = self.ranges.replace({"cell": max(self.ranges.cell, 2 * self.ranges.side[1])})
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
        kind = "sequences" if self._is_sequence else kind
        return f"generated data ({kind}; {self._icons.name}), not the released set"

    def identity(self, split: str) -> Json:
        return {
            "icons": self._icons.identity,
            "seed": self.seed,
            "ranges": dataclasses.asdict(self.ranges),
            "count": self._counts[split],
            **({"layout": "sequence"} if self._is_sequence else {}),
        }

    def image_digests(self, split: str) -> list[str]:
        return []

    def count(self, split: str) -> int:
        self._icons.split(split)
        return self._counts[split]

    def sample(self, split: str, index: int) -> tuple[Record, bytes]:
        record, drawing = draw(
            self._icons.split(split), self.ranges, self.seed, split, index, is_sequence=self._is_sequence
        )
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
        self._digests = functools.cache(lambda split: file_digests(self._listing(split).paths))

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

    def image_digests(self, split: str) -> list[str]:
        return self._digests(split)

    def count(self, split: str) -> int:
        return len(self._listing(split).records)

    def is_released_test(self) -> bool:
        """Only the hub's copy is known to be the authors'. The release has no mark by which to tell a folder."""
        return self._location == "hub"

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
        for place, stored in read_records(index):
            record = Record.from_released(stored, place)
            require(record.id not in seen, f"{place}: the id {record.id!r} is used twice.")
            parts = record.image.replace("\\", "/").split("/")
            endings = ["/".join(parts[start:]) for start in range(len(parts))]
            path = next((images[name] for name in [*endings, *map(str.lower, endings)] if name in images), None)
            if path is None:
                raise UserError(f"{place}: the image {record.image} is missing from {folder}, or is there twice.")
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
        layout, is_needed = packed.layout(split), functools.partial(packed.is_needed, split)
        if self._location == "hub":
            return _index_in(hub.download_dataset(HUB_DATASET, layout, is_needed), split, "the hub's copy")
        root = store.data_folder(self._location)
        require(root.is_dir(), f"{root}: no such folder. Give the folder that holds {split}_data.json, or 'hub'.")
        tops = (path.relative_to(root).as_posix() for pattern in ("*", "*/*") for path in root.glob(pattern))
        if any(archives.is_packed(name) and is_needed(name) for name in tops):
            names = list(filter(is_needed, archives.visible_files(root)))
            # Archives that lie beside what they hold have been unpacked already.
            if not (any(map(layout.index.search, names)) and any(name.lower().endswith(SUFFIXES) for name in names)):
                root = archives.unpacked(root, names, layout)
        return _index_in(root, split, self._location)


def _index_in(root: Path, split: str, location: str) -> Path:
    names = [f"{split}_data.json", *[_TRANSFER_INDEX] * (split == "test")]
    for name, pattern in itertools.product(names, ("*", "*/*", "*/*/*.[jJ]*")):
        found = sorted(path.absolute() for path in root.glob(pattern) if path.name.lower() == name)
        require(len(found) < 2, f"{location} holds several datasets ({', '.join(map(str, found))}). Name one's folder.")
        if found:
            return found[0]
    raise UserError(
        f"{location}: expected {split}_data.json beside {split}_data/image/, loose or in zip or tar archives, or "
        f"parquet files, but found {files.describe_contents(root)}."
    )


def _by_name(root: Path, folder: str) -> dict[str, Path]:
    """The split's images by each ending of their paths that is theirs alone, as it is and in lower case.

    They may lie in subfolders of `image`, since the hub limits a folder to 10,000 files.
    """
    tops = [path for path in root.iterdir() if path.name.lower() == folder.lower() and path.is_dir()]
    exact, lowered = collections.defaultdict(list), collections.defaultdict(list)
    for path in itertools.chain.from_iterable(top.rglob("*.*") for top in tops):
        if not packed.NOT_ASKED.search(str(inner := path.relative_to(root))):
            for ending in ("/".join(inner.parts[start:]) for start in range(len(inner.parts))):
                exact[ending].append(path)
                lowered[ending.lower()].append(path)
    return {ending: paths[0] for ending, paths in (lowered | exact).items() if len(paths) == 1}
