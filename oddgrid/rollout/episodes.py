"""The step protocol. An agent is a pure function that asks for calls, and `run_episodes` makes them."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from oddgrid.io.files import Json
from oddgrid.io.image_file import decode_image
from oddgrid.io.paths import PathLike
from oddgrid.reading import CutOff
from oddgrid.rollout.choices import choice_probabilities
from oddgrid.rollout.coordinates import Coordinates
from oddgrid.rollout.models import CUT_SHORT, Reply, Sampling
from oddgrid.vlm.messages import Message, as_messages


@dataclass(frozen=True)
class Call:
    """A request whose images are described, not drawn, so that it is cheap to make, store and compare."""

    purpose: str
    prompt: str | tuple[Message, ...]  # Messages say where the views stand. Bare text follows them.
    views: tuple[Any, ...]
    max_tokens: int
    choices: tuple[str, ...] = ()  # If given, the agent is told only how likely each is to be the answer.


@dataclass(frozen=True)
class ToolCall:
    """Asks for `function(*arguments)`, which runs in a thread while other episodes decode. The agent gets its result.

    A failure that may pass is tried again. One that stays ends the episode with an error.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()


class FinalAnswer(str):
    """An answer that an agent's code worked out: its text, and the `value` itself, so that nothing need parse it."""

    value: Any

    def __new__(cls, value: Any, text: str | None = None) -> "FinalAnswer":
        answer = super().__new__(cls, str(value) if text is None else text)
        answer.value = value
        return answer


# (state, the observation of each of its last calls) -> (state, the next calls or the final answer)
Step = Callable[[Any, tuple[Any, ...]], tuple[Any, Sequence[Call | ToolCall] | str]]


@dataclass(frozen=True)
class Episode:
    """One question, ready to be asked. It holds nothing of the true answer."""

    id: str
    state: Any
    step: Step
    draw: Callable[[Any], Image.Image]  # A view's pixels. `UserError` fails this episode alone.
    scene: str = ""  # In episodes of one scene, equal views are equal images, so a shared call is made only once.
    sampling: Sampling | None = None  # None is greedy. Its n-th call, from 0, draws with this seed plus n.
    # Whether a view opens many calls, as an overview does, and is drawn as one unchanging image.
    recurs: Callable[[Any], bool] | None = None
    coordinates: Coordinates | None = None  # If it has any, a model that writes pixels gets pictures to suit.
    keeps_images: bool = False  # Whether its turns hold what they showed, for a teacher.


@dataclass(frozen=True)
class Turn:
    call: Call
    reply: Reply
    seconds: float  # Its share of the time while it was in flight, or 0 if an identical call's reply was reused.
    images: tuple[Image.Image, ...] = dataclasses.field(default=(), compare=False, repr=False)  # See `keeps_images`.
    teacher_logp: Sequence[float] = ()  # Of each of the reply's tokens, once a teacher has scored them.

    @property
    def observation(self) -> str | tuple[float, ...]:
        """What the agent is told: the text, or the choices' probabilities, which are empty if none was named."""
        if self.call.choices:
            return choice_probabilities(self.reply, self.call.choices)
        return CutOff(self.reply.prefill + self.reply.text) if self.reply.is_cut_off else self.reply.text


@dataclass(frozen=True)
class Outcome:
    id: str
    response: str | None  # None if there is no answer, for the reason in `error`.
    turns: tuple[Turn, ...] = ()
    error: str | None = None
    state: Any = dataclasses.field(default=None, compare=False, repr=False)  # The agent's, when it answered.

    @property
    def answer(self) -> Any:
        """The value of a `FinalAnswer`. None if the response is plain text."""
        return self.response.value if isinstance(self.response, FinalAnswer) else None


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


def with_tokens(call: Call, turns: Sequence[Turn]) -> str | tuple[Message, ...]:
    """The call's prompt, with the sampled tokens attached to each earlier reply so that it is not tokenised again."""
    if isinstance(call.prompt, str):
        return call.prompt
    messages = list(call.prompt)
    for turn in turns:
        before = as_messages(turn.call.prompt, len(turn.call.views))
        if len(before) < len(messages) and tuple(call.prompt[: len(before)]) == before:
            answer = messages[len(before)]
            if (
                answer.role == "assistant"
                and answer.text.removeprefix(turn.reply.prefill).strip() == turn.reply.text.strip()
            ):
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
            **({"prefill": turn.reply.prefill} if turn.reply.prefill else {}),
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
            isinstance(call, ToolCall) or turn | _stored_call(call) != turn
            for turn, call in zip(turns, wanted, strict=True)
        ):
            return None
        replies = tuple(map(stored_observation, turns))


def stored_observation(turn: Json) -> str | tuple[float, ...]:
    if "odds" in turn:
        return tuple(turn["odds"])
    return CutOff(turn.get("prefill", "") + turn["reply"]) if turn.get("finish_reason") in CUT_SHORT else turn["reply"]


def _stored_call(call: Call) -> Json:
    stored = json.loads(json.dumps(dataclasses.asdict(call), default=lambda view: f"{view!r:.200}"))
    return {key: value for key, value in stored.items() if value or key != "choices"}
