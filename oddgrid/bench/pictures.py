"""Finds the pictures that an odd-one-out set is made of: in class folders, or in MVTec-AD's or VisA's layout."""

import collections
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from oddgrid.io import archives, files, terminal
from oddgrid.io.errors import UserError, require, unknown
from oddgrid.io.image_file import SUFFIXES
from oddgrid.io.paths import local_path
from oddgrid.io.threads import cores, map_ahead

_GOOD, _DEFECTIVE = "good", "defective"
_SPLIT_FOLDERS = {"train", "training", "val", "valid", "validation", "test"}
_SPLIT_BY_TENTH = ("test", "test", "val", *["train"] * 7)


class Picture(NamedTuple):
    path: str  # From the folder that was given.
    digest: str  # Of the file's bytes.

    @property
    def split(self) -> str:
        """It follows from the contents alone, so it stays when other files come or go."""
        return _SPLIT_BY_TENTH[int(self.digest, 16) % 10]


class Contrast(NamedTuple):
    """What one grid may be drawn from."""

    usual_name: str
    odd_name: str
    usual: Sequence[Picture]
    odd: Sequence[Picture]


class _Label(NamedTuple):
    product: str  # Empty for class folders.
    name: str


class PictureSet:
    def __init__(self, folder: str | Path, pairs: Sequence[tuple[str, str]] = ()) -> None:
        """`pairs` names classes that look alike. Without it, any two classes may meet."""
        self.root = local_path(folder)
        require(self.root.is_dir(), f"{folder}: no such folder.")
        paths = sorted(name for name in archives.visible_files(self.root) if name.lower().endswith(SUFFIXES))
        parts = {path: label for path in paths if (label := _part(self.root, path))}
        self.has_defects = {label.name for label in parts.values()} == {_GOOD, _DEFECTIVE}
        labels = parts if self.has_defects else _classes(self.root, paths)
        names = sorted(set(labels.values()))
        if self.has_defects:
            require(not pairs, f"{folder} holds good and defective parts, so it has no classes to pair.")
            self._pairs = [(label, label._replace(name=_DEFECTIVE)) for label in names if label.name == _GOOD]
        else:
            self._pairs = _named_pairs(pairs, names) or list(itertools.permutations(names, 2))
        used = set(itertools.chain(*self._pairs))
        self._pictures = _distinct(self.root, {path: label for path, label in labels.items() if label in used})

    def contrasts(self, split: str) -> list[Contrast]:
        own = collections.defaultdict(list)
        for picture, label in self._pictures.items():
            if picture.split == split:
                own[label].append(picture)
        return [Contrast(usual.product or usual.name, odd.name, own[usual], own[odd]) for usual, odd in self._pairs]


def _part(root: Path, path: str) -> _Label | None:
    """The label of a picture of a manufactured part. Masks, which lie in other folders, have none."""
    folders = (root.resolve().name, *Path(path).parts[:-1])
    match [name.lower() for name in folders]:
        case [*above, "train" | "test", kind] if above:  # MVTec-AD.
            return _Label(folders[-3], _GOOD if kind == "good" else _DEFECTIVE)
        case [*above, "data", "images", "normal" | "anomaly" as kind] if above:  # VisA.
            return _Label(folders[-4], _GOOD if kind == "normal" else _DEFECTIVE)
    return None


def _classes(root: Path, paths: Sequence[str]) -> dict[str, _Label]:
    labels = {path: _Label("", Path(path).parts[0]) for path in paths if len(Path(path).parts) > 1}
    names = {label.name.lower() for label in labels.values()}
    if len(names) < 2 or len(names & _SPLIT_FOLDERS) > 1:
        raise UserError(
            f"{root}: expected a folder of pictures for each of two or more classes, or MVTec-AD's or VisA's layout, "
            f"but found {files.describe_contents(root)}."
        )
    if loose := len(paths) - len(labels):
        terminal.warn(f"{loose} picture(s) in {root} are in no class's folder, and are left out.")
    return labels


def _named_pairs(pairs: Sequence[tuple[str, str]], labels: Sequence[_Label]) -> list[tuple[_Label, _Label]]:
    """Each of a pair may be the odd one."""
    known = {label.name: label for label in labels}
    for first, second in pairs:
        require(first != second, f"The class {first!r} cannot be paired with itself.")
        for name in {first, second} - known.keys():
            raise unknown("class", name, known)
    return sorted({(known[usual], known[odd]) for pair in pairs for usual, odd in itertools.permutations(pair)})


def _distinct(root: Path, labels: dict[str, _Label]) -> dict[Picture, _Label]:
    """Copies of a file count once. One that is filed under two labels has no right answer, and is left out."""

    def read(path: str) -> Picture:
        return Picture(path, hashlib.sha256(files.read_bytes(root / path)).hexdigest())

    copies = collections.defaultdict(list)
    for picture in map_ahead(read, labels, workers=cores(), ahead=4 * cores()):
        copies[picture.digest].append(picture)
    doubtful = [own for own in copies.values() if len({labels[picture.path] for picture in own}) > 1]
    if doubtful:
        example = " and ".join(picture.path for picture in doubtful[0])
        terminal.warn(f"{len(doubtful)} picture(s) in {root} have two labels, such as {example}, and are left out.")
    return {own[0]: labels[own[0].path] for own in copies.values() if own not in doubtful}
