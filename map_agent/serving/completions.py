"""Turns a chat completion request into episodes, and their outcomes into the response."""

import dataclasses
import math
import random
import re
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from map_agent.asking.plain import plain_episode
from map_agent.uhr_micro.agents import Agent
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.image_file import ImageFile
from oddgrid.io.images import Size
from oddgrid.reading import UNANSWERED
from oddgrid.rollout import Call, Episode, Model, Outcome, Sampling, single_call
from oddgrid.vqa.chats import read_chat
from oddgrid.vqa.tables import with_images

_PIECE = re.compile(r"\s*(?:\w+|\S)")  # An agent's answer has no tokens, so each word and sign counts as one.
# In pixels. The images of a small request reach the model as they do in eval.py. Qwen3-VL takes no larger image.
_SMALL_REQUEST = _LARGEST_INPUT = 2**24


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 256 * 2**20
    images: int = 32
    pixels: int = 1_000_000_000  # Of all of a request's images.
    shown_pixels: int = 2**26  # Of all the images that go to the model as they are. More are shrunk to this.
    characters: int = 200_000
    replies: int = 16
    tokens: int = 4096  # Of a reply. It is also the default.
    queue: int = 64  # Requests that are being answered, or are waiting.
    stall_seconds: float = 20  # Without a byte of a request's body.


@dataclass(frozen=True)
class Completion:
    episodes: Sequence[Episode]
    max_tokens: int
    by_agent: bool
    is_streamed: bool

    @classmethod
    def of(cls, body: Any, agent: Agent, model: Model, limits: Limits) -> "Completion":
        """Raises `UserError` for a request that cannot be served."""
        require(isinstance(body, dict) and isinstance(body.get("messages"), list), "Expected JSON with messages.")
        require(not (body.get("tools") or body.get("functions")), "Tools are not supported.")
        messages, cells = read_chat(body["messages"], tags=False)
        images = [with_images(cell, lambda data: data) for cell in cells]
        require(all(isinstance(image, bytes) for image in images), "An image must be a data URL in base64.")
        require(len(images) <= limits.images, f"A request may have {limits.images} images at most.")
        sizes = [ImageFile(image, name=f"image {number}").size for number, image in enumerate(images, 1)]
        require(sum(w * h for w, h in sizes) <= limits.pixels, f"The images may have {limits.pixels:,} pixels at most.")
        require(
            sum(len(one.text) for one in messages) <= limits.characters,
            f"The text is over {limits.characters:,} characters.",
        )

        limit = _number(
            body,
            "max_completion_tokens" if body.get("max_completion_tokens") else "max_tokens",
            limits.tokens,
            1,
            2**31,
        )
        max_tokens, count = min(int(limit), limits.tokens), int(_number(body, "n", 1, 1, limits.replies))
        temperature, top_p = _number(body, "temperature", 0, 0, 2), _number(body, "top_p", 1, 1e-6, 1)
        seed = int(_number(body, "seed", random.getrandbits(48), -(2**63), 2**63))
        by_agent = agent.name != "direct" and len(images) == 1 and all(one.role != "assistant" for one in messages)
        if by_agent:
            episode = plain_episode(agent, "", images[0], "\n".join(m.text for m in messages if m.role == "user"))
        else:
            call = Call("answer", tuple(messages), tuple(range(len(images))), max_tokens)
            episode = Episode("", call, single_call, _drawing(images, sizes, model, limits))
        samplings = [Sampling(temperature, seed << 20 | n << 12, top_p) if temperature else None for n in range(count)]
        episodes = [dataclasses.replace(episode, sampling=sampling) for sampling in samplings]
        return cls(episodes, max_tokens, by_agent, bool(body.get("stream")))

    def response(self, outcomes: Sequence[Outcome], model: str) -> Json:
        """`usage` is that of all the agent's calls."""
        replies = [turn.reply for outcome in outcomes for turn in outcome.turns]
        prompt, written = sum(reply.prompt_tokens for reply in replies), sum(reply.reply_tokens for reply in replies)
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if self.is_streamed else "chat.completion",
            "created": int(time.time()),
            "model": model,
            "choices": [{"index": index, **self._choice(outcome)} for index, outcome in enumerate(outcomes)],
            "usage": {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written},
        }

    def _choice(self, outcome: Outcome) -> Json:
        text = outcome.response or ""
        if self.by_agent and text.startswith(UNANSWERED):
            reason = "stop"
        elif self.by_agent:
            pieces = _PIECE.findall(text)
            text, reason = "".join(pieces[: self.max_tokens]), "length" if len(pieces) > self.max_tokens else "stop"
        else:
            reason = outcome.turns[-1].reply.finish_reason or "stop"
        message = {"role": "assistant", "content": text}
        return {"delta" if self.is_streamed else "message": message, "finish_reason": reason, "logprobs": None}


def _drawing(
    images: Sequence[bytes], sizes: Sequence[Size], model: Model, limits: Limits
) -> Callable[[int], Image.Image]:
    """Large images are decoded at the size in which the model will see them."""
    kept = [math.prod(size) for size in sizes]
    if sum(kept) > _SMALL_REQUEST:
        kept = [min(own, model.input_pixels(size), _LARGEST_INPUT) for own, size in zip(kept, sizes, strict=True)]
    share = min(limits.shown_pixels / max(sum(kept), 1), 1)

    def draw(index: int) -> Image.Image:
        return ImageFile(images[index], name=f"image {index + 1}", background="white").shrunk(int(share * kept[index]))

    return draw


def _number(body: Json, key: str, default: float, least: float, most: float) -> float:
    value = default if body.get(key) is None else body[key]
    require(type(value) in (int, float) and least <= value <= most, f"{key} must be a number from {least} to {most}.")
    return value
