"""Trains on a chat of two turns: the model describes the image, and is then asked the question.

    python train.py --config=examples/own_env.py --config.task.train=train.jsonl --config.task.validation=val.jsonl

The files are those of own_task.py. Copy this file anywhere, and change `episode` and `rewards`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oddgrid.rollout import IMAGE, Call, Episode, Message, Outcome
from oddgrid.train import Example, Settings, TaskData, read_examples


@dataclass
class DescribeThenAnswer:
    train: str
    validation: str

    def load(self) -> TaskData:
        return TaskData(read_examples(self.train), read_examples(self.validation), description=self.validation)

    def episode(self, example: Example) -> Episode:
        question, images = str(example.prompt), example.images  # All that the episode knows of the example.
        views = tuple(range(len(images)))  # A view is any hashable name for an image. `draw` gives its pixels.
        opening = Message("user", (*[IMAGE] * len(views), "Describe what you see, briefly."))

        def step(turn: int, replies: tuple[str, ...]) -> tuple[int, tuple[Call, ...] | str]:
            """From its state and the replies to its last calls, to its next state and either calls or the answer."""
            if turn == 0:
                return 1, (Call("describe", (opening,), views, max_tokens=16),)
            if turn == 1:
                chat = opening, Message("assistant", replies[0]), Message("user", question)
                return 2, (Call("answer", chat, views, max_tokens=16),)
            return turn, replies[0]

        return Episode(example.id, state=0, step=step, draw=lambda view: images[view]())

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, list[float]]:
        """Named parts, which are added up. An outcome has the answer, and each turn's call and reply."""
        return {
            "right": [self.accuracy(example, outcome) for outcome in outcomes],
            "brief": [0.1 * (outcome.turns[0].reply.finish_reason == "stop") for outcome in outcomes],
        }

    def accuracy(self, example: Example, outcome: Outcome) -> float:
        return (outcome.response or "").strip(" .\n").lower() == example.target.lower()


def get_config() -> dict[str, Any]:
    config = Settings().to_config()
    name = f"{Path(__file__).stem}:DescribeThenAnswer"
    config["task"] = {"name": name, "train": "train.jsonl", "validation": "val.jsonl"}
    config["model"] |= {"name": "HuggingFaceTB/SmolVLM-256M-Instruct", "lora_rank": 16, "train_vision": False}
    config["grpo"] |= {"steps": 20, "prompts": 2, "replies": 4, "updates": 1, "max_reply_tokens": 16}
    config["grpo"] |= {"learning_rate": 1e-4}
    return config
