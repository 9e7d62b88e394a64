"""Reads each row of a dataset as a prompt, its images and its answer, whichever trainer's layout it is in."""

import collections
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oddgrid.envs import Example
from oddgrid.io import terminal
from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.io.images import Size
from oddgrid.io.records import require_distinct
from oddgrid.reading import LETTERS, on_own_lines, read_options
from oddgrid.vlm import IMAGE, Message
from oddgrid.vqa import prompts
from oddgrid.vqa.chats import in_thought, is_for_training, read_chat
from oddgrid.vqa.columns import TRUTHS, Columns, Layout, cell, find_key
from oddgrid.vqa.options import (
    Choice,
    by_label,
    first_index,
    lettered,
    option_columns,
    option_lines,
    options_of,
    without_marks,
)
from oddgrid.vqa.pictures import Inspected, Picture
from oddgrid.vqa.sources import Source, find
from oddgrid.vqa.tables import Row, as_list, read_rows

# What a spreadsheet or pandas writes where it has no value.
_NO_VALUE = re.compile(r"nan|NaN|<NA>|#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!|ERROR!)|Err:[0-9]{3}")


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
    sampled_digests: tuple[str, ...] = ()
    last_reply: str | None = None  # Of a conversation whose answer is in a column of its own.
    written_reply: str | None = None  # What another column has, which may be a worked solution or a wrong reply.
    reasoning: str = ""  # What precedes the answer, if the data has that in a column of its own.
    taught_messages: tuple[int, ...] = ()  # The earlier replies of a conversation that SFT teaches too.
    source: str = ""  # The dataset's label, in a run that has several.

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
        shown = self.id, self.messages, self.pictures, self.sizes
        return Example(*shown, self.target, self, difficulty, group, self.digests, self.taught_messages, self.source)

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
    require(rows := _with_shared_images(list(read_rows(source, columns.expected))), f"{source.title} holds no records.")
    layouts, records, choices, seen = _layouts(rows, columns), [], [], dict[str, Inspected]()
    for row, (layout, separate) in zip(rows, layouts, strict=True):
        with _naming(row):
            options = options_of(cell(row.fields, layout.options), [row.fields[key] for key in separate])
            answer = by_label(cell(row.fields, layout.answer), cell(row.fields, layout.options))
        choices.append(Choice(row.place, options, answer))
    choices = without_marks(choices)
    first = first_index(choices, columns.first_index)
    for row, (layout, _), choice in zip(rows, layouts, choices, strict=True):
        with _naming(row):
            record = _record(row, layout, columns, choice.options, first)
            seen |= {picture.key: picture.inspect() for picture in record.pictures if picture.key not in seen}
        sizes, digests, sampled = list(zip(*(seen[one.key] for one in record.pictures), strict=True)) or [(), (), ()]
        records.append(replace(record, sizes=sizes, digests=digests, sampled_digests=sampled))
    if unanswered := [record for record in records if record.answer is None]:
        require(len(unanswered) == len(records), f"{unanswered[0].place}: the answer is missing.")
    _require_options_shown(records, layouts[0][0])
    indices = f" The answers count the options from {first}." * (first is not None)
    terminal.say(
        f"{source.title}: {len(records):,} records, {sum(bool(one.pictures) for one in records):,} with images. "
        f"The columns are {layouts[0][0].describe()}.{indices}"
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


def _require_options_shown(records: Sequence[Record], layout: Layout) -> None:
    """Letters may name options that an image shows. They are refused if a column that was not read could hold them."""
    letters = [record.target.strip("(). ") for record in records]
    if not set(letters) <= set(LETTERS) or any(read_options(on_own_lines(one.question)) for one in records):
        return

    def is_unread(record: Record, letter: str, key: str) -> bool:
        listed = as_list(record.fields.get(key))
        fits = len(listed) > max(LETTERS.index(letter), 1) and all(isinstance(one, str) for one in listed)
        return fits and not all(one in record.question for one in listed)

    for key in (key for key in records[0].fields if key not in layout):
        require(
            not all(is_unread(record, letter, key) for record, letter in zip(records, letters, strict=True)),
            f"{records[0].place}: the answers are letters, but no question has options. If the column {key} holds "
            "them, rename it to options. If it does not, remove it.",
        )


def _with_shared_images(rows: list[Row]) -> list[Row]:
    """In VLMEvalKit's tables, a row's image may be the index of the row that embeds it."""
    if not rows or not {"index", "image"} <= rows[0].fields.keys():
        return rows
    embedded = {
        str(row.fields.get("index")): own for row in rows if not isinstance(own := row.fields.get("image"), str)
    }
    for row in rows:
        if isinstance(index := row.fields.get("image"), str) and embedded.get(index.strip()):
            row.fields["image"] = embedded[index.strip()]
    return rows


def _layouts(rows: Sequence[Row], columns: Columns) -> list[tuple[Layout, list[str]]]:
    """Each row's, with its columns of one option each. Rows with the same keys share them."""
    alike, layouts = collections.defaultdict(list), {}
    for row in rows:
        alike[frozenset(row.fields)].append(row)
    for keys, own in alike.items():
        require_distinct(keys, own[0].place)
        with _naming(own[0]):
            layout = Layout.of((row.fields for row in own), columns)
            layouts[keys] = layout, option_columns([row.fields for row in own], layout.answer)
    return [layouts[frozenset(row.fields)] for row in rows]


def _record(row: Row, layout: Layout, columns: Columns, options: Sequence[str], first: int | None) -> Record:
    fields, images = row.fields, layout.images_of(row.fields, is_named=bool(columns.images))
    require(
        images or not isinstance(fields.get(layout.images), str) or cell(fields, layout.images),
        f"{layout.images} is blank. A record that has no image leaves it out, or has null or [] there.",
    )
    prompt = prompts.prompt_of(fields, layout, columns.template)
    messages, cells = read_chat(prompt, list(images.values()))
    messages, stated = prompts.with_objects(messages, cell(fields, layout.answer), fields)
    last_reply = messages.pop().text.strip() if messages[-1].role == "assistant" else None
    require(messages and messages[-1].role == "user", "the prompt must end with a message from the user.")
    if columns.template and not isinstance(prompt, str):
        text = prompts.filled(columns.template, fields, messages[-1].text.strip()).replace("<image>", "")
        messages[-1] = Message("user", (*(part for part in messages[-1].parts if part is IMAGE), text))
    if not isinstance(prompt, str):
        messages[-1] = prompts.with_hint(messages[-1], fields, columns.template)
    if options:
        messages[-1] = _with_options(messages[-1], options)
    messages, order = prompts.with_cited_images(messages, list(images) or range(1, len(cells) + 1))
    own = cell(fields, find_key(fields, "system"))
    is_added = messages[0].role != "system" and bool(system := own if isinstance(own, str) else columns.system)
    # A prompt's earlier replies are context. Those of a whole conversation are taught, as its last one is.
    replies = [n for n, one in enumerate(messages) if one.role == "assistant" and is_for_training(prompt[n])]
    is_conversation = last_reply is not None or layout.prompt.lower() == "instruction"
    answer = _answer(stated, layout, last_reply, is_named=bool(columns.answer))
    require(
        not isinstance(answer, str) or answer.strip() in options or not _NO_VALUE.fullmatch(answer.strip()),
        f'the answer is {answer}, which marks a missing value or a failed formula. If it is meant, write ["{answer}"].',
    )
    folder = Path(columns.image_root).expanduser() if columns.image_root else row.folder
    return Record(
        "" if (id := cell(fields, layout.id)) is None else str(id),
        row.place,
        (Message("system", system), *messages) if is_added else tuple(messages),
        tuple(Picture.of(cells[index], folder, row.place) for index in order),
        lettered(by_label(answer, cell(fields, layout.options)), options, first)
        if options and answer is not None
        else answer,
        fields,
        layout.images,
        last_reply=last_reply if last_reply != answer and layout.prompt.lower() != "prompt" else None,
        written_reply=layout.written_reply(fields) or last_reply,
        reasoning=in_thought(reasoning) if (reasoning := layout.reasoning(fields)) else "",
        taught_messages=tuple(n + is_added for n in replies if n and is_conversation),
    )


def _answer(answer: Any, layout: Layout, last_reply: str | None, *, is_named: bool) -> Any:
    if last_reply is not None and (answer is None or not (is_named or layout.answer.lower() in TRUTHS)):
        return last_reply
    if isinstance(answer, list) and answer and isinstance(answer[-1], dict) and "role" in answer[-1]:
        return read_chat(answer)[0][-1].text  # TRL's conversational completion.
    return _without_nulls(answer)


def _with_options(question: Message, options: Sequence[str]) -> Message:
    *before, end = question.parts
    if not (lines := option_lines(question.text, options)):
        return question
    return Message("user", (*before, end.rstrip() + lines) if isinstance(end, str) else (*before, end, lines))


def _without_nulls(value: Any) -> Any:
    """Parquet gives an object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
