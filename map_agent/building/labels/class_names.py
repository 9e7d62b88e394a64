"""The files that name YOLO's and xView's class ids."""

import functools
import re
from pathlib import Path
from typing import Any

import yaml

from oddgrid.io import files
from oddgrid.io.errors import UserError, first_line

FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml", "data.yml", "xview_class_labels.txt")

_YAML = (".yaml", ".yml")


class ClassFiles:
    """The file that the user gave, and those beside the labels or in the two folders above. Each is read on demand."""

    def __init__(self, given: Path | None, labels: Path) -> None:
        near = [folder for folder in (labels.resolve(), *labels.resolve().parents[:2]) if folder.is_dir()]
        self._labels, self._given, self._near = labels, [given] if given else [], near

    @functools.cached_property
    def _paths(self) -> list[Path]:
        return self._given + [
            path for near in self._near for path in sorted(near.iterdir()) if path.name.lower() in FILES
        ]

    @functools.cached_property
    def names(self) -> dict[int, str]:
        if not self._paths:
            raise UserError(
                f"{self._labels} gives classes as numbers. Name them with --classes, a file that has a name or "
                "id:name on each line."
            )
        path = self._paths[0]
        if path.suffix.lower() in _YAML:
            names = _yaml(path).get("names")
            listed = names if isinstance(names, dict) else dict(enumerate(names)) if isinstance(names, list) else {}
            if not listed or not all(str(key).isdecimal() for key in listed):
                raise UserError(f"{path}: expected YAML with a list of names.")
            return {int(key): name for key, name in listed.items()}
        lines = [line.strip() for line in files.read_text(path).split("\n") if line.strip()]
        numbered = [match for line in lines if (match := re.fullmatch(r"([0-9]+)\s*[:\s]\s*(.+)", line))]
        return (
            {int(match[1]): match[2] for match in numbered} if len(numbered) == len(lines) else dict(enumerate(lines))
        )

    @functools.cached_property
    def has_keypoints(self) -> bool:
        named = [path for path in self._paths if path.suffix.lower() in _YAML]
        others = [path for near in self._near[:2] for path in near.glob("*pose*.y*ml")]
        return any("kpt_shape" in _yaml(path) for path in named[:1] or others)


def _yaml(path: Path) -> dict[str, Any]:
    try:
        stored = yaml.load(files.read_text(path), yaml.BaseLoader)  # All as text: a class "no" is not False.
    except yaml.YAMLError as error:
        raise UserError(f"{path}: not valid YAML ({first_line(error)}).") from error
    return stored if isinstance(stored, dict) else {}
