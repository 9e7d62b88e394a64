"""Reads each row of a dataset as a prompt, its images and its answer, whichever trainer's layout it is in."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.io.images import Size
from oddgrid.io.templates import fields_of, fill
from oddgrid.reading import LETTERS
from oddgrid.train import Example
from oddgrid.vlm import Message
from oddgrid.vqa.chats import read_chat
from oddgrid.vqa.pictures import Picture
from oddgrid.vqa.sources import Source, find
from oddgrid.vqa.tables import Row, read_rows

# For each role, the usual names of its column, in ranks. Two columns of the first rank that has any are ambiguous.
_GUESSES = {
    "prompt": (("prompt",), ("messages", "conversations"), ("problem", "question", "query", "instruction"), ("text",)),
    "answer": (
        ("reward_model.ground_truth",),
        ("answer", "solution", "ground_truth"),
        ("completion", "target", "response", "output"),
        ("label",),
    ),
    "images": (("images", "image"), ("file_name", "file_names", "image_path", "img", "bytes")),
    "options": (("multi-choice options", "options", "choices"),),
    "id": (("id",), ("question_id",), ("index",), ("extra_info.index",)),
}
_OPTION_MARK = re.compile(r"\(?[A-H][.):]\s+")


@dataclass(frozen=True)
class Columns:
    """Each names a column, or with dots a field inside one. One that is left empty is guessed."""

    prompt: str = ""
    answer: str = ""
    images: str = ""
    template: str = ""  # Replaces the prompt. It may quote columns, as in "{question} Answer with one word."
    system: str = ""  # A system prompt, for records that have none.
    image_root: str = ""  # Where relative paths start, in place of the folder of the file that holds them.


@dataclass(frozen=True, slots=True)
class Record:
    id: str
    place: str  # For messages.
    messages: tuple[Message, ...]
    pictures: tuple[Picture, ...]
    answer: Any  # As the data has it. None if it has no answers.
    fields: Json  # Every column.
    image_column: str = ""
    sizes: tuple[Size, ...] = ()

    @property
    def target(self) -> str:
        """The answer as a model would write it."""
        if self.answer is None or isinstance(self.answer, str):
            return self.answer or ""
        return json.dumps(self.answer, ensure_ascii=False)

    @property
    def question(self) -> str:
        return next((message.text for message in reversed(self.messages) if message.role == "user"), "").strip()

    def example(self, difficulty: float = 0, group: str = "") -> Example:
        return Example(self.id, self.messages, self.pictures, self.sizes, self.target, self, difficulty, group)

    def column(self, name: str) -> Any:
        """Raises `UserError` if the record lacks it."""
        require(
            (key := _key(self.fields, name)) is not None,
            f"{self.place}: there is no column {name!r}, only {', '.join(self.fields)}.",
        )
        return _get(self.fields, key or "")


def read_records(data: str | Source, columns: Columns = Columns(), split: str = "train") -> list[Record]:
    """`data` is a file, a folder or a hub name. Every image's header is checked, and none is decoded."""
    source = data if isinstance(data, Source) else find(str(data), split)
    assert source is not None
    records, sizes, layouts = [], dict[str, Size](), dict[tuple[str, ...], Json]()
    for row in read_rows(source):
        try:
            present = tuple(key for key, value in row.fields.items() if not _is_blank(value))
            if present not in layouts:
                layouts[present] = _layout(row.fields, columns)
            record = _record(row, layouts[present], columns)
            for picture in record.pictures:
                if picture.key not in sizes:
                    sizes[picture.key] = picture.measure()
        except UserError as error:
            raise UserError(str(error) if str(error).startswith(row.place) else f"{row.place}: {error}") from error
        records.append(replace(record, sizes=tuple(sizes[picture.key] for picture in record.pictures)))
    require(records, f"{source.title} holds no records.")
    if unanswered := [record for record in records if record.answer is None]:
        require(len(unanswered) == len(records), f"{unanswered[0].place}: the answer is missing.")
    if len({record.id for record in records} - {""}) < len(records):
        return [replace(record, id=str(number)) for number, record in enumerate(records, 1)]
    return records


def _is_blank(value: Any) -> bool:
    return (
        value is None
        or (isinstance(value, str) and not value.strip())
        or (isinstance(value, float) and math.isnan(value))
    )


def _key(fields: Json, name: str) -> str | None:
    """The name as the row spells it."""
    spelled = {key.strip().lower(): key for key in fields}
    if (key := spelled.get(name.lower())) is not None:
        return key
    outer, _, inner = name.partition(".")
    nested = fields.get(spelled.get(outer.lower(), ""))
    return f"{spelled[outer.lower()]}.{key}" if isinstance(nested, dict) and (key := _key(nested, inner)) else None


