"""Finds the files of one split of a dataset, on a disk, in a bucket or on the hub."""

import fnmatch
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from oddgrid.io import archives, files, hub, registry, store
from oddgrid.io.errors import UserError, require
from oddgrid.io.image_file import SUFFIXES
from oddgrid.io.paths import is_remote

# Benchmarks for small things, by the names that `--data` takes. The hub calls some of their test sets "train".
BENCHMARKS = {
    "vstar": "lmms-lab-encoder/vstar-bench:test",
    "hrbench_4k": "DreamMr/HR-Bench:hrbench_4k",
    "hrbench_8k": "DreamMr/HR-Bench:hrbench_8k",
    "xlrs_lite": "initiacms/XLRS-Bench-lite:train",
    "mme_realworld_lite": "yifanzhang114/MME-RealWorld-lite-lmms-eval:train",
}

_BINARY = (".arrow", ".parquet")
_TABLES = (*_BINARY, ".jsonl", ".json", ".csv", ".tsv")
_NOT_DATA = re.compile(r"(?:^|/)(?:dataset_(?:infos?|dict)\.json|state\.json|cache-[^/]*)$")
_SPLITS = {
    "train": re.compile(r"(?<![a-z])train(?:ing)?(?![a-z])"),
    "validation": re.compile(r"(?<![a-z])(?:val(?:id|idation)?|dev)(?![a-z])"),
    "test": re.compile(r"(?<![a-z])(?:test(?:ing)?|eval)(?![a-z])"),
}
_DATA_JSON = re.compile("|".join([r"(?:^|/)data[^/]*$", *(split.pattern for split in _SPLITS.values())]))
_RECORD_NAMES = "prompt|messages|conversations|problem|question|query|instruction|answers?|solution|ground_truth"
_ALL = ""  # The one split of data that names none.


@dataclass(frozen=True)
class Source:
    """`names` are tables, or else the images of a folder that has one subfolder for each class."""

    title: str
    root: Path
    names: Sequence[str]
    records: Any = None  # In place of files: a list of dicts or a `datasets.Dataset`, from Python.

    @property
    def has_classes(self) -> bool:
        return bool(self.names) and self.names[0].lower().endswith(SUFFIXES)

    def is_same(self, other: "Source") -> bool:
        first, second = ({(one.root / name).resolve() for name in one.names} for one in (self, other))
        return first == second and self.records is other.records

    def classes(self) -> list[str]:
        """Each image's folder, at the one depth at which the folders differ."""
        folders, advice = [name.split("/")[:-1] for name in self.names], "Add a metadata.csv with file_name and label."
        for name, own in zip(self.names, folders, strict=True):
            require(own, f"{self.root / name} is in no class's folder. {advice}")
        levels = [list(level) for level in zip(*folders, strict=False)]
        varied = [level for level in levels if len(set(level)) > 1] or levels[-1:]
        require(len(varied) == 1, f"{self.title} has folders within folders, and either could be the class. {advice}")
        require(
            not all(map(_split_named, set(varied[0]))),
            f"{self.title} has folders for splits, but none for classes. {advice}",
        )
        return varied[0]


def find(location: str, split: str) -> Source:
    """`location` is a file, a folder or a hub name, and may end in `:SPLIT`, which overrides `split`.

    Data with one split gives that, whatever its name.
    """
    source = _find(location, split, strictly=False)
    assert source is not None
    return source


def find_named(location: str, split: str) -> Source | None:
    """The split named `split`, or None if there is none. Any `:SPLIT` at the end of `location` is ignored."""
    return _find(location, split, strictly=True)


