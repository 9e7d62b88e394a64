"""The step protocol. An agent is a pure function that asks for calls, and this module makes them."""

import dataclasses
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from oddgrid.evaluation.models import Model, Reply, Request
from oddgrid.runtime.errors import UserError
from oddgrid.runtime.files import Json


@dataclass(frozen=True)
class Call:
    """A request whose images are described, not drawn, so that it is cheap to make, store and compare."""

    purpose: str
    prompt: str
    views: tuple[Any, ...]
    max_tokens: int


# (state, the replies to its last calls) -> (state, the next calls or the final answer)
Step = Callable[[Any, tuple[str, ...]], tuple[Any, tuple[Call, ...] | str]]


@dataclass(frozen=True)
class Episode:
    """One question, ready to be asked. It holds nothing of the true answer."""

    id: str
    state: Any
    step: Step
    draw: Callable[[Any], Image.Image]  # A view's pixels. `UserError` fails this episode alone.


@dataclass(frozen=True)
class Turn:
    call: Call
    reply: Reply
    seconds: float  # Its even share of its batch's time.


@dataclass(frozen=True)
class Outcome:
    id: str
    response: str | None  # None if there is no answer, for the reason in `error`.
    turns: tuple[Turn, ...] = ()
    error: str | None = None


def single_call(call: Call, replies: tuple[str, ...]) -> tuple[Call, tuple[Call, ...] | str]:
    """The simplest agent: its state is one call, and the reply is the answer."""
    return call, replies[0] if replies else (call,)


def run_episodes(episodes: Sequence[Episode], model: Model) -> list[Outcome]:
    """Steps all the episodes together, so that their calls share batches."""
    states = [episode.state for episode in episodes]
    outcomes = [Outcome(episode.id, None) for episode in episodes]
    running: dict[int, tuple[str, ...]] = dict.fromkeys(range(len(episodes)), ())
    while running:
        calls: list[tuple[int, Call]] = []
        for index, replies in running.items():
            states[index], wanted = episodes[index].step(states[index], replies)
            if isinstance(wanted, str):
                outcomes[index] = dataclasses.replace(outcomes[index], response=wanted)
            else:
                calls += [(index, call) for call in wanted]
        running = {}
        turns = _make([(episodes[index], call) for index, call in calls], model)
        for (index, _), turn in zip(calls, turns, strict=True):
            so_far = outcomes[index]
            outcomes[index] = Outcome(so_far.id, None, (*so_far.turns, turn), so_far.error or turn.reply.error)
            running[index] = (*running.get(index, ()), turn.reply.text)
        running = {index: replies for index, replies in running.items() if not outcomes[index].error}
    return outcomes


def stored_trace(outcome: Outcome) -> list[Json]:
    """Each call with its reply and its cost, as JSON."""
    return [
        {
            **_stored_call(turn.call),
            "reply": turn.reply.text,
            "prompt_tokens": turn.reply.prompt_tokens,
            "reply_tokens": turn.reply.reply_tokens,
            "seconds": round(turn.seconds, 4),
        }
        for turn in outcome.turns
    ]


def replay(state: Any, step: Step, trace: Sequence[Json]) -> str | None:
    """Feeds an agent a stored trace's replies. Returns its answer, or None if it makes other calls than those."""
    replies: tuple[str, ...] = ()
    while True:
        state, wanted = step(state, replies)
        if isinstance(wanted, str):
            return None if trace else wanted
        turns, trace = trace[: len(wanted)], trace[len(wanted) :]
        if len(turns) < len(wanted) or any(
            turn | _stored_call(call) != turn for turn, call in zip(turns, wanted, strict=True)
        ):
            return None
        replies = tuple(turn["reply"] for turn in turns)


def _stored_call(call: Call) -> Json:
    return json.loads(json.dumps(dataclasses.asdict(call)))


def _make(calls: Sequence[tuple[Episode, Call]], model: Model) -> list[Turn]:
    """Draws and asks a batch at a time, which bounds the pixels in memory."""
    turns = []
    for start in range(0, len(calls), model.batch_size):
        began, batch = time.perf_counter(), calls[start : start + model.batch_size]
        drawn = [_draw(episode, call) for episode, call in batch]
        answers = iter(model.answer([request for request in drawn if isinstance(request, Request)]))
        seconds = (time.perf_counter() - began) / len(batch)
        for (_, call), item in zip(batch, drawn, strict=True):
            turns.append(Turn(call, next(answers) if isinstance(item, Request) else item, seconds))
    return turns


def _draw(episode: Episode, call: Call) -> Request | Reply:
    try:
        return Request(call.prompt, tuple(map(episode.draw, call.views)), call.max_tokens)
    except UserError as error:
        return Reply("", error=str(error))
