"""Calls reward functions that were written for us, for TRL or for verl."""

import asyncio
import copy
import dataclasses
import inspect
import math
import numbers
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oddgrid.io import registry
from oddgrid.io.errors import UserError, first_line, require, unknown
from oddgrid.io.files import Json
from oddgrid.rollout import Outcome
from oddgrid.train import Example
from oddgrid.vqa.records import Record
from oddgrid.vqa.shipped import SHIPPED, suited

AUTO = "auto"


class _Term(NamedTuple):
    name: str
    weight: float
    function: Callable[..., Any] | None  # None picks a shipped one for each record.


class Rewards:
    """A weighted sum of functions, named as in "choice,0.1*format" or "my_rewards.py:accuracy"."""

    def __init__(self, names: str = AUTO) -> None:
        self._terms = [_term(text.strip()) for text in names.split(",") if text.strip()]
        require(self._terms, f"Name a reward: {', '.join([AUTO, *SHIPPED])} or MODULE:FUNCTION.")
        self._graded = next((term.name for term in self._terms if term.name in SHIPPED and term.name != "format"), "")

    def fingerprint(self) -> str:
        """Changes when a file that defines one of the user's functions does."""
        own = [term.function for term in self._terms if term.function and term.function not in SHIPPED.values()]
        return registry.source_digest(own)

    def check(self, records: Sequence[Record]) -> None:
        """Shows a mistake before the model is loaded: a function that fails, or an answer that no reply can match."""
        first = records[0]
        require(
            first.answer is not None or not (self._graded or any(term.function is None for term in self._terms)),
            f"{first.place}: no column holds the answer; there are {', '.join(first.fields)}. Name "
            "one with task.columns.answer or --answer_column, or give a reward of your own that needs none.",
        )
        for record in {(one.question, one.target): one for one in records if one.answer is not None}.values():
            try:
                score = self.accuracy(record.example(), Outcome(record.id, record.target))
            except ValueError as error:
                raise UserError(f"{record.place}: {error}.") from error
            require(
                score > 0.99 or not (self._graded or any(term.function is None for term in self._terms)),
                f"{record.place}: the reward {self._graded or AUTO} cannot read the answer {record.target[:60]!r}, so "
                "no reply could earn it.",
            )
        self.parts(first.example(), [Outcome(first.id, first.target)])

    def parts(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, np.ndarray]:
        """Each named part of each outcome's reward, weighted. A part that a reply lacks, or that is None, is 0."""
        parts: dict[str, np.ndarray] = {}
        for term in self._terms:
            for index, result in enumerate(_call(term, example, outcomes)):
                for name, value in (result if isinstance(result, Mapping) else {term.name: result}).items():
                    value = value.item() if getattr(value, "size", None) == 1 or hasattr(value, "detach") else value
                    require(
                        value is None or (isinstance(value, numbers.Real) and math.isfinite(value)),
                        f"The reward {term.name} gave {value!r:.60} for {example.answer.place}, not a number.",
                    )
                    parts.setdefault(str(name), np.zeros(len(outcomes)))[index] += term.weight * (value or 0)
        return parts

    def accuracy(self, example: Example, outcome: Outcome) -> float:
        """By the first shipped reward that was named, or else by the one that suits the answer.

        Where the data has no answers, it is the reward, kept within 0 and 1.
        """
        record = example.answer
        if record.answer is None:
            return float(np.clip(sum(self.parts(example, [outcome]).values()), 0, 1).item())
        function = SHIPPED[self._graded or suited(record.question, record.target)]
        return function(_text(outcome), {"question": record.question, "answer": record.answer})


def _term(text: str) -> _Term:
    weight, _, name = (part.strip() for part in text.rpartition("*"))
    try:
        factor = float(weight or 1)
    except ValueError:
        raise UserError(f"In the reward {text!r}, expected a number before the *.") from None
    if name.lower() in (AUTO, *SHIPPED):
        return _Term(name.lower(), factor, SHIPPED.get(name.lower()))
    if ":" not in name:
        raise unknown("reward", name, [AUTO, *SHIPPED, "MODULE:FUNCTION"])
    function = registry.load("reward", name)
    require(callable(function), f"The reward {name!r} is not a function.")
    return _Term(name.rpartition(":")[2], factor, function)


def _text(outcome: Outcome) -> str:
    return "" if outcome.response is None else outcome.response


def _call(term: _Term, example: Example, outcomes: Sequence[Outcome]) -> list[Any]:
    """What the function gives for each outcome. Its parameters' names say whose convention it follows."""
    record: Record = example.answer
    function: Callable[..., Any] = term.function or SHIPPED[suited(record.question, record.target)]
    replies = list(map(_text, outcomes))
    if function in SHIPPED.values():
        return [function(reply, {"question": record.question, "answer": record.answer}) for reply in replies]
    parameters, fields = inspect.signature(function).parameters, _fields(example)
    record = dataclasses.replace(record, answer=copy.deepcopy(record.answer))  # The function may change it.
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def by_name(keywords: Json) -> Any:
        result = function(**{key: value for key, value in keywords.items() if takes_any or key in parameters})
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    try:
        if "completions" in parameters:
            results = list(by_name(_for_trl(record, fields, outcomes)))
        elif "solution_str" in parameters:
            known = {key: fields.get(key) for key in ("data_source", "extra_info")} | {"ground_truth": record.answer}
            scores = [by_name(known | {"solution_str": reply}) for reply in replies]
            results = [score["score"] if isinstance(score, Mapping) else score for score in scores]
        else:
            whole = {"question": record.question} | fields | {"answer": record.answer}
            second = record.answer if list(parameters)[1:2] == ["ground_truth"] else whole
            results = [function(reply, second) for reply in replies]
    except Exception as error:  # It is the user's code.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f" at {frame.filename}, line {frame.lineno}" * (frame.filename != __file__)
        raise UserError(
            f"The reward {term.name} failed on {record.place}{where}: {type(error).__name__}: {first_line(error)}. It "
            f"takes (reply, record), or TRL's keywords. The record has {', '.join(fields)}."
        ) from error
    require(
        "completions" in parameters or all(result is not None for result in results),
        f"The reward {term.name} returned nothing for {record.place}.",
    )
    require(
        len(results) == len(outcomes), f"The reward {term.name} gave {len(results)} values for {len(outcomes)} replies."
    )
    return results


def _fields(example: Example) -> Json:
    """Every column, with the images decoded."""
    record: Record = example.answer
    if not record.image_column or not example.images:
        return copy.deepcopy(record.fields)
    stored = record.fields.get(record.image_column)
    if isinstance(stored, str) or (isinstance(stored, list) and isinstance(stored[0], str)):
        return copy.deepcopy(record.fields)  # Paths stay paths.
    images = [load() for load in example.images]
    return copy.deepcopy(record.fields) | {record.image_column: images if isinstance(stored, list) else images[0]}


def _for_trl(record: Record, fields: Json, outcomes: Sequence[Outcome]) -> Json:
    """As in TRL, a completion is text if the column `prompt` is, and otherwise a list of one message."""
    chat = [{"role": message.role, "content": message.text} for message in record.messages]
    prompt = fields.get("prompt", chat)
    columns = {"answer": record.answer} | {key: value for key, value in fields.items() if key != "prompt"}
    return {key: [value] * len(outcomes) for key, value in columns.items()} | {
        "prompts": [prompt] * len(outcomes),
        "completions": [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for text in map(_text, outcomes)
        ],
        "completion_ids": [[token for turn in outcome.turns for token in turn.reply.tokens] for outcome in outcomes],
        "trainer_state": None,
        **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
    }
