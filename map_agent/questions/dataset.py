"""Reads the released layout: a manifest or an `index.json`, a JSON file per question, and shared images."""

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from map_agent.imagery.geometry import Size
from map_agent.questions.packed import LAYOUT
from map_agent.questions.protocols import Frame, rewrite_question
from map_agent.questions.scoring import read_truth
from map_agent.questions.tasks import TASKS, WITH_COORDINATES
from oddgrid.io import archives, files, store
from oddgrid.io.errors import UserError, require, unknown
from oddgrid.io.files import Json
from oddgrid.io.image_file import SUFFIXES, ImageFile
from oddgrid.io.paths import PathLike
from oddgrid.io.records import read_records

HUB_DATASET = "nishuo1999/UHR-Micro"
SPLITS = ("Development", "Validation", "Test", "Train")  # The released data has no Train split.
PROVENANCE = "benchmark.json"  # Written by `map-agent build`; the released data has none.
FORMAT_VERSION = 2  # Version 1 has no labels.jsonl in its splits.
MARKED, WINDOW = "Marked", "Window"  # Fields of built questions: the image has rings, or is a part of its scene.


@dataclass(frozen=True)
class Question:
    id: str  # Its file, relative to the root: the official `qa_relpath`.
    task: str
    text: str
    answer: str
    image: str  # Relative to the root.
    size: Size | None  # None if there is no manifest and the image's header cannot be read.
    image_sha256: str = ""
    extras: Json = field(default_factory=dict)  # Any other fields of the question file and the manifest.

    @property
    def is_drawn(self) -> bool:
        """Whether the builder drew its image, in RGB, so that no bands are to be chosen from it."""
        return bool(self.extras.get(MARKED) or self.extras.get(WINDOW))


@dataclass(frozen=True)
class Dataset:
    root: Path
    split: str
    questions: Sequence[Question]
    description: str  # Says what data this is, wherever a figure from it appears.
    is_from_hub: bool = False

    @property
    def is_released_test(self) -> bool:
        """Whether this is the authors' Test split. Only the hub's copy counts, as a folder cannot be verified."""
        return self.split == "Test" and self.is_from_hub


def split_name(name: str) -> str:
    names = {split.lower(): split for split in SPLITS} | {"dev": "Development", "val": "Validation"}
    if name.strip().lower() not in names:
        raise unknown("split", name, SPLITS)
    return names[name.strip().lower()]


def has_split(folder: PathLike, split: str) -> bool:
    return any(_locate(folder, split_name(split), None)[2:])


def _locate(folder: PathLike, split: str, manifests: PathLike | None) -> tuple[Path, Path, list[Path], list[Path]]:
    """The folder as unpacked, the dataset's root in it, and the split's manifests and indexes."""
    given = store.data_folder(folder).resolve()
    require(given.is_dir(), f"{folder}: no such folder.")
    if _is_packed(given):
        given = archives.unpacked(given, archives.visible_files(given), LAYOUT)
    root = next((path.parent for path in _find(given, split, ("*", "*/*")) if path.is_dir()), given)
    listings = _find(store.data_folder(manifests) if manifests else given, f"{split}.jsonl", ("*", "*/*", "*/*/*.*l"))
    indexes = [path for inner in _find(root, split, ("*",)) for path in _find(inner, "index.json", ("*",))]
    return given, root, listings, indexes


def read_dataset(folder: PathLike, split: str = "Test", manifests: PathLike | None = None) -> Dataset:
    """Reads one split of a folder in UHR-Micro's layout, and refuses invalid ground truth.

    `manifests` is the folder that holds `<Split>.jsonl`, if that is not with the data.
    """
    split = split_name(split)
    given, root, listings, indexes = _locate(folder, split, manifests)
    require(
        listings or not manifests,
        f"{manifests}: expected {split}.jsonl, but found {files.describe_contents(manifests or '')}.",
    )
    if not listings and not indexes:
        raise UserError(
            f"{given}: the layout is not recognised. Expected a manifest {split}.jsonl or {split}/index.json, beside "
            f"{split}/<Family>/<Task>/*.json and images under Datasource/. Found {files.describe_contents(given)}."
        )
    rows = read_records(listings[0]) if listings else _rows_of_index(indexes[0])
    size_of = functools.cache(functools.partial(_header_size, root))
    questions: dict[str, Question] = {}
    for place, row in rows:
        question = _question(root, place, row, size_of)
        require(questions.setdefault(question.id, question) is question, f"{place}: {question.id} is listed twice.")
    require(questions, f"{(listings or indexes)[0]} lists no questions.")

    description = f"UHR-Micro protocol on the data in {folder}"
    if (root / PROVENANCE).exists():
        made = files.read_object(root / PROVENANCE)
        files.check_version(made, FORMAT_VERSION, root / PROVENANCE)
        description = made["description"]
    return Dataset(root, split, list(questions.values()), description)


