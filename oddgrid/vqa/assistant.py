"""A model to chat with from Python."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL import Image

from oddgrid.io.errors import require
from oddgrid.io.image_file import decode_image
from oddgrid.io.paths import PathLike
from oddgrid.rollout import JaxModel, Request, Sampling
from oddgrid.train.workdir.models import load_model
from oddgrid.vlm import ImageOptions
from oddgrid.vqa.chats import read_chat
from oddgrid.vqa.tables import with_images

Images = Sequence[Image.Image | PathLike]


class Ranked(NamedTuple):
    text: str
    logp: float  # Of the whole reply and its stop token.
    tokens: int


class Assistant:
    """A prompt is text, or messages as in OpenAI's API. `<image>` or a typed part says where an image stands."""

    def __init__(self, model: JaxModel) -> None:
        self.model = model

    def chat(
        self,
        prompt: Any,
        images: Images = (),
        *,
        n: int = 1,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        max_tokens: int = 256,
    ) -> list[str]:
        """`n` replies, from one pass over the prompt. At a temperature of 0 the reply is greedy."""
        require(min(n, max_tokens) >= 1, "n and max_tokens must be at least 1.")
        require(temperature or (n == 1 and top_p == 1), "n and top_p need a temperature above 0.")
        shown = _shown(prompt, images)
        samplings = [Sampling(temperature, seed << 20 | number, top_p) if temperature else None for number in range(n)]
        replies = self.model.answer([Request(*shown, max_tokens, False, one) for one in samplings])
        require(not replies[0].error, str(replies[0].error))
        return [reply.text for reply in replies]

    def rank(self, prompt: Any, candidates: Sequence[str], images: Images = ()) -> list[Ranked]:
        """The candidate replies, likeliest first. A candidate's log-probability does not depend on the others."""
        require(candidates and not isinstance(candidates, str), "Give a list of one or more candidate replies.")
        tokens = [tuple(self.model.processor.encode_reply(text).tolist()) for text in candidates]
        (scores,) = self.model.score([Request(*_shown(prompt, images), 1)], [tokens])
        return sorted(map(Ranked, candidates, scores, map(len, tokens)), key=lambda ranked: -ranked.logp)


def load(name: PathLike, images: ImageOptions | None = None, dtype: str | None = None) -> Assistant:
    """Loads a model to chat with. `name` is a hub name, a Hugging Face folder or a training workdir."""
    return Assistant(load_model(str(name), images or ImageOptions(), dtype, is_capped=False))


def _shown(prompt: Any, images: Images) -> tuple[Any, tuple[Image.Image, ...]]:
    messages, cells = read_chat(prompt, list(images) if isinstance(images, list | tuple) else [images])
    sources = (with_images(cell, lambda data: data) for cell in cells)
    return tuple(messages), tuple(one if isinstance(one, Image.Image) else decode_image(one) for one in sources)
