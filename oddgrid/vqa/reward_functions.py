"""Calls a user's reward function as the trainer that it was written for would: ours, TRL, verl or EasyR1."""

import asyncio
import copy
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.files import Json
from oddgrid.rollout import Outcome
from oddgrid.train import Example
from oddgrid.train.env import OVERALL
from oddgrid.vqa.records import Record


def call_reward(name: str, function: Callable[..., Any], example: Example, outcomes: Sequence[Outcome]) -> list[Any]:
    """For each outcome, a number, named parts, or under TRL's convention None."""
    record: Record = example.answer
    fields = _fields(example)
    try:
        results = _by_convention(function, record, fields, outcomes)
    except Exception as error:  # It is the user's code.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f" at {frame.filename}, line {frame.lineno}" * (frame.filename != __file__)
        raise UserError(
            f"The reward {name} failed on {record.place}{where}: {type(error).__name__}: {first_line(error)}. It takes "
            f"(reply, record), or what TRL, verl or EasyR1 would give it. The record has {', '.join(fields)}."
        ) from error
    may_abstain = "completions" in inspect.signature(function).parameters
    require(
        may_abstain or all(result is not None for result in results),
        f"The reward {name} returned nothing for {record.place}.",
    )
    require(len(results) == len(outcomes), f"The reward {name} gave {len(results)} values for {len(outcomes)} replies.")
    return results


def reply_text(outcome: Outcome) -> str:
    return "" if outcome.response is None else outcome.response


def _by_convention(
    function: Callable[..., Any], record: Record, fields: Json, outcomes: Sequence[Outcome]
) -> list[Any]:
    """The names of the function's parameters say whose convention it follows."""
    parameters = inspect.signature(function).parameters
    first, second, *_ = *parameters, "", ""
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    replies, answer = list(map(reply_text, outcomes)), copy.deepcopy(record.answer)  # The function may change it.

    def call(*arguments: Any, **offered: Any) -> Any:
        result = function(
            *arguments, **{key: value for key, value in offered.items() if takes_any or key in parameters}
        )
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    if "completions" in parameters:
        return list(call(**_for_trl(record, {"answer": answer} | fields, outcomes)))
    for_verl = {
        "data_source": fields.get("data_source"),
        "extra_info": fields.get("extra_info"),
        "ground_truth": answer,
    }
    if "solution_str" in parameters:
        return [_score_is_overall(call(solution_str=reply, **for_verl)) for reply in replies]
    if "solution_strs" in parameters:
        in_lists = {f"{key}s": [value] * len(replies) for key, value in for_verl.items()}
        return list(map(_score_is_overall, call(solution_strs=replies, **in_lists)))
    for_easyr1 = [
        {"response": reply, "response_length": len(_tokens(outcome)), "ground_truth": answer}
        for reply, outcome in zip(replies, outcomes, strict=True)
    ]
    if first == "reward_inputs":
        return list(call(for_easyr1))
    if first == "reward_input":
        return list(map(call, for_easyr1))
    if second == "ground_truths":
        return list(call(replies, [answer] * len(replies)))
    if second == "ground_truth":
        return [_score_is_overall(call(reply, answer)) for reply in replies]
    whole = {"question": record.question} | fields | {"answer": answer}
    return [call(reply, whole) for reply in replies]


def _score_is_overall(result: Any) -> Any:
    """In verl, `score` is the reward and any other keys are logged."""
    if isinstance(result, Mapping) and "score" in result and OVERALL not in result:
        return {OVERALL if key == "score" else key: value for key, value in result.items()}
    return result


def _fields(example: Example) -> Json:
    """Every column, with embedded images decoded. Paths stay paths."""
    record: Record = example.answer
    fields, stored = copy.deepcopy(record.fields), record.fields.get(record.image_column)
    if not stored or not example.images or isinstance(stored[0] if isinstance(stored, list) else stored, str):
        return fields
    images = [load() for load in example.images]
    return fields | {record.image_column: images if isinstance(stored, list) else images[0]}


def _tokens(outcome: Outcome) -> list[int]:
    return [token for turn in outcome.turns for token in turn.reply.tokens]


def _for_trl(record: Record, fields: Json, outcomes: Sequence[Outcome]) -> Json:
    """As in TRL, a completion is text if the column `prompt` is, and otherwise a list of one message."""
    chat = [{"role": message.role, "content": message.text} for message in record.messages]
    prompt = fields.get("prompt", chat)
    return {key: [value] * len(outcomes) for key, value in fields.items() if key != "prompt"} | {
        "prompts": [prompt] * len(outcomes),
        "completions": [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for text in map(reply_text, outcomes)
        ],
        "completion_ids": list(map(_tokens, outcomes)),
        "trainer_state": None,
        **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
    }
