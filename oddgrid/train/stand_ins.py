"""A stand-in task and processor for `--plan`, which reads no data. They give the largest prompts and replies."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from oddgrid.io.files import Json
from oddgrid.rollout import Call, Episode, Message, Outcome
from oddgrid.train.settings import Settings
from oddgrid.train.task import Example, TaskData
from oddgrid.vlm import Bucket, ModelConfig, Prompt
from oddgrid.vlm.model import FAMILIES

_TEXT_TOKENS = 256  # A prompt is taken to have at most this much text beside its image.
LEGAL_REPLIES, LEGAL_REPLY_TOKENS = 81, 12  # For the exact method: the largest grid of OddGridBench.


def prompt_sizes(config: ModelConfig, settings: Settings) -> tuple[Bucket, Bucket]:
    """The smallest and the largest."""
    limit = settings.grpo.max_prompt_tokens
    least, most = FAMILIES[config.family].image_tokens(config, settings.model.images, limit - 1)
    return Bucket(least, least + 1), Bucket(most, max(min(most + _TEXT_TOKENS, limit), most + 1))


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
    """It also stands for its image rules."""

    def __init__(self, config: ModelConfig, size: Bucket, max_reply_tokens: int) -> None:
        side = config.vision.token_side
        tile = np.zeros((config.vision.tile or side, config.vision.tile or side * size.image_tokens, 3), np.uint8)
        tokens = np.where(
            np.arange(size.tokens) < size.image_tokens, config.placeholders[0], config.placeholders[0] - 1
        )
        self._prompt = Prompt(tokens, (tile,) * (size.image_tokens * side**2 // tile[..., 0].size), size)
        self._max_reply_tokens, self.image_rules, self.config = max_reply_tokens, self, config

    def encode(self, chat: Sequence[Message], _: object) -> Prompt:
        """Each reply is followed by as much again as the first prompt has, with an image of its own."""
        first, replies = self._prompt, [np.array(one.tokens, np.int32) for one in chat if one.tokens]
        tiles = [tile.copy() for _ in replies for tile in first.tiles]
        for number, tile in enumerate(tiles):
            tile.flat[:8] = np.array([replies[number // len(first.tiles)][0], number], np.int32).view(np.uint8)
        tokens = np.concatenate([first.tokens, *(part for reply in replies for part in (reply, first.tokens))])
        return Prompt(tokens, (*first.tiles, *tiles), Bucket(first.size.image_tokens * (len(replies) + 1), len(tokens)))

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
