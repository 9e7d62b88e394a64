"""Finds the image file that labels are for."""

import collections
import itertools
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from map_agent.building.labels.records import Labelled
from oddgrid.io import terminal
from oddgrid.io.errors import UserError, require
from oddgrid.io.image_file import SUFFIXES

# Folders that tell images from labels, and not one image from another.
_GENERIC = {"images", "image", "imgs", "jpegimages", "labels", "label", "labeltxt", "annotations"}
_SPLITS = {"train", "val", "valid", "validation", "test"}


def visible(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in suffixes and path.is_file())
    return sorted(path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def named_in(source: Path, name: str) -> Path:
    """An image's name in a label file, with either kind of slash, as a path from that file's folder."""
    parts = PureWindowsPath(name.strip()).parts
    return source.parent.joinpath(*(part for part in parts if part.strip("\\/.") and ":" not in part))


class Pictures:
    """An image is found by its stem, in any case, and among those of one stem by its folders."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.paths = folder, visible(folder, SUFFIXES)
        self._by_stem = collections.defaultdict(list)
        for path in self.paths:
            self._by_stem[path.stem.lower()].append(path)

    def named(self, name: Path) -> list[Path]:
        return self._by_stem.get(name.stem.lower()) or self._by_stem.get(name.name.lower(), [])

    def match(self, labelled: Sequence[Labelled]) -> dict[Path, list[Labelled]]:
        """Each image's labels. Warns of labels without an image, and refuses any match that is in doubt."""
        claims, layers = collections.defaultdict(list), collections.defaultdict(list)
        folders = {_folders(one.image)[:1] for one in labelled}
        moved = []
        for one in labelled:
            if one.is_layer:
                layers[one.image].append(one)
            elif ranked := sorted(((_fit(one.image, path), path) for path in self.named(one.image)), reverse=True):
                (fit, path), *others = ranked
                # Where other labels name the image's folder, those of another folder are for another image.
                named, theirs = _folders(one.image)[:1], _folders(path)[:1]
                if fit[0] or not (theirs in folders or _SPLITS.issuperset(named + theirs)):
                    if not fit[0] and _folders(path.relative_to(self._folder), absolute=False) and _names_folder(one):
                        moved.append(f"{_place(one)} are used for {path}")
                    if others and others[0][0] == fit:
                        raise UserError(f"The labels of {one.image.name} could belong to {others[0][1]} or to {path}.")
                    claims[path].append((fit, one))
        if moved:
            terminal.warn(
                f"{len(moved)} image(s) are in another folder than their labels say, and were matched by name. "
                f"For example, the labels {moved[0]}."
            )
        matched = dict(layers)
        for path, own in claims.items():
            # Within one label file, a.jpg and a.png are two images. Across files they are two versions.
            depth = 3 if len({one.source for _, one in own}) == 1 else 1
            best = [one for fit, one in own if fit[:depth] == max(fit[:depth] for fit, _ in own)]
            # Two versions of one image's labels would count its objects twice.
            require(
                len(best) == 1 and path not in layers,
                f"{path} is labelled in both {_place(own[0][1])} and {_place([*layers[path], own[-1][1]][0])}. "
                "Give --labels only one of them.",
            )
            matched[path] = best
        used = set(itertools.chain(*matched.values()))
        if matched and (missing := [one for one in labelled if one not in used]):
            terminal.warn(f"{len(missing)} labelled image(s) are not in {self._folder}, such as {_place(missing[0])}.")
        return matched


def _place(labelled: Labelled) -> str:
    inner = labelled.image.relative_to(labelled.source.parent) if not labelled.is_layer else None
    return str(labelled.source) if labelled.image == labelled.source or not inner else f"{inner} of {labelled.source}"


def _names_folder(labelled: Labelled) -> bool:
    return bool(_folders(labelled.image.relative_to(labelled.source.parent), absolute=False))


def _folders(path: Path, *, absolute: bool = True) -> tuple[str, ...]:
    """From the innermost out."""
    parts = (path.absolute() if absolute else path).parent.parts
    return tuple(name for part in reversed(parts) if (name := part.lower()) not in _GENERIC)


def _fit(name: Path, path: Path) -> tuple[int, bool, bool]:
    """How many of their folders agree, then whether their suffixes do, and then their letter case."""
    agreeing = itertools.takewhile(bool, map(str.__eq__, _folders(name), _folders(path)))
    return len(list(agreeing)), name.suffix.lower() == path.suffix.lower(), name.stem == path.stem
