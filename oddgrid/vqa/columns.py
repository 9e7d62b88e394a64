"""Which column holds the prompt, the answer and the images."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.image_file import SUFFIXES
from oddgrid.vqa.tables import Blob, as_list, is_blank

TRUTHS = ("reward_model.ground_truth", "answer", "solution", "ground_truth")
# For each role, the usual column names in order of preference. Two matches of equal preference are ambiguous.
_GUESSES = {
    "prompt": (("prompt",), ("messages", "conversations"), ("problem", "question", "query", "instruction"), ("text",)),
    "answer": (TRUTHS[:1], TRUTHS[1:], ("completion", "target", "response", "output"), ("label",)),
    "images": (("images", "image"), ("file_name", "file_names", "image_path", "img", "bytes")),
    "options": (("multi-choice options", "options", "choices"),),
    "id": (("id",), ("question_id",), ("index",), ("extra_info.index",)),
}


@dataclass(frozen=True)
class Columns:
    """Which columns to read. A dotted name means a field inside a column, and a column left empty is guessed."""

    prompt: str = ""
    answer: str = ""
    images: str = ""
    template: str = ""  # Replaces the question. It may quote columns, as in "{question} Answer with one word."
    system: str = ""  # A system prompt, for records that have none.
    image_root: str = ""  # Where relative paths start, in place of the folder of the file that holds them.


class Layout(NamedTuple):
    """The key of each role, or an empty text where there is none."""

    prompt: str
    answer: str
    images: str
    options: str
    id: str

    @classmethod
    def of(cls, rows: Iterable[Json], columns: Columns) -> "Layout":
        """One for all the rows, so that a blank cell does not send its row to another column."""
        fields: Json = {}
        for row in rows:
            fields |= {key: value for key, value in row.items() if is_blank(fields.get(key)) or fields[key] == []}
        return cls(*(_choose(role, fields, columns) for role in cls._fields))

    def describe(self) -> str:
        return ", ".join(f"{role}: {key or 'none'}" for role, key in zip(self._fields, self[:3], strict=False))


def _choose(role: str, fields: Json, columns: Columns) -> str:
    if named := getattr(columns, role, ""):
        require(key := find_key(fields, named), f"there is no column {named!r}, only {', '.join(fields)}.")
        return key
    keys = ([key for name in rank if (key := find_key(fields, name))] for rank in _GUESSES[role])
    found: list[str] = next(filter(None, ([key for key in own if cell(fields, key) is not None] for own in keys)), [])
    if role == "images" and not found:
        found = [key for key, value in fields.items() if _holds_images(value)]
    require(
        len(found) <= 1 or (role == "prompt" and columns.template),
        f"the {role} could be in {' or '.join(found)}. Name one with task.columns.{role} or --{role}_column.",
    )
    return found[0] if found else ""


def _holds_images(value: Any) -> bool:
    first = next(iter(as_list(value)), None)
    if isinstance(first, dict):
        first = first.get("bytes") or first.get("path")
    return isinstance(first, Blob | bytes) or (isinstance(first, str) and first.strip().lower().endswith(SUFFIXES))


def find_key(fields: Json, name: str) -> str:
    """The name as the row spells it, or an empty text."""
    spelled = {key.strip().lower(): key for key in fields}
    if name.lower() in spelled:
        return spelled[name.lower()]
    outer, _, inner = name.lower().partition(".")
    nested = fields.get(spelled.get(outer, ""))
    return f"{spelled[outer]}.{key}" if isinstance(nested, dict) and (key := find_key(nested, inner)) else ""


def cell(fields: Json, key: str) -> Any:
    """None if it is blank or missing."""
    outer, _, inner = key.partition(".")
    if key not in fields and isinstance(fields.get(outer), dict):
        return cell(fields[outer], inner)
    return None if not key or is_blank(value := fields.get(key)) else value
