"""Reads each row of a dataset as a prompt, its images and its answer, whichever trainer's layout it is in."""

import collections
import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oddgrid.io import terminal
from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.io.images import Size
from oddgrid.io.templates import fields_of, fill
from oddgrid.train import Example
from oddgrid.vlm import IMAGE, Message
from oddgrid.vqa.chats import read_chat
from oddgrid.vqa.columns import TRUTHS, Columns, Layout, cell, find_key
from oddgrid.vqa.options import are_indexed, lettered, option_lines, options_of
from oddgrid.vqa.pictures import Picture
from oddgrid.vqa.sources import Source, find
from oddgrid.vqa.tables import Row, as_list, read_rows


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
    digests: tuple[str, ...] = ()  # Of the images' contents and not their paths, so that the data may move.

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
            key := find_key(self.fields, name),
            f"{self.place}: there is no column {name!r}, only {', '.join(self.fields)}.",
        )
        return cell(self.fields, key)


def read_records(data: str | Source, columns: Columns = Columns(), split: str = "train") -> list[Record]:  # noqa: B008
    """`data` is a file, a folder or a hub name. Every image's header is checked, and none is decoded."""
    source = data if isinstance(data, Source) else find(str(data), split)
    require(rows := list(read_rows(source)), f"{source.title} holds no records.")
    layouts, records, choices, seen = _layouts(rows, columns), [], [], dict[str, tuple[Size, str]]()
    for row, layout in zip(rows, layouts, strict=True):
        with _naming(row):
            choices.append((options_of(cell(row.fields, layout.options), row.fields), cell(row.fields, layout.answer)))
    is_indexed = are_indexed(choices)
    for row, layout, (options, _) in zip(rows, layouts, choices, strict=True):
        with _naming(row):
            record = _record(row, layout, columns)
            record = _with_options(record, options, is_indexed=is_indexed) if options else record
            seen |= {picture.key: picture.inspect() for picture in record.pictures if picture.key not in seen}
        own = [seen[picture.key] for picture in record.pictures]
        records.append(replace(record, sizes=tuple(size for size, _ in own), digests=tuple(mark for _, mark in own)))
    if unanswered := [record for record in records if record.answer is None]:
        require(len(unanswered) == len(records), f"{unanswered[0].place}: the answer is missing.")
    terminal.say(
        f"{source.title}: {len(records):,} records, {sum(bool(one.pictures) for one in records):,} with images. "
        f"The columns are {layouts[0].describe()}."
    )
    if len({record.id for record in records} - {""}) < len(records):
        if any(record.id for record in records):
            terminal.warn(
                f"{source.title}: some ids are blank or repeated, so the records are numbered from 1 instead."
            )
        return [replace(record, id=str(number)) for number, record in enumerate(records, 1)]
    return records


@contextlib.contextmanager
def _naming(row: Row) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(str(error) if str(error).startswith(row.place) else f"{row.place}: {error}") from error


def _layouts(rows: Sequence[Row], columns: Columns) -> list[Layout]:
    """Each row's. Rows with the same keys share one."""
    alike, layouts = collections.defaultdict(list), {}
    for row in rows:
        alike[frozenset(row.fields)].append(row)
    for keys, own in alike.items():
        with _naming(own[0]):
            layouts[keys] = Layout.of((row.fields for row in own), columns)
    return [layouts[frozenset(row.fields)] for row in rows]


def _record(row: Row, layout: Layout, columns: Columns) -> Record:
    fields, answer, images = row.fields, cell(row.fields, layout.answer), cell(row.fields, layout.images)
    require(
        images is not None or not layout.images or not isinstance(fields.get(layout.images), str),
        f"{layout.images} is blank. A record that has no image leaves it out, or has null or [] there.",
    )
    prompt = _prompt(fields, layout, columns.template)
    messages, cells = read_chat(prompt, as_list(images) if images is not None else [])
    if messages[-1].role == "assistant":
        last = messages.pop().text.strip()
        answer = answer if answer is not None and (columns.answer or layout.answer.lower() in TRUTHS) else last
    require(messages and messages[-1].role == "user", "the prompt must end with a message from the user.")
    if columns.template and not isinstance(prompt, str):
        text = _filled(columns.template, fields, messages[-1].text.strip()).replace("<image>", "")
        messages[-1] = Message("user", (*(part for part in messages[-1].parts if part is IMAGE), text))
    if isinstance(answer, list) and answer and isinstance(answer[-1], dict) and "role" in answer[-1]:
        answer = read_chat(answer)[0][-1].text  # TRL's conversational completion.
    own = cell(fields, find_key(fields, "system"))
    if messages[0].role != "system" and (system := own if isinstance(own, str) else columns.system):
        messages.insert(0, Message("system", system))
    folder = Path(columns.image_root).expanduser() if columns.image_root else row.folder
    pictures = tuple(Picture.of(one, folder, row.place) for one in cells)
    id = "" if (id := cell(fields, layout.id)) is None else str(id)
    return Record(id, row.place, tuple(messages), pictures, _without_nulls(answer), fields, layout.images)


def _prompt(fields: Json, layout: Layout, template: str) -> Any:
    """Text, with the template applied, or else messages."""
    for medium in ("video", "videos", "audio", "audios"):
        require(not fields.get(medium), f"it has {medium}, and only images can be read.")
    prompt = cell(fields, layout.prompt)
    require(
        layout.prompt or template,
        f'no column holds a prompt; there are {", ".join(fields)}. Give the question with --config.task.template="...",'
        " or name its column with --config.task.columns.prompt. In eval.py these are --template and --prompt_column.",
    )
    require(prompt is not None or template, f"{layout.prompt} is blank.")
    if isinstance(prompt, str) and isinstance(next(iter(turns := as_list(prompt)), None), dict):
        return turns
    if layout.prompt.lower() == "instruction":  # Alpaca's layout.
        prompt = "\n".join(str(text) for text in (prompt, cell(fields, "input")) if text is not None)
        if history := cell(fields, "history"):
            pairs = as_list(history)
            require(all(isinstance(pair, list) and len(pair) == 2 for pair in pairs), "history must be pairs of texts.")
            texts = [*(text for pair in pairs for text in pair), prompt]
            return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return _filled(template, fields, prompt) if template and not isinstance(prompt, list) else prompt


def _filled(template: str, fields: Json, question: str | None) -> str:
    values = {"question": question} | {key.lower(): value for key, value in fields.items()}
    values |= {"prompt": question} if question else {}
    for name in fields_of(template):
        require(
            isinstance(cell(values, name.lower()), str | int | float),
            f"the template has {{{name}}}, but no such column holds text; there are {', '.join(fields)}.",
        )
    return fill(template, **values)


def _with_options(record: Record, options: Sequence[str], *, is_indexed: bool) -> Record:
    *earlier, last = record.messages
    *before, end = last.parts
    if lines := option_lines(last.text, options):
        last = Message("user", (*before, end.rstrip() + lines) if isinstance(end, str) else (*before, end, lines))
    answer = None if record.answer is None else lettered(record.answer, options, is_indexed=is_indexed)
    return replace(record, messages=(*earlier, last), answer=answer)


def _without_nulls(value: Any) -> Any:
    """Parquet gives an object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