def _is_packed(folder: Path) -> bool:
    """Archives that lie beside the questions and images have been unpacked already."""
    names = [path.relative_to(folder).as_posix() for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern)]
    is_loose = any(map(LAYOUT.index.search, names)) and any(name.lower().endswith(SUFFIXES) for name in names)
    return any(map(archives.is_packed, names)) and not is_loose


def _find(folder: Path, name: str, patterns: Sequence[str]) -> list[Path]:
    """Entries of that name, in any case, at the first depth that has any."""
    for pattern in patterns:
        if found := sorted(path for path in folder.glob(pattern) if path.name.lower() == name.lower()):
            require(
                len(found) == 1,
                f"{folder} holds {name} more than once: {found[0]} and {found[-1]}. Give the folder of just one.",
            )
            return found
    return []


def _rows_of_index(path: Path) -> list[tuple[str, Json]]:
    stored = files.read_object(path)
    pairs = stored.get("pairs")
    if not isinstance(pairs, list) or not all(isinstance(pair, dict) for pair in pairs):
        raise UserError(
            f'{path}: expected {{"pairs": [{{"image": ..., "qa": ...}}]}}; found the keys {", ".join(stored)}.'
        )
    renamed = {"qa": "qa_relpath", "image": "image_relpath"}
    return [(f"{path}, pair {n}", {renamed.get(k, k): v for k, v in pair.items()}) for n, pair in enumerate(pairs, 1)]


def _header_size(root: Path, image: str) -> Size | None:
    with contextlib.suppress(UserError):  # Reported when its questions are asked, which fail alone.
        return ImageFile(root / image).stored_size
    return None


def _take(record: Json, key: str, place: object, *, needed: bool = True) -> object:
    """Removes and returns a field, whatever its case."""
    name = next((name for name in record if name.strip().lower() == key.lower() and record[name] is not None), None)
    require(name or not needed, f"{place}: expected a field {key}; found {', '.join(record) or 'none'}.")
    return record.pop(name) if name else None


def _relative(path: object, place: str) -> str:
    clean = PurePosixPath(str(path).strip().replace("\\", "/"))
    require(not clean.is_absolute() and ".." not in clean.parts, f"{place}: {path} does not lie inside the dataset.")
    return str(clean)


def _question(root: Path, place: str, row: Json, size_of: Callable[[str], Size | None]) -> Question:
    name, image = (_relative(_take(row, key, place), place) for key in ("qa_relpath", "image_relpath"))
    key = str(_take(row, "task_key", place, needed=False) or "/".join(name.split("/")[1:3])).strip()
    task = next((task for task in TASKS if task.lower() == key.lower()), None)
    if task is None:
        raise UserError(f"{place}: {unknown('task', key, TASKS)}")
    sides = [
        str(_take(row, f"image_{side}_px", place, needed=False)).removesuffix(".0") for side in ("width", "height")
    ]
    stated = sides != ["None", "None"]
    require(
        not stated or all(side.isdecimal() and 0 < int(side) < 2**31 for side in sides),
        f"{place}: the image's size, {' x '.join(sides)}, is not two whole numbers.",
    )
    size = (int(sides[0]), int(sides[1])) if stated else size_of(image)

    stored = files.read_object(root / name)
    text, answer = (_take(stored, key, root / name) for key in ("Question", "Answer"))
    answer = json.dumps(answer) if isinstance(answer, list) else str(answer).strip()
    require(isinstance(text, str) and text.strip(), f"{root / name}: the Question must be text.")
    if size:
        _check(root / name, task, str(text), answer, size)
    digest = str(row.get("image_sha256") or "")
    others = {key: value for key, value in row.items() if key != "split_position" and not key.endswith("_sha256")}
    extras = json.loads(json.dumps(others | stored), parse_constant=lambda _: None)  # NaN has no place in JSON.
    return Question(name, task, str(text), answer, image, size, digest, extras)


def _check(path: Path, task: str, text: str, answer: str, size: Size) -> None:
    try:
        read_truth(task, answer, size)
    except ValueError as error:
        raise UserError(f"{path}: the Answer {answer[:60]!r} is invalid for {task}: {error}.") from error
    try:
        rewrite_question(text, Frame(size), may_locate=task in WITH_COORDINATES)
    except ValueError as error:
        raise UserError(f"{path}: the Question is invalid for {task}: {error}.") from error
