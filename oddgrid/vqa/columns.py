"""Which column holds the prompt, the answer and the images."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.image_file import SUFFIXES
from oddgrid.reading import read_options
from oddgrid.vqa.tables import Blob, as_list, is_blank

TRUTHS = ("reward_model.ground_truth", "answer", "solution", "ground_truth")
_REPLIES = ("completion", "target", "response", "output")
_REASONING = ("reasoning", "reasoning_content", "thinking", "think", "rationale", "cot")
_NUMBERED_IMAGE = re.compile(
    r"(?:(?:image|img)(?:[ _-]?(?:path|file|url))?|file_name)[ _-]?([0-9]{1,3})(?:[ _-](?:path|file|file_name|url))?"
)
_OPTION_LIST = re.compile(
    r"(?:(?:answer|multi(?:ple)?)[ _-]?)?(?:option|choice|candidate)s?(?:[ _-]?(?:answers|list))?"
)
_RIGHT_ONE = re.compile(r"correct|gold|answer[ _]?(?:idx|index|key)")  # Beside it, `answers` may be the options.
# For each role, the usual column names in order of preference. Two matches of equal preference are ambiguous.
_GUESSES = {
    "prompt": (("prompt",), ("messages", "conversations"), ("problem", "question", "query", "instruction"), ("text",)),
    "answer": (TRUTHS[:1], TRUTHS[1:], _REPLIES, ("label",), ("answers",)),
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
    first_index: str = ""  # "0" or "1", if the answers are the indices of options.

    def __post_init__(self) -> None:
        require(self.first_index in ("", "0", "1"), f"first_index must be 0 or 1, not {self.first_index!r}.")

    @property
    def expected(self) -> set[str]:
        """The names that a table's heading may have."""
        named = {name.lower().partition(".")[0] for name in (self.prompt, self.answer, self.images) if name}
        return named or {name for ranks in _GUESSES.values() for rank in ranks for name in rank}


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

    def images_of(self, fields: Json, *, is_named: bool = False) -> dict[int, Any]:
        """A row's image cells by their numbers. The columns image_1, image_2 and so on follow an unnumbered one."""
        keys = _numbered_images(fields)
        numbered = {number: own for number, key in keys.items() if (own := cell(fields, key)) is not None}
        if self.images in keys.values():
            return numbered
        listed = [] if (own := cell(fields, self.images)) is None else as_list(own)
        if not numbered or (is_named and 1 in keys):
            return dict(enumerate(listed, 1))
        listed = [one for one in listed if one not in numbered.values()]
        return dict(enumerate(listed, min(numbered) - len(listed))) | numbered

    def written_reply(self, fields: Json) -> str | None:
        """A reply that a column other than the answer's writes out, such as a worked solution."""
        return _first_text(fields, (*_REPLIES, "solution"), self.answer)

    def reasoning(self, fields: Json) -> str | None:
        return _first_text(fields, _REASONING, self.answer)

    def describe(self) -> str:
        return ", ".join(f"{role}: {key or 'none'}" for role, key in zip(self._fields, self[:3], strict=False))


def _choose(role: str, fields: Json, columns: Columns) -> str:
    if named := getattr(columns, role, ""):
        require(key := find_key(fields, named), f"there is no column {named!r}, only {', '.join(fields)}.")
        return key
    keys = ([key for name in rank if (key := find_key(fields, name))] for rank in _GUESSES[role])
    found: list[str] = next(filter(None, ([key for key in own if cell(fields, key) is not None] for own in keys)), [])
    if role == "images" and not found:
        found = [*_numbered_images(fields).values()][:1] or [key for key, own in fields.items() if _holds_images(own)]
    if role == "options" and not found:
        found = [key for key, own in fields.items() if _OPTION_LIST.fullmatch(key.strip().lower()) and _is_several(own)]
    if role == "answer" and found and found[0].strip().lower() == "answers":
        found += [key for key in fields if _RIGHT_ONE.match(key.strip().lower())]
    if role == "answer" and len(found) > 1 and _is_worked_out(fields):
        found = [key for key in found if key.lower() != "solution"]
    require(len(found) <= 1 or role != "options", f"the options could be in {' or '.join(found)}. Keep one of them.")
    require(
        len(found) <= 1 or (role == "prompt" and columns.template),
        f"the {role} could be in {' or '.join(found)}. Name one with task.columns.{role} or --{role}_column.",
    )
    return found[0] if found else ""


def _numbered_images(fields: Json) -> dict[int, str]:
    matches = ((_NUMBERED_IMAGE.fullmatch(key.strip().lower()), key) for key in sorted(fields, key=len, reverse=True))
    return dict(sorted({int(match[1]): key for match, key in matches if match}.items()))  # The shortest name wins.


def _is_several(value: Any) -> bool:
    return isinstance(value, dict) or len(as_list(value)) > 1 or (isinstance(value, str) and bool(read_options(value)))


def _is_worked_out(fields: Json) -> bool:
    """Whether the column `solution` is a longer text that leads to the column `answer`, as in MATH."""
    solution, answer = (str(cell(fields, find_key(fields, name))) for name in ("solution", "answer"))
    return answer in solution and len(solution.split()) > len(answer.split()) + 2


def _first_text(fields: Json, names: Iterable[str], other_than: str) -> str | None:
    keys = (key for name in names if (key := find_key(fields, name)) and key != other_than)
    return next((text.strip() for key in keys if isinstance(text := cell(fields, key), str)), None)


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
