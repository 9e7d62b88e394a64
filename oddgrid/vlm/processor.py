"""Conversations and images to tokens and tiles, and tokens back to text."""

import functools
import hashlib
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import cachetools
import jinja2
import numpy as np
from PIL import Image

from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.images import to_rgb
from oddgrid.vlm import tool_calls
from oddgrid.vlm.config import ModelConfig
from oddgrid.vlm.family import ImageRules, Size
from oddgrid.vlm.messages import Conversation, Message, as_messages, offered_tools
from oddgrid.vlm.model import FAMILIES
from oddgrid.vlm.prompts import Bucket, Prompt, Tile

THINKING = {"auto": None, "on": True, "off": False}  # The first leaves it to the chat template.

# Stands for a reply while the template is rendered. No text holds it, since `_defuse` replaces lone surrogates.
_REPLY = "\ud800"


class Processor:
    """Applies a model's chat template, tokenizer and image rules. Safe to call from several threads."""

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str,
        image_rules: ImageRules,
        config: ModelConfig,
        is_thinking: bool | None = None,
    ) -> None:
        self.is_thinking = is_thinking  # None if that was left to the template.
        self.image_rules = image_rules
        self._tokenizer = tokenizer
        self.template = chat_template
        self.config = config
        self.takes_tools = "tools" in chat_template
        self._lock = threading.Lock()
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, [image_rules.placeholder, *special])))
        # Benchmarks repeat a few prompts and replies many times, and rendering the template is the slow part.
        self._prompt_tokens = functools.lru_cache(maxsize=4096)(self._tokenize_conversation)
        self._reply_tokens = functools.lru_cache(maxsize=4096)(self._tokenize_reply)
        self._resized: Callable[[Image.Image], list[Tile]] = self._resize

    def thinking(self, is_on: bool) -> "Processor":
        """The choice becomes the template's default, so that it travels with an export."""
        require("enable_thinking" in self.template, "This model's chat template has no switch for thinking.")
        choice = f"{{%- set enable_thinking = enable_thinking | default({str(is_on).lower()}) -%}}"
        return Processor(self._tokenizer, choice + self.template, self.image_rules, self.config, is_on)

    @functools.cached_property
    def prefill(self) -> str:
        """The start of every reply, if the chat template writes one, as that of a thinking model writes `<think>`."""
        opened = re.search(r"<think>\s*$", self._render([Message("user", "?")]))
        return opened[0] if opened else ""

    @property
    def boxes_in_pixels(self) -> bool:
        return FAMILIES[self.config.family].boxes_in_pixels

    @property
    def vocabulary(self) -> dict[str, int]:
        with self._lock:
            return self._tokenizer.get_vocab()

    def input_pixels(self, size: Size) -> int:
        tiles = self.image_rules.layout(size)[1]
        return sum(width * height for width, height in tiles[:-1] or tiles)  # The last of several is a thumbnail.

    def measure(self, text: Conversation, image_sizes: Sequence[Size]) -> Bucket:
        """The size of the prompt that `encode` would make, without reading a pixel."""
        return self._expand(text, image_sizes)[1]

    def encode(
        self, text: Conversation, images: Sequence[Image.Image] = (), tiles: Sequence[Tile] | None = None
    ) -> Prompt:
        """The prompt for the assistant's next message. `tiles` are those of the images, if they are known already."""
        tokens, size = self._expand(text, [image.size for image in images])
        return Prompt(tokens, tuple(tiles or (tile for image in images for tile in self.tiles(image))), size)

    def tiles(self, image: Image.Image) -> list[Tile]:
        return self._resized(to_rgb(image))

    def remember_tiles(self, limit: int) -> None:
        """For training, which comes back to its images. Resizing one can take a fifth of its time in a step."""
        known = cachetools.LRUCache[Any, list[Tile]](limit, lambda tiles: sum(tile.pixels.nbytes for tile in tiles))
        self._resized = cachetools.cached(known, _pixels_key, threading.Lock())(self._resize)

    def _resize(self, image: Image.Image) -> list[Tile]:
        return [Tile(pixels) for pixels in self.image_rules.tiles(image)]

    def encode_reply(self, text: str) -> np.ndarray:
        """The tokens that the model would generate to give this reply, the stop token included."""
        return self._reply_tokens(text).copy()

    def decode(self, tokens: np.ndarray) -> str:
        with self._lock:
            return self._tokenizer.backend_tokenizer.decode(tokens.tolist(), skip_special_tokens=True)

    def _expand(self, conversation: Conversation, image_sizes: Sequence[Size]) -> tuple[np.ndarray, Bucket]:
        layouts = [self.image_rules.layout(size) for size in image_sizes]
        tokens = self._prompt_tokens(as_messages(conversation, len(layouts)), tuple(markup for markup, _ in layouts))
        per_tile = [self.config.vision.tokens(tile) for _, tiles in layouts for tile in tiles]
        repeats = np.ones(len(tokens), int)
        repeats[tokens == self.config.placeholders[0]] = per_tile
        return np.repeat(tokens, repeats), Bucket(sum(per_tile), int(repeats.sum()))

    def _tokenize_conversation(self, messages: tuple[Message, ...], image_markups: tuple[str, ...]) -> np.ndarray:
        """After a sampled reply it is the earlier prompt, that reply's own tokens, and what the template adds."""
        sampled = max((index for index, message in enumerate(messages) if message.tokens), default=None)
        text = self._render(messages, stand_in=sampled).rpartition(_REPLY)[2]
        pieces = text.split(self.image_rules.placeholder)
        earlier = len(image_markups) - (len(pieces) - 1)
        require(earlier == 0 or sampled is not None, "The model's chat template leaves out an image of a message.")
        tokens = self._tokenize("".join(a + b for a, b in zip(pieces, [*image_markups[earlier:], ""], strict=True)))
        if sampled is None:
            return tokens
        reply = np.array(messages[sampled].tokens, np.int32)
        closed = reply[-1] in self.config.stop_tokens and reply[-1] in tokens[:1]
        before = self._prompt_tokens(messages[:sampled], image_markups[:earlier])
        return np.concatenate([before, reply, tokens[1:] if closed else tokens])

    def _tokenize_reply(self, text: str) -> np.ndarray:
        question = Message("user", "?")
        whole = self._render([question, Message("assistant", "")], stand_in=1, open_reply=False)
        opening, _, closing = whole.removeprefix(self._render([question])).partition(_REPLY)
        require(
            "</think>" not in text or not self._render([question]).rstrip().endswith("</think>"),
            "A reply to be taught holds reasoning, but the model's thinking is off. Set model.thinking=on.",
        )
        if "</think>" in text and "</think>" in opening:  # The template adds an empty thought to a reply without one.
            opening = ""
        if "</think>" in text and self.prefill:
            text = text.lstrip().removeprefix("<think>").lstrip("\n")
        said = opening + self._defuse(self._with_own_calls(text))
        tokens = self._tokenize(said + closing)
        if (stops := np.flatnonzero(np.isin(tokens, self.config.stop_tokens))).size:
            return tokens[: stops[0] + 1]
        # The template ends a turn with something that would not stop generation.
        return np.concatenate([self._tokenize(said), np.array(self.config.stop_tokens[:1], np.int32)])

    def _with_own_calls(self, text: str) -> str:
        """A reply that was written for the model has its tool calls in JSON, which is not every model's form."""
        return tool_calls.in_tags(text) if tool_calls.FUNCTION in self.template else text

    def _defuse(self, text: str) -> str:
        """Keeps text that spells a control token as text, by a zero-width space inside it."""
        text = text.encode(errors="replace").decode()
        return self._special.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def _render(self, messages: Sequence[Message], *, stand_in: int | None = None, open_reply: bool = True) -> str:
        """The message at `stand_in` is rendered as `_REPLY`."""

        def content(message: Message) -> list[dict[str, str]]:
            parts: list[dict[str, str]] = []
            for part in message.parts:
                if not isinstance(part, str):
                    parts.append({"type": "image"})
                else:  # Neighbouring texts are joined first, or they could spell a control token between them.
                    before = parts.pop()["text"] if parts and "text" in parts[-1] else ""
                    text = self._with_own_calls(part) if message.role == "assistant" else part
                    parts.append({"type": "text", "text": self._defuse(before + text)})
            return parts

        turns = [
            {"role": one.role, "content": [{"type": "text", "text": _REPLY}] if index == stand_in else content(one)}
            for index, one in enumerate(messages)
        ]
        tools = offered_tools(messages) or None
        require(
            not tools or self.takes_tools,
            "The model's chat template has no tools. To zoom, use the action cell, which needs no tool call.",
        )
        try:
            return self._tokenizer.apply_chat_template(
                turns, tools, chat_template=self.template, tokenize=False, add_generation_prompt=open_reply
            )
        except jinja2.TemplateError as error:
            raise UserError(f"The model's chat template refuses these messages ({first_line(error)}).") from error

    def _tokenize(self, text: str) -> np.ndarray:
        with self._lock:
            return np.array(self._tokenizer.encode(text, add_special_tokens=False, verbose=False), np.int32)


def _pixels_key(image: Image.Image) -> tuple[Size, bytes]:
    return image.size, hashlib.sha256(image.tobytes()).digest()