def _find(location: str, split: str, *, strictly: bool) -> Source | None:
    if location.startswith(registry.HELD):
        return None if strictly else Source(f"the {split} data", Path(), [], registry.load("data", location))
    location = location if Path(location).exists() else BENCHMARKS.get(location.lower(), location)
    place, _, named = location.rpartition(":")
    if not re.fullmatch(r"[\w.-]+(?:/[\w.-]+)?", named) or not place or Path(location).expanduser().exists():
        place, named = location, ""
    named = "" if strictly else named
    is_file = PurePosixPath(place).suffix.lower() in _TABLES and not files.resolve(place).is_dir()
    if is_file:
        require(not named, f"{place} is one file, so it has no split {named!r}.")
        path = store.local_file(place) if is_remote(place) else Path(place).expanduser()
        require(path.is_file(), f"{place}: no such file.")
        if is_remote(place):  # Its images lie beside it in the bucket.
            path = store.data_folder(place.rpartition("/")[0]) / path.name
        return None if strictly else Source(place, path.parent, [path.name])

    is_hub = not is_remote(place) and not Path(place).expanduser().exists()
    require(not is_hub or re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", place), f"{place}: no such file or folder.")
    repository = hub.Repository(place) if is_hub else None
    root = repository.root if repository else store.data_folder(place)
    require(repository or root.is_dir(), f"{place}: expected parquet, Arrow, JSON, JSON Lines, CSV or TSV.")
    listed = list(repository.sizes) if repository else archives.visible_files(root)
    fetch: Callable[[Sequence[str]], None] = repository.fetch if repository else lambda _: None
    if "README.md" in listed:
        fetch(["README.md"])

    @functools.cache
    def holds_records(name: str) -> bool:
        if not name.lower().endswith(_BINARY):
            fetch([name])
        return _holds_records(root / name)

    splits = _declared(root / "README.md", listed, holds_records) or _by_name(listed, holds_records)
    require(splits, f"{place} holds neither a table nor images. Found {', '.join(listed[:12]) or 'nothing'}.")
    if (chosen := _choose(splits, named or split, place, strictly=strictly, is_named=bool(named))) is None:
        return None
    for name in splits.get(_ALL, ()) if chosen and not (named or strictly) else ():
        require(
            not (name.lower().endswith(_TABLES) and holds_records(name)),
            f"{place}: {name} holds records, but its name gives no split. Put {chosen} in its name to read it, or "
            f"leave it out by giving {place}:{chosen}.",
        )
    names = sorted(splits[chosen])
    for first, second in itertools.pairwise(names if names[0].lower().endswith(_TABLES) else ()):
        require(
            first.rpartition(".")[0] != second.rpartition(".")[0],
            f"{place} has both {first} and {second}, which may hold the same records. Give one of the files.",
        )
    if not all(name.lower().endswith(_BINARY) for name in names):  # Its images are files of their own.
        splits_of = {name: _folder_split(name.split("/")[:-1]) for name in listed if name.lower().endswith(SUFFIXES)}
        fetch([name for name, own in splits_of.items() if not (own and chosen) or own == _usual(chosen)])
    fetch(names)
    return Source(f"{place} ({chosen})" if chosen else place, root, names)


def _choose(splits: Mapping[str, object], wanted: str, place: str, *, strictly: bool, is_named: bool) -> str | None:
    matching = [name for name in splits if wanted.lower() in (name.lower(), name.lower().rpartition("/")[2])]
    matching = matching or [name for name in splits if _usual(name.rpartition("/")[2]) == _usual(wanted) != _ALL]
    default = [name for name in matching if name.startswith("default/")]
    if len(default or matching) == 1:
        return (default or matching)[0]
    if strictly:
        return None
    require(
        len(splits) == 1 and not is_named,
        f"{place} has the splits {', '.join(name or '(unnamed)' for name in splits)}, and {wanted!r} is not exactly "
        f"one of them. Name one, as in {place}:{next(filter(None, splits), 'train')}.",
    )
    return next(iter(splits))


def _usual(text: str) -> str:
    """The one split that the text mentions."""
    found = [name for name, pattern in _SPLITS.items() if pattern.search(text.lower())]
    return found[0] if len(found) == 1 else _ALL


def _split_named(folder: str) -> str:
    """As `val`, `Train_set` and `test2017` are, and `train_station` is not."""
    word = re.sub(r"(?:[-_ ]?(?:set|split|data|images|[0-9]+))?$", "", folder.lower())
    return next((name for name, pattern in _SPLITS.items() if pattern.fullmatch(word)), _ALL)


def _folder_split(folders: Sequence[str]) -> str:
    return next(filter(None, map(_split_named, folders)), _ALL)


def _declared(card: Path, listed: Sequence[str], holds_records: Callable[[str], bool]) -> dict[str, list[str]]:
    """The splits that a dataset card lists, as `CONFIG/SPLIT` if it has several configs."""
    header = re.match(r"---\n(.*?)\n---", files.read_text(card), re.DOTALL) if "README.md" in listed else None
    try:
        configs, splits = (yaml.safe_load(header[1]) or {}).get("configs", []) if header else [], {}
        for config in configs:
            entries = config.get("data_files", [])
            is_by_split = isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)
            for entry in entries if is_by_split else [{"split": "train", "path": entries}]:
                patterns = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
                name = f"{config['config_name']}/" * (len(configs) > 1) + entry["split"]
                splits[name] = _data([n for own in patterns for n in fnmatch.filter(listed, own)], holds_records)
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{card}: its list of configs cannot be read ({error!r}).") from error
    return {name: names for name, names in splits.items() if names}


def _by_name(listed: Sequence[str], holds_records: Callable[[str], bool]) -> dict[str, list[str]]:
    """By a table's name or else its folders. An image's own name and folder do not count: a class may be "train"."""
    splits: dict[str, list[str]] = {}
    for name in _data(listed, holds_records):
        parts = name.split("/")
        if "dataset_dict.json" in listed:
            split = parts[0]
        elif name.lower().endswith(SUFFIXES):
            split = _folder_split(parts[:-2])
        else:
            split = next(filter(None, map(_usual, reversed(parts))), _ALL)
        splits.setdefault(split, []).append(name)
    if _ALL in splits and set(splits) - {_ALL} <= {"validation", "test"} and len(splits) > 1:
        splits["train"] = splits.pop(_ALL)
    return splits


def _data(listed: Sequence[str], holds_records: Callable[[str], bool]) -> list[str]:
    """A table beside `metadata`, or JSON beside parquet, may be a list of classes. Its content decides."""
    names = [name for name in listed if not _NOT_DATA.search(name)]
    tables = sure = [name for name in names if name.lower().endswith(_TABLES)]
    if metadata := [name for name in tables if PurePosixPath(name).stem.lower() == "metadata"]:
        sure = metadata
    elif any(name.lower().endswith(_BINARY) for name in tables):
        sure = [name for name in tables if not name.lower().endswith(".json") or _DATA_JSON.search(name.lower())]
    tables = [*sure, *filter(holds_records, sorted(set(tables) - set(sure)))]
    return tables or [name for name in names if name.lower().endswith(SUFFIXES)]


def _holds_records(path: Path) -> bool:
    """Whether a table has a column for questions or answers, or columns for images and their labels."""
    if path.suffix.lower() in _BINARY:
        return True
    text = "\n".join(files.read_bytes(path).decode("utf-8-sig", "replace").splitlines())
    form = r'"(?:{})"\s*:' if "json" in path.suffix.lower() else r'(?m)(?:^|[,;\t|])"?(?:{})"?(?:$|[,;\t|])'
    asks, shows, labels = (
        re.search(form.format(names), text, re.IGNORECASE)
        for names in (_RECORD_NAMES, "file_name|image|image_path", "label|text")
    )
    return bool(asks or (shows and labels))
