"""A model that may magnify a quarter of its image before it answers. docs/recipes.md has the commands.

The files are those of own_task.py. Copy this file anywhere, and change `magnify` to your own tool.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from oddgrid.rollout import IMAGE, Call, Episode, Message, Outcome, ToolCall
from oddgrid.train import Example, Settings, TaskData, read_examples

_LOOKS, _TOKENS = 2, 16
_RULE = "Answer, or say look 1, look 2, look 3 or look 4 to magnify that quarter."


def magnify(whole: Path, quarter: int) -> Path:
    """The tool. It runs in a thread, so it may be as slow as a sandbox or a search."""
    image = Image.open(whole)
    row, column = divmod(quarter - 1, 2)
    left, top = column * image.width / 2, row * image.height / 2
    path = whole.with_name(f"quarter{quarter}.png")
    image.resize(image.size, box=(left, top, left + image.width / 2, top + image.height / 2)).save(path)
    return path


def step(call: Call, told: tuple[Any, ...]) -> tuple[Call, tuple[Call | ToolCall] | str]:
    """Its state is the next call to the model. It is told that call's reply, or a tool's result."""
    if not told:
        return call, (call,)
    if isinstance(told[0], Path):
        shown = Message("user", ("That quarter is ", IMAGE))
        call = Call("look", (*call.prompt, shown), (*call.views, told[0]), _TOKENS)
        return call, (call,)
    look = re.fullmatch(r"look ([1-4])\W*", told[0].strip().lower())
    if not look or len(call.views) > _LOOKS:
        return call, told[0]
    call = Call("look", (*call.prompt, Message("assistant", told[0])), call.views, _TOKENS)
    return call, (ToolCall(magnify, (call.views[0], int(look[1]))),)


@dataclass
class Magnifier:
    train: str
    validation: str

    @staticmethod
    def most_turns(keys: dict[str, Any]) -> int:
        return _LOOKS + 1

    def load(self) -> TaskData:
        return TaskData(read_examples(self.train), read_examples(self.validation), description=self.validation)

    @contextlib.contextmanager
    def episode(self, example: Example) -> Iterator[Episode]:
        """Each reply gets a folder of its own, which is removed once the reply has its reward."""
        with tempfile.TemporaryDirectory() as folder:
            example.images[0]().save(whole := Path(folder, "whole.png"))
            opening = Message("user", (IMAGE, f"{example.prompt} {_RULE}"))
            yield Episode(example.id, Call("look", (opening,), (whole,), _TOKENS), step, draw=Image.open)

    def demonstration(self, example: Example) -> list[str]:
        """The warm-up teaches the form of a call. Where to look is left to the reward."""
        return [f"look {sum(example.id.encode()) % 4 + 1}", example.target]

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, list[float]]:
        said = [(outcome.response or "").strip(" .\n").lower() for outcome in outcomes]
        return {"right": [float(answer == example.target.lower()) for answer in said]}

    def metrics(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, float]:
        return {"looks": sum(len(outcome.turns) - 1 for outcome in outcomes) / len(outcomes)}


def get_config() -> dict[str, Any]:
    config = Settings().to_config()
    config["task"] = {"name": f"{Path(__file__).stem}:Magnifier", "train": "train.jsonl", "validation": "val.jsonl"}
    config["model"] |= {"name": "HuggingFaceTB/SmolVLM-256M-Instruct", "lora_rank": 16, "train_vision": False}
    config["warmup"] |= {"steps": 10, "prompts": 4, "learning_rate": 5e-4}
    config["grpo"] |= {"steps": 20, "prompts": 2, "replies": 4, "updates": 1, "max_reply_tokens": _TOKENS}
    config["grpo"] |= {"learning_rate": 1e-4}
    return config
