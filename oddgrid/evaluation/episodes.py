"""The step protocol. An agent is a pure function that asks for calls, and this module makes them."""

import dataclasses
import json
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from oddgrid.evaluation.models import Model, Reply, Request
from oddgrid.runtime.errors import UserError
from oddgrid.runtime.files import Json

_LEAST_MASS = 0.01


@dataclass(frozen=True)
class Call:
    """A request whose images are described, not drawn, so that it is cheap to make, store and compare."""

    purpose: str
    prompt: str
    views: tuple[Any, ...]
    max_tokens: int
    choices: tuple[str, ...] = ()  # If given, the agent is told each word's odds of opening the reply, and no text.


# (state, the text or the odds of each of its last calls) -> (state, the next calls or the final answer)
Step = Callable[[Any, tuple[Any, ...]], tuple[Any, tuple[Call, ...] | str]]


@dataclass(frozen=True)
class Episode:
    """One question, ready to be asked. It holds nothing of the true answer."""

    id: str
    state: Any
    step: Step
    draw: Callable[[Any], Image.Image]  # A view's pixels. `UserError` fails this episode alone.
    scene: str = ""  # Episodes that name the same scene draw a view alike, so a call that they share is made once.


@dataclass(frozen=True)
class Turn:
    call: Call
    reply: Reply
    seconds: float  # Its even share of its batch's time; none if it had been made already.

    @property
    def heard(self) -> str | tuple[float, ...]:
        """What the agent is told."""
        return _odds(self.reply, self.call.choices) if self.call.choices else self.reply.text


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
    running: dict[int, tuple[Any, ...]] = dict.fromkeys(range(len(episodes)), ())
    made: dict[object, Turn] = {}
    while running:
        calls: list[tuple[int, Call]] = []
        for index, replies in running.items():
            states[index], wanted = episodes[index].step(states[index], replies)
            if isinstance(wanted, str):
                outcomes[index] = dataclasses.replace(outcomes[index], response=wanted)
            else:
                calls += [(index, call) for call in wanted]
        running = {}
        keys = [(episodes[index].scene, call) if episodes[index].scene else object() for index, call in calls]
        new = {key: (episodes[index], call) for key, (index, call) in zip(keys, calls, strict=True) if key not in made}
        made |= zip(new, _make(list(new.values()), model), strict=True)
        for (index, _), key in zip(calls, keys, strict=True):
            turn, made[key] = made[key], dataclasses.replace(made[key], seconds=0.0)
            so_far = outcomes[index]
            outcomes[index] = Outcome(so_far.id, None, (*so_far.turns, turn), so_far.error or turn.reply.error)
            running[index] = (*running.get(index, ()), turn.heard)
        running = {index: replies for index, replies in running.items() if not outcomes[index].error}
    return outcomes


def stored_trace(outcome: Outcome) -> list[Json]:
    """Each call with its reply and its cost, as JSON."""
    return [
        {
            **_stored_call(turn.call),
            "reply": turn.reply.text,
            **({"odds": list(turn.heard)} if turn.call.choices else {}),
            "prompt_tokens": turn.reply.prompt_tokens,
            "reply_tokens": turn.reply.reply_tokens,
            "seconds": round(turn.seconds, 4),
        }
        for turn in outcome.turns
    ]


def replay(state: Any, step: Step, trace: Sequence[Json]) -> str | None:
    """Feeds an agent a stored trace's replies. Returns its answer, or None if it makes other calls than those."""
    replies: tuple[Any, ...] = ()
    while True:
        state, wanted = step(state, replies)
        if isinstance(wanted, str):
            return None if trace else wanted
        turns, trace = trace[: len(wanted)], trace[len(wanted) :]
        if len(turns) < len(wanted) or any(
            turn | _stored_call(call) != turn for turn, call in zip(turns, wanted, strict=True)
        ):
            return None
        replies = tuple(tuple(turn["odds"]) if "odds" in turn else turn["reply"] for turn in turns)


def _stored_call(call: Call) -> Json:
    stored = json.loads(json.dumps(dataclasses.asdict(call)))
    return {key: value for key, value in stored.items() if value or key != "choices"}


def _odds(reply: Reply, choices: Sequence[str]) -> tuple[float, ...]:
    """They add up to 1. Where the likeliest tokens name no choice, as from some endpoints, the text decides."""
    words = [choice.lower() for choice in choices]
    weights = [
        sum(math.exp(logp) for token, logp in reply.first_token.items() if token.strip().lower() == word)
        for word in words
    ]
    if sum(weights) < _LEAST_MASS:
        # The article "a" is not option A.
        spoken = (word.lower() for word in re.findall(r"\w+", reply.text) if word != "a")
        said = next((word for word in spoken if word in words), None)
        weights = [weight + (word == said) for word, weight in zip(words, weights, strict=True)]
    total = sum(weights)
    return tuple(round(weight / total if total else 1 / len(words), 4) for weight in weights)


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
        return Request(call.prompt, tuple(map(episode.draw, call.views)), call.max_tokens, bool(call.choices))
    except UserError as error:
        return Reply("", error=str(error))
