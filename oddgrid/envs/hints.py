"""The better view that a teacher gets in distillation, and that the student never sees."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from PIL import Image

from oddgrid.envs.env import Env
from oddgrid.envs.examples import Example
from oddgrid.io.errors import require
from oddgrid.rollout import Call, Episode, Message
from oddgrid.rollout.workers import blaming
from oddgrid.vlm.messages import IMAGE, Conversation, as_messages

Shown = TypeVar("Shown")  # An image, or a view.


@dataclass(frozen=True)
class Hint:
    """It follows the question, in the same message: first its images, and then its text."""

    text: str = ""
    images: Sequence[Image.Image] = ()

    def __post_init__(self) -> None:
        are_images = isinstance(self.images, Sequence) and all(isinstance(one, Image.Image) for one in self.images)
        require(isinstance(self.text, str) and are_images, "A Hint takes a text, and a list of Pillow images.")


def hint_for(env: Any, example: Example) -> Hint:
    with blaming(f"The task's hint for example {example.id!r}"):
        hint = env.hint(example)
    require(isinstance(hint, Hint), f"The task's hint for example {example.id!r} is {hint!r:.60}, and not a Hint.")
    return hint


def with_hint(
    example: Example, prompt: Conversation, shown: Sequence[Shown], text: str, added: Sequence[Shown]
) -> tuple[tuple[Message, ...], tuple[Shown, ...]]:
    """The messages and images of any call in the example's episode, with a hint's `text` and `added` images."""
    messages = list(as_messages(prompt, len(shown)))
    opening = 1 if isinstance(example.prompt, str) else len(example.prompt)
    users = [place for place, message in enumerate(messages) if message.role == "user"]
    require(users, f"A call of example {example.id!r} has no user's message for the hint to follow.")
    question = max((place for place in users if place < opening), default=users[0])
    before = sum(message.parts.count(IMAGE) for message in messages[: question + 1])
    if text or added:
        parts = *messages[question].parts, "\n", *[IMAGE] * len(added), text
        messages[question] = dataclasses.replace(messages[question], content=parts)
    return tuple(messages), (*shown[:before], *added, *shown[before:])


class _HintView(NamedTuple):
    example: str
    number: int


class Hinted:
    """An `Env` whose every call has its example's hint, so that a teacher can be validated as a student is."""

    def __init__(self, env: Env) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    @contextlib.contextmanager
    def episode(self, example: Example) -> Iterator[Episode]:
        made, hint = self._env.episode(example), hint_for(self._env, example)
        views = [_HintView(example.id, number) for number in range(len(hint.images))]

        def hinted(call: Any) -> Any:
            if not isinstance(call, Call):
                return call
            prompt, shown = with_hint(example, call.prompt, call.views, hint.text, views)
            return dataclasses.replace(call, prompt=prompt, views=shown)

        def step(state: Any, replies: tuple[Any, ...]) -> tuple[Any, Any]:
            state, wanted = episode.step(state, replies)
            return state, wanted if isinstance(wanted, str) else tuple(map(hinted, wanted))

        def draw(view: Any) -> Image.Image:
            return hint.images[view.number] if isinstance(view, _HintView) else episode.draw(view)

        with made if isinstance(made, contextlib.AbstractContextManager) else contextlib.nullcontext(made) as episode:
            yield dataclasses.replace(episode, step=step, draw=draw, recurs=None)
