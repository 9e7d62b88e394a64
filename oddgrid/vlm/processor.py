"""Text and images to tokens and tiles, and tokens back to text."""

import functools
import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from oddgrid.runtime.images import to_rgb
from oddgrid.vlm.config import ModelConfig
from oddgrid.vlm.family import ImageRules, Size
from oddgrid.vlm.prompts import Bucket, Prompt


class Processor:
    """Builds one user turn: the images, then the text. Safe to call from several threads."""

    def __init__(self, tokenizer: Any, chat_template: str, image_rules: ImageRules, config: ModelConfig) -> None:
        self.image_rules = image_rules
        self._tokenizer = tokenizer
        self._template = chat_template
        self._config = config
        self._lock = threading.Lock()
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, [image_rules.placeholder, *special])))
        # Benchmarks repeat a few prompts many times, and rendering the template is the slow part.
        self._tokens = functools.lru_cache(maxsize=4096)(self._tokenize_turn)

    def measure(self, text: str, image_sizes: Sequence[Size]) -> Bucket:
        """The size of the prompt that `encode` would make, without reading a pixel."""
        return self._expand(text, image_sizes)[1]

    def encode(self, text: str, images: Sequence[Image.Image] = ()) -> Prompt:
        tokens, size = self._expand(text, [image.size for image in images])
        return Prompt(tokens, tuple(tile for image in images for tile in self.image_rules.tiles(to_rgb(image))), size)

    def encode_reply(self, text: str) -> np.ndarray:
        """The tokens that the model would generate to give this reply, the stop token included."""
        question = _turn("user", "?")
        whole = self._render([question, _turn("assistant", self._defuse(text))], open_reply=False)
        tokens = self._tokenize(whole.removeprefix(self._render([question], open_reply=True)))
        return tokens[: np.isin(tokens, self._config.stop_tokens).argmax() + 1]

    def decode(self, tokens: np.ndarray) -> str:
        with self._lock:
            return self._tokenizer.backend_tokenizer.decode(tokens.tolist(), skip_special_tokens=True)

    def _expand(self, text: str, image_sizes: Sequence[Size]) -> tuple[np.ndarray, Bucket]:
        layouts = [self.image_rules.layout(size) for size in image_sizes]
        tokens = self._tokens(text, tuple(markup for markup, _ in layouts))
        token_area = (self._config.vision.patch * self._config.vision.merge) ** 2
        per_tile = [width * height // token_area for _, tiles in layouts for width, height in tiles]
        repeats = np.ones(len(tokens), int)
        repeats[tokens == self._config.placeholders[0]] = per_tile
        return np.repeat(tokens, repeats), Bucket(sum(per_tile), int(repeats.sum()))

    def _tokenize_turn(self, text: str, image_markups: tuple[str, ...]) -> np.ndarray:
        rendered = self._render([_turn("user", self._defuse(text), len(image_markups))], open_reply=True)
        pieces = rendered.split(self.image_rules.placeholder)
        return self._tokenize("".join(a + b for a, b in zip(pieces, [*image_markups, ""], strict=True)))

    def _defuse(self, text: str) -> str:
        """Keeps text that spells a control token as text, by a zero-width space inside it."""
        text = text.encode(errors="replace").decode()
        return self._special.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def _render(self, messages: list[dict[str, Any]], *, open_reply: bool) -> str:
        return self._tokenizer.apply_chat_template(
            messages, chat_template=self._template, tokenize=False, add_generation_prompt=open_reply
        )

    def _tokenize(self, text: str) -> np.ndarray:
        with self._lock:
            return np.array(self._tokenizer.encode(text, add_special_tokens=False, verbose=False), np.int32)


def _turn(role: str, text: str, images: int = 0) -> dict[str, Any]:
    return {"role": role, "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}
