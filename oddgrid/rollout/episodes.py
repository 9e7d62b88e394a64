"""The step protocol. An agent is a pure function that asks for calls, and this module makes them."""

import collections
import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

from oddgrid.io.errors import UserError
from oddgrid.io.files import Json
from oddgrid.io.image_file import decode_image
from oddgrid.io.paths import PathLike
from oddgrid.io.threads import in_groups
from oddgrid.reading import CutOff
from oddgrid.rollout.choices import choice_probabilities
from oddgrid.rollout.models import CUT_SHORT, Model, Reply, Request, Sampling
from oddgrid.vlm.messages import Message, as_messages


@dataclass(frozen=True)
class Call:
    """A request whose images are described, not drawn, so that it is cheap to make, store and compare."""

    purpose: str
    prompt: str | tuple[Message, ...]  # Messages say where the views stand. Bare text follows them.
    views: tuple[Any, ...]
    max_tokens: int
    choices: tuple[str, ...] = ()  # If given, the agent is told only how likely each is to be the answer.


# (state, the observation of each of its last calls) -> (state, the next calls or the final answer)
Step = Callable[[Any, tuple[Any, ...]], tuple[Any, tuple[Call, ...] | str]]


@dataclass(frozen=True)
class Episode:
    """One question, ready to be asked. It holds nothing of the true answer."""

    id: str
    state: Any
    step: Step
    draw: Callable[[Any], Image.Image]  # A view's pixels. `UserError` fails this episode alone.
    scene: str = ""  # In episodes of one scene, equal views are equal images, so a shared call is made only once.
    sampling: Sampling | None = None  # None is greedy. Its n-th call, from 0, draws with this seed plus n.
    recurs: Callable[[Any], bool] | None = None  # Whether many calls are likely to open with a view, as an overview.


@dataclass(frozen=True)
class Turn:
    call: Call
    reply: Reply
    seconds: float  # An even share of its batch's time, or 0 if an identical call's reply was reused.

    @property
    def observation(self) -> str | tuple[float, ...]:
        """What the agent is told: the text, or the choices' probabilities, which are empty if none was named."""
        if self.call.choices:
            return choice_probabilities(self.reply, self.call.choices)
        return CutOff(self.reply.text) if self.reply.is_cut_off else self.reply.text

    heard = observation  # Its released name.


@dataclass(frozen=True)
class Outcome:
    id: str
    response: str | None  # None if there is no answer, for the reason in `error`.
    turns: tuple[Turn, ...] = ()
    error: str | None = None
    state: Any = dataclasses.field(default=None, compare=False, repr=False)  # The agent's, when it answered.


def single_call(call: Call, replies: tuple[str, ...]) -> tuple[Call, tuple[Call, ...] | str]:
    """The simplest agent: its state is one call, and the reply is the answer."""
    return call, replies[0] if replies else (call,)


def one_question(
    id: str, prompt: str | tuple[Message, ...], images: Sequence[Image.Image | PathLike] = (), max_tokens: int = 1024
) -> Episode:
    """An episode of one call, whose reply is the answer."""

    def draw(index: int) -> Image.Image:
        return image if isinstance(image := images[index], Image.Image) else decode_image(image)

    return Episode(id, Call("answer", prompt, tuple(range(len(images))), max_tokens), single_call, draw)


class _Job(NamedTuple):
    """A call that is about to be made."""

    episode: Episode
    call: Call
    prompt: str | tuple[Message, ...]  # The call's, with the tokens of the episode's own replies.
    sampling: Sampling | None


def run_episodes(episodes: Sequence[Episode], model: Model) -> list[Outcome]:
    """Steps all the episodes together, so that their calls share batches."""
    states = [episode.state for episode in episodes]
    outcomes = [Outcome(episode.id, None) for episode in episodes]
    running: dict[int, tuple[Any, ...]] = dict.fromkeys(range(len(episodes)), ())
    made: dict[object, Turn] = {}
    while running:
        jobs: list[tuple[int, _Job]] = []
        for index, replies in running.items():
            states[index], wanted = episodes[index].step(states[index], replies)
            if isinstance(wanted, str):
                outcomes[index] = dataclasses.replace(outcomes[index], response=wanted, state=states[index])
            else:
                jobs += [(index, job) for job in _jobs(episodes[index], wanted, outcomes[index].turns)]
        running = {}
        # Seeds tell calls apart too, or a sampled group would be copies of one reply.
        keys = [(job.episode.scene, *job[1:]) if job.episode.scene else object() for _, job in jobs]
        new = {key: job for key, (_, job) in zip(keys, jobs, strict=True) if key not in made}
        made |= zip(new, _make(list(new.values()), model), strict=True)
        for (index, _), key in zip(jobs, keys, strict=True):
            turn, made[key] = made[key], dataclasses.replace(made[key], seconds=0.0)
            so_far = outcomes[index]
            outcomes[index] = Outcome(so_far.id, None, (*so_far.turns, turn), so_far.error or turn.reply.error)
            running[index] = (*running.get(index, ()), turn.observation)
        running = {index: replies for index, replies in running.items() if not outcomes[index].error}
    return outcomes


