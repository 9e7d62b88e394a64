"""A reply in the making, and the prompt that it goes on from."""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from oddgrid.rollout.models import Sampling
from oddgrid.vlm import ModelConfig, Prompt
from oddgrid.vlm.prompts import Tile, token_positions
from oddgrid.vlm.trees import Tokens


class Span(NamedTuple):
    """The tokens that stand for a tile."""

    tile: Tile
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Opening:
    """A prompt, with what the engine needs to know of it."""

    prompt: Prompt
    positions: Int[np.ndarray, "tokens 3"]
    spans: tuple[Span, ...]
    content: Int[np.ndarray, " tokens"]  # The tokens, with a tile's hash in place of its placeholders.

    @classmethod
    def of(cls, prompt: Prompt, config: ModelConfig) -> "Opening":
        content, spans = prompt.tokens.astype(np.int64), []
        placeholders = np.flatnonzero(prompt.tokens == config.placeholders[0])
        for tile in prompt.tiles:
            start, count = int(placeholders[0]), config.vision.tokens(tile.shape)
            spans.append(Span(tile, start, start + count))
            content[start : start + count] = np.resize(np.frombuffer(tile.key, np.int64), count)
            placeholders = placeholders[count:]
        return cls(prompt, token_positions(prompt, config), tuple(spans), content)


@dataclass(eq=False)
class Sequence:
    """A prompt and its reply so far. Its pages hold all but its last token, which is the next step's input."""

    opening: Opening
    limit: int  # Of the reply's tokens.
    sampling: Sampling | None = None  # None is greedy.
    forced: Tokens = ()  # The reply, if it is given and only its log-probabilities are wanted.
    wants_likeliest: bool = False

    tokens: list[int] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)
    likeliest: list[tuple[int, float]] = field(default_factory=list)  # For the last token's place, best first.
    has_stopped: bool = False  # By a stop token, and not at the limit.

    pages: list[int] = field(default_factory=list)
    cached: int = 0  # How many tokens the pages hold.
    forks: list["Sequence"] = field(default_factory=list)  # Others with this prompt, which wait for its prefill.
    _keys: list[bytes] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.opening.content) + len(self.tokens)

    @property
    def left(self) -> int:
        return self.limit - len(self.tokens)

    @property
    def is_finished(self) -> bool:
        return self.has_stopped or not self.left

    @property
    def last_token(self) -> int:
        return self.tokens[-1] if self.tokens else int(self.opening.prompt.tokens[-1])

    @property
    def last_position(self) -> int:
        return int(self.opening.positions[-1, 0]) + len(self.tokens)

    def inputs(self) -> tuple[Int[np.ndarray, " tokens"], Int[np.ndarray, "tokens 3"]]:
        """All its tokens, and their positions."""
        opening, reply = self.opening, np.array(self.tokens, np.int32)
        later = opening.positions[-1] + np.arange(1, len(reply) + 1)[:, None]
        return np.concatenate([opening.prompt.tokens, reply]), np.concatenate([opening.positions, later])

    def page_keys(self, tokens: int, page_tokens: int) -> list[bytes]:
        """For each page that the first `tokens` fill, a hash of all the words and pixels up to its end."""
        if len(self._keys) < (full := tokens // page_tokens):
            content = np.concatenate([self.opening.content, np.array(self.tokens, np.int64)])
            for page in content[: full * page_tokens].reshape(full, -1)[len(self._keys) :]:
                self._keys.append(hashlib.sha256(b"".join([*self._keys[-1:], page.tobytes()])).digest())
        return self._keys[:full]
