"""A row's conversation, from the columns and placeholders in which other trainers and benchmarks keep its parts."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.io.templates import fields_of, fill
from oddgrid.vlm import IMAGE, Message
from oddgrid.vlm.messages import ImageSlot
from oddgrid.vqa.columns import Layout, cell, find_key
from oddgrid.vqa.tables import as_list

_CITATION = re.compile(r"<\|?image[ _]?([0-9]{1,3})\|?>", re.IGNORECASE)
_PLACEHOLDERS = {"<ref-object>": "ref", "<bbox>": "bbox"}  # ms-swift's, and their lists in the column `objects`.


def prompt_of(fields: Json, layout: Layout, template: str) -> Any:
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
    if isinstance(prompt, list):
        return prompt
    text = filled(template, fields, prompt) if template else prompt
    return line + str(text) if (line := _hint_line(fields, str(text), template)) else text


def with_hint(question: Message, fields: Json, template: str) -> Message:
    """For a conversation's last question. The hint follows any images that open it."""
    if not (line := _hint_line(fields, question.text, template)):
        return question
    start = next((n for n, part in enumerate(question.parts) if part is not IMAGE), len(question.parts))
    return Message(question.role, (*question.parts[:start], line, *question.parts[start:]))


def _hint(fields: Json) -> str:
    """Empty where a table has written a missing value out."""
    hint = cell(fields, find_key(fields, "hint"))
    text = " ".join(map(str, hint)) if isinstance(hint, list) else "" if hint is None else str(hint)
    return "" if text.strip().lower() in ("nan", "null", "<na>") else text


def _hint_line(fields: Json, question: str, template: str) -> str:
    """Empty if the question states the hint already, as a sentence or a line of its own."""
    if not (words := (hint := _hint(fields)).strip()) or "hint" in map(str.lower, fields_of(template)):
        return ""
    end = r"(?:(?<=[.?!])|(?=[.?!]?[ \t]*$|[.?!]\s))"
    is_stated = words in question and re.search(rf"(?m)(?:^|[.?!:]\s|>)\s*{re.escape(words)}{end}", question)
    return "" if is_stated else f"Hint: {hint}\n"


def filled(template: str, fields: Json, question: str | None) -> str:
    """Of the columns that it quotes, only a hint may be blank."""
    values = {"question": question} | {key.lower(): value for key, value in fields.items()}
    values |= {"prompt": question} if question else {}
    for name in map(str.lower, fields_of(template)):
        if name == "hint" and not _hint(fields):
            template = re.sub(r"\{hint\}\s*", "", template, flags=re.IGNORECASE)
            continue
        cause = "that is blank here" if name in map(str.lower, fields) else f"the columns are {', '.join(fields)}"
        require(
            isinstance(cell(values, name), str | int | float), f"the template needs text for {{{name}}}, but {cause}."
        )
    return fill(template, **values)


def with_objects(messages: Sequence[Message], answer: Any, fields: Json) -> tuple[list[Message], Any]:
    """With each of ms-swift's placeholders replaced by the next name or box of the column `objects`."""
    objects = cell(fields, find_key(fields, "objects"))
    if isinstance(objects, str) and objects.startswith("{"):
        objects = as_list(f"[{objects}]")[0]
    if (listed := as_list(objects)) != [objects] and all(isinstance(one, dict) and "caption" in one for one in listed):
        objects = {"ref": [one["caption"] for one in listed], "bbox": [one.get("bbox") for one in listed]}  # Version 2.
    if not isinstance(objects, Mapping):
        texts = [*(one.text for one in messages), str(answer)]
        has_placeholder = any("<ref-object>" in text or text.strip() == "<bbox>" for text in texts)
        cause = "no column objects says what they stand for" if objects is None else "objects lacks ref and bbox"
        require(not has_placeholder, f"it has <ref-object> or <bbox>, but {cause}.")
        return list(messages), answer
    remaining = {tag: iter(objects.get(key) or ()) for tag, key in _PLACEHOLDERS.items()}

    def next_object(match: re.Match[str]) -> str:
        if (value := next(remaining[match[0]], None)) is None:
            raise UserError(f"it has more of {match[0]} than objects.{_PLACEHOLDERS[match[0]]} has entries.")
        return value if isinstance(value, str) else json.dumps(value)

    def replaced(part: Any) -> Any:
        return re.sub("|".join(_PLACEHOLDERS), next_object, part) if isinstance(part, str) else part

    messages = [Message(message.role, tuple(map(replaced, message.parts))) for message in messages]
    return messages, answer if messages[-1].role == "assistant" else replaced(answer)


def with_cited_images(messages: Sequence[Message], numbers: Sequence[int]) -> tuple[list[Message], list[int]]:
    """Puts each image where `<image N>` first cites it, after the words "image N". Any others open the question.

    `numbers` are those of the images. It also returns the order in which they now stand, as indices.
    """
    cited = [int(number) for message in messages for number in _CITATION.findall(message.text)]
    if not cited:
        return list(messages), list(range(len(numbers)))
    for number in set(cited) - set(numbers):
        raise UserError(f"it cites <image {number}>, but has {len(numbers)} image(s), and none of that number.")
    uncited, placed = [number for number in numbers if number not in cited], list[int]()

    def show(number: int) -> Iterator[str | ImageSlot]:
        yield f"image {number}"
        if number not in placed:
            placed.append(number)
            yield IMAGE

    def parts(message: Message) -> Iterator[str | ImageSlot]:
        while message.role == "user" and uncited:
            yield from (*show(uncited.pop(0)), "\n")
        for index, piece in enumerate(_CITATION.split(message.text)):
            yield from show(int(piece)) if index % 2 else filter(None, [piece])

    return [Message(one.role, tuple(parts(one))) for one in messages], list(map(list(numbers).index, placed))
