"""A stand-in task and processor for `--plan`, which reads no data. They give the largest prompts and replies."""

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from oddgrid.envs.examples import Example, TaskData
from oddgrid.io.files import Json
from oddgrid.rollout import Call, Episode, Message, Outcome
from oddgrid.vlm import Bucket, ImageOptions, ModelConfig, Prompt
from oddgrid.vlm.model import FAMILIES
from oddgrid.vlm.prompts import Tile

TEXT_TOKENS = 256  # A prompt is taken to have at most this much text beside its image.
LEGAL_REPLIES, LEGAL_REPLY_TOKENS = 81, 12  # For the exact method: the largest grid of OddGridBench.


def prompt_sizes(config: ModelConfig, images: ImageOptions, limit: int) -> tuple[Bucket, Bucket]:
    """The smallest and the largest, of up to `limit` tokens."""
    least, most = FAMILIES[config.family].image_tokens(config, images, limit - 1)
    return Bucket(least, least + 1), Bucket(most, max(min(most + TEXT_TOKENS, limit), most + 1))


@dataclass(frozen=True)
class StandInEnv:
    prompts: int
    turns: int = 1

    def load(self) -> TaskData:
        examples = [Example(str(number), str(number), (), (), "") for number in range(self.prompts)]
        return TaskData(examples, examples, "stand-ins")

    def episode(self, example: Example) -> Episode:
        return Episode(example.id, (Message("user", example.id),), self._step, lambda _: Image.Image())

    def _step(self, chat: tuple[Message, ...], replies: tuple[str, ...]) -> tuple[object, tuple[Call, ...] | str]:
        if replies and len(chat) == 2 * self.turns - 1:
            return chat, replies[0]
        chat += (Message("assistant", replies[0]), Message("user", "")) if replies else ()
        return chat, (Call("answer", chat, (), sys.maxsize),)

    def demonstration(self, example: Example) -> list[str]:
        return [""] * self.turns

    def legal_replies(self, example: Example) -> list[str]:
        return list(map(str, range(LEGAL_REPLIES)))

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, np.ndarray]:
        return {"reward": np.arange(len(outcomes))}  # No group ties, so none is left out.

    def accuracy(self, example: Example, outcome: Outcome) -> float:
        return 0


class StandInProcessor:
    """It also stands for its image rules. No two of its images are equal, so prompts share nothing."""

    prefill = ""

    is_thinking, boxes_in_pixels = None, False

    def __init__(self, config: ModelConfig, size: Bucket, max_reply_tokens: int) -> None:
        side, image = config.vision.token_side, config.placeholders[0]
        self.most_tile_tokens = config.vision.tile_tokens or size.image_tokens
        height = config.vision.tile or side
        self._pixels = np.zeros((height, self.most_tile_tokens * side**2 // height, 3), np.uint8)
        self._tokens = np.where(np.arange(size.tokens) < size.image_tokens, image, image - 1)
        self._size, self._max_reply_tokens, self.image_rules, self.config = size, max_reply_tokens, self, config

    def encode(self, chat: Sequence[Message], *_: object) -> Prompt:
        """Each reply is followed by as much again as the first prompt has, with an image of its own."""
        replies = [np.array(one.tokens, np.int32) for one in chat if one.tokens]
        tokens = np.concatenate([self._tokens, *(part for reply in replies for part in (reply, self._tokens))])
        names = [(chat[0].text, *(reply[0] for reply in replies[:turn])) for turn in range(len(replies) + 1)]
        tiles = [
            self._tile((name, n)) for name in names for n in range(self._size.image_tokens // self.most_tile_tokens)
        ]
        return Prompt(tokens, tuple(tiles), Bucket(self._size.image_tokens * len(names), len(tokens)))

    def encode_reply(self, text: str) -> np.ndarray:
        """An empty text is a target for SFT, and a number is a legal reply."""
        length = min(LEGAL_REPLY_TOKENS, self._max_reply_tokens) if text else self._max_reply_tokens
        return np.full(length, int(text or 0))

    def decode(self, tokens: np.ndarray) -> str:
        return ""

    def padded(self, image_tokens: int) -> int:
        return image_tokens

    def settings(self) -> Json:
        return {}

    def _tile(self, name: object) -> Tile:
        tile = Tile(self._pixels)
        vars(tile)["key"] = hashlib.sha256(repr(name).encode()).digest()  # Where `Tile.key` keeps its value.
        return tile
