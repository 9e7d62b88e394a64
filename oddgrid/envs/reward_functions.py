"""Calls a user's reward function as the trainer that it was written for would: ours, TRL, verl or EasyR1."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from oddgrid.envs.env import OVERALL
from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.rollout import Message, Outcome
from oddgrid.rollout.workers import Pending, Workers


class RewardRecord(NamedTuple):
    """What a reward function is told of an example."""

    place: str  # For messages.
    messages: Sequence[Message]
    question: str
    answer: Any
    fields: Json


class _Calls(NamedTuple):
    calls: list[Callable[[], Any]]
    are_batched: bool  # Each gives a list, and not the value of one reply.
    is_verl: bool = False


def start_reward(
    name: str, function: Callable[..., Any], record: RewardRecord, outcomes: Sequence[Outcome], workers: Workers
) -> Pending[list[Any]]:
    """For each outcome, a number, named parts, or under TRL's convention None."""
    plan = _by_convention(function, record, outcomes)
    calls = [workers.submit(f"For {record.place}, the reward {name}", call) for call in plan.calls]

    def combine() -> list[Any]:
        try:
            results = [call.result() for call in calls]
        except UserError as error:
            if not isinstance(error.__cause__, TypeError | KeyError):
                raise
            usage = "It takes (reply, record), or what TRL, verl or EasyR1 would give it."
            raise UserError(f"{error} {usage} The record has {', '.join(record.fields)}.") from error
        if plan.are_batched:
            require(hasattr(results[0], "__iter__"), f"The reward {name} gave {results[0]!r:.60}, and not a list.")
            results = list(results[0])
        may_abstain = "completions" in inspect.signature(function).parameters
        require(
            may_abstain or all(result is not None for result in results),
            f"The reward {name} returned nothing for {record.place}.",
        )
        require(
            len(results) == len(outcomes), f"The reward {name} gave {len(results)} values for {len(outcomes)} replies."
        )
        return list(map(_score_is_overall, results)) if plan.is_verl else results

    return Pending(calls, combine)


def reply_text(outcome: Outcome) -> str:
    return "" if outcome.response is None else outcome.response


def _by_convention(function: Callable[..., Any], record: RewardRecord, outcomes: Sequence[Outcome]) -> _Calls:
    """The names of the function's parameters say whose convention it follows."""
    parameters = inspect.signature(function).parameters
    first, second, *_ = *parameters, "", ""
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    replies, fields = list(map(reply_text, outcomes)), record.fields
    answer = copy.deepcopy(record.answer)  # The function may change it.

    def call(*arguments: Any, **offered: Any) -> Callable[[], Any]:
        taken = {key: value for key, value in offered.items() if takes_any or key in parameters}
        return functools.partial(function, *arguments, **taken)

    if "completions" in parameters:
        return _Calls([call(**_for_trl(record, {"answer": answer} | fields, outcomes))], are_batched=True)
    for_verl = {key: fields.get(key) for key in ("data_source", "extra_info")} | {"ground_truth": answer}
    if "solution_str" in parameters:
        return _Calls([call(solution_str=reply, **for_verl) for reply in replies], are_batched=False, is_verl=True)
    if "solution_strs" in parameters:
        in_lists = {f"{key}s": [value] * len(replies) for key, value in for_verl.items()}
        return _Calls([call(solution_strs=replies, **in_lists)], are_batched=True, is_verl=True)
    for_easyr1 = [
        {"response": reply, "response_length": len(_tokens(outcome)), "ground_truth": answer}
        for reply, outcome in zip(replies, outcomes, strict=True)
    ]
    if first == "reward_inputs":
        return _Calls([call(for_easyr1)], are_batched=True)
    if first == "reward_input":
        return _Calls(list(map(call, for_easyr1)), are_batched=False)
    if second == "ground_truths":
        return _Calls([call(replies, [answer] * len(replies))], are_batched=True)
    if second == "ground_truth":
        return _Calls([call(reply, answer) for reply in replies], are_batched=False, is_verl=True)
    whole = {"question": record.question} | fields | {"answer": answer}
    return _Calls([call(reply, dict(whole)) for reply in replies], are_batched=False)


def _score_is_overall(result: Any) -> Any:
    """In verl, `score` is the reward and any other keys are logged."""
    if isinstance(result, Mapping) and "score" in result and OVERALL not in result:
        return {OVERALL if key == "score" else key: value for key, value in result.items()}
    return result


def _tokens(outcome: Outcome) -> list[int]:
    return [token for turn in outcome.turns for token in turn.reply.tokens]


def _for_trl(record: RewardRecord, fields: Json, outcomes: Sequence[Outcome]) -> Json:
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