def _get(fields: Json, key: str) -> Any:
    outer, _, inner = key.partition(".")
    return fields[key] if key in fields else _get(fields[outer], inner) if isinstance(fields.get(outer), dict) else None


def _layout(fields: Json, columns: Columns) -> Json:
    """The key of each role in rows like this one, or an empty text where they have none."""
    layout = {}
    for role, ranks in _GUESSES.items():
        if named := getattr(columns, role, ""):
            require(_key(fields, named), f"there is no column {named!r}, only {', '.join(fields)}.")
        keys = ([key for name in rank if (key := _key(fields, name))] for rank in ([[named]] if named else ranks))
        found = next(filter(None, ([key for key in rank if not _is_blank(_get(fields, key))] for rank in keys)), [""])
        require(
            len(found) == 1 or (role == "prompt" and columns.template),
            f"the {role} could be in {' or '.join(found)}. Name one with task.columns.{role} or --{role}_column.",
        )
        layout[role] = found[0]
    return layout


def _record(row: Row, layout: Json, columns: Columns) -> Record:
    fields = row.fields
    prompt, answer, images, options, id = (_get(fields, layout[role]) if layout[role] else None for role in _GUESSES)
    if columns.template:
        prompt = _filled(columns.template, fields, prompt)
    require(
        prompt is not None,
        f"no column holds a prompt; there are {', '.join(fields)}. Name one with task.columns.prompt or "
        "--prompt_column, or give the question itself with task.template or --template.",
    )
    if isinstance(prompt, str) and (listed := _options(options, fields)):
        prompt, answer = _with_options(prompt, listed, answer)
    cells = _as_list(images) if images is not None else []
    messages, cells = read_chat(prompt, cells)
    if messages[-1].role == "assistant":
        last = messages.pop().text.strip()
        answer = answer if columns.answer and answer is not None else last
    require(messages and messages[-1].role == "user", "the prompt must end with a message of the user's.")
    if isinstance(answer, list) and answer and isinstance(answer[-1], dict) and "role" in answer[-1]:
        answer = read_chat(answer)[0][-1].text  # TRL's conversational completion.
    own = _get(fields, key) if (key := _key(fields, "system")) else None
    if messages[0].role != "system" and (system := own if isinstance(own, str) and own.strip() else columns.system):
        messages.insert(0, Message("system", system))
    folder = Path(columns.image_root).expanduser() if columns.image_root else row.folder
    pictures = tuple(Picture.of(cell, folder, row.place) for cell in cells)
    id = "" if id is None else str(id)
    return Record(id, row.place, tuple(messages), pictures, _without_nulls(answer), fields, layout["images"])


def _filled(template: str, fields: Json, prompt: Any) -> str:
    values = {key.lower(): value for key, value in fields.items()} | ({"prompt": prompt} if prompt else {})
    for name in fields_of(template):
        require(
            isinstance(values.get(name.lower()), str | int | float),
            f"the template has {{{name}}}, but no such column holds text; there are {', '.join(fields)}.",
        )
    return fill(template, **values)


def _as_list(cell: Any) -> list[Any]:
    """A table of text holds a list as it is written in JSON or in Python."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]") and len(cell) < 10_000:
        with contextlib.suppress(ValueError, SyntaxError, RecursionError):
            cell = ast.literal_eval(cell)
    return cell if isinstance(cell, list) else [cell]


def _options(cell: Any, fields: Json) -> list[str]:
    options = _as_list(cell) if cell is not None else [fields[key] for key in LETTERS if not _is_blank(fields.get(key))]
    require(len(options) <= len(LETTERS), f"there are {len(options)} options, and at most {len(LETTERS)} can be read.")
    texts = [str(option).strip() for option in options]
    is_lettered = all(map(_OPTION_MARK.match, texts))
    return [_OPTION_MARK.sub("", text, count=1) if is_lettered else text for text in texts] if len(texts) > 1 else []


def _with_options(prompt: str, options: Sequence[str], answer: Any) -> tuple[str, Any]:
    """An answer that is an option's index or words becomes its letter."""
    if isinstance(answer, int) and not isinstance(answer, bool):
        require(0 <= answer < len(options), f"the answer {answer} is not the index of one of {len(options)} options.")
        answer = LETTERS[answer]
    elif isinstance(answer, str) and answer.strip() in options and answer.strip() not in LETTERS[: len(options)]:
        answer = LETTERS[options.index(answer.strip())]
    if all(
        re.search(rf"\b{letter}[.):]\s*{re.escape(words)}", prompt)
        for letter, words in zip(LETTERS, options, strict=False)
    ):
        return prompt, answer
    lines = [f"{letter}. {words}" for letter, words in zip(LETTERS, options, strict=False)]
    return "\n".join(
        [prompt.rstrip(), *lines, "Answer with the letter of each right option, and nothing else."]
    ), answer


def _without_nulls(value: Any) -> Any:
    """Parquet gives an object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
