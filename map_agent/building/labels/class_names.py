"""The files that name YOLO's and xView's class ids."""

import functools
import re
from pathlib import Path
from typing import Any

import yaml

from oddgrid.io import files
from oddgrid.io.errors import UserError, first_line, require

FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml", "data.yml", "xview_class_labels.txt")

_NUMBERED = re.compile(r"([0-9]+)(?:\s*([:\t])\s*| +)(.+)")


class ClassFiles:
    """The file that the user gave, and those beside the labels or in the two folders above. Each is read on demand."""

    def __init__(self, given: Path | None, labels: Path) -> None:
        near = [folder for folder in (labels.resolve(), *labels.resolve().parents[:2]) if folder.is_dir()]
        self._labels, self._given, self._near = labels, [given] if given else [], near

    @functools.cached_property
    def _paths(self) -> list[Path]:
        """The nearest first. In one folder, the YAML file that a trainer reads comes before a labelling tool's list."""
        found = ([path for path in near.iterdir() if path.name.lower() in FILES] for near in self._near)
        return self._given + [path for own in found for path in sorted(own, key=lambda one: (not _is_yaml(one), one))]

    @functools.cached_property
    def names(self) -> dict[int, str]:
        if not self._paths:
            raise UserError(
                f"{self._labels} gives classes as numbers. Name them with --classes, a file that has a name or "
                "id:name on each line."
            )
        first, names = self._paths[0], _names(self._paths[0])
        for other in () if self._given or _is_yaml(first) else filter(_is_yaml, self._paths):
            require(
                "names" not in _yaml(other) or _names(other) == names,
                f"{first} and {other} name the classes differently. Give the right one with --classes.",
            )
        return names

    @functools.cached_property
    def has_keypoints(self) -> bool:
        named = [path for path in self._paths if _is_yaml(path)]
        others = [path for near in self._near[:2] for path in near.glob("*pose*.y*ml")]
        return any("kpt_shape" in _yaml(path) for path in named[:1] or others)


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def _names(path: Path) -> dict[int, str]:
    if _is_yaml(path):
        names = _yaml(path).get("names")
        listed = names if isinstance(names, dict) else dict(enumerate(names)) if isinstance(names, list) else {}
        if not listed or not all(str(key).isdecimal() for key in listed):
            raise UserError(f"{path}: expected YAML with a list of names.")
        return {int(key): name for key, name in listed.items()}
    lines = [text for line in files.read_text(path).split("\n") if (text := re.sub(r"(?:^|\s)#.*", "", line).strip())]
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    by_id = {int(match[1]): match[3] for match in numbered}
    if len(numbered) == len(lines) and all(match[2] for match in numbered):
        return by_id
    # After a mere space, the number may be part of the name, as in "2 storey".
    if len(set(by_id.values())) == len(lines) and sorted(by_id) in ([*range(len(lines))], [*range(1, len(lines) + 1)]):
        require(0 in by_id, f"{path}: in {lines[0]!r}, the number may be an id or part of the name. Write id:name.")
        return by_id
    return dict(enumerate(lines))


def _yaml(path: Path) -> dict[str, Any]:
    try:
        stored = yaml.load(files.read_text(path), yaml.BaseLoader)  # All as text: a class "no" is not False.
    except yaml.YAMLError as error:
        raise UserError(f"{path}: not valid YAML ({first_line(error)}).") from error
    return stored if isinstance(stored, dict) else {}