def _jobs(episode: Episode, calls: Sequence[Call], turns: Sequence[Turn]) -> Iterator[_Job]:
    for number, call in enumerate(calls, len(turns)):
        sampling = episode.sampling and dataclasses.replace(episode.sampling, seed=episode.sampling.seed + number)
        yield _Job(episode, call, with_tokens(call, turns), sampling)


def with_tokens(call: Call, turns: Sequence[Turn]) -> str | tuple[Message, ...]:
    """The call's prompt, with the sampled tokens attached to each earlier reply so that it is not tokenised again."""
    if isinstance(call.prompt, str):
        return call.prompt
    messages = list(call.prompt)
    for turn in turns:
        before = as_messages(turn.call.prompt, len(turn.call.views))
        if len(before) < len(messages) and tuple(call.prompt[: len(before)]) == before:
            answer = messages[len(before)]
            if answer.role == "assistant" and answer.text.strip() == turn.reply.text.strip():
                messages[len(before)] = dataclasses.replace(answer, tokens=turn.reply.tokens)
    return tuple(messages)


def stored_trace(outcome: Outcome) -> list[Json]:
    """Each call with its reply and its cost, as JSON."""
    return [
        {
            **_stored_call(turn.call),
            "reply": turn.reply.text,
            **({"odds": list(turn.observation)} if turn.call.choices else {}),
            "prompt_tokens": turn.reply.prompt_tokens,
            "reply_tokens": turn.reply.reply_tokens,
            **({"finish_reason": turn.reply.finish_reason} if turn.reply.finish_reason else {}),
            **({"refused": list(turn.reply.refused)} if turn.reply.refused else {}),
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
        replies = tuple(map(stored_observation, turns))


def stored_observation(turn: Json) -> str | tuple[float, ...]:
    if "odds" in turn:
        return tuple(turn["odds"])
    return CutOff(turn["reply"]) if turn.get("finish_reason") in CUT_SHORT else turn["reply"]


def _stored_call(call: Call) -> Json:
    stored = json.loads(json.dumps(dataclasses.asdict(call)))
    return {key: value for key, value in stored.items() if value or key != "choices"}


def _make(jobs: Sequence[_Job], model: Model) -> list[Turn]:
    """Draws and asks a batch at a time, which bounds the pixels in memory.

    Sampled copies of an episode that make the same call are one prompt of a batch, and are drawn once.
    """
    sharing = collections.defaultdict(list)
    for index, job in enumerate(jobs):
        sharing[(id(job.episode.draw), job.call, job.prompt) if job.sampling else index].append(index)
    turns: dict[int, Turn] = {}
    # Only calls with one limit on tokens are decoded together.
    ordered = sorted(sharing.values(), key=lambda own: (bool(jobs[own[0]].call.choices), jobs[own[0]].call.max_tokens))
    for batch in in_groups(ordered, model.batch_size):
        began, requests, replies = time.perf_counter(), dict[int, Request](), dict[int, Reply]()
        for indices in batch:
            episode, call, prompt, _ = jobs[indices[0]]
            try:
                shown = prompt, tuple(map(episode.draw, call.views)), call.max_tokens, bool(call.choices)
                hints = call.choices, bool(episode.recurs and call.views and episode.recurs(call.views[0]))
                requests |= {index: Request(*shown, jobs[index].sampling, *hints) for index in indices}
            except UserError as error:
                replies |= dict.fromkeys(indices, Reply("", error=str(error)))
        replies |= zip(requests, model.answer(list(requests.values())), strict=True)
        seconds = (time.perf_counter() - began) / len(replies)
        turns |= {index: Turn(jobs[index].call, reply, seconds) for index, reply in replies.items()}
    return [turns[index] for index in range(len(jobs))]
