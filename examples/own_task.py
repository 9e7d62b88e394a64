"""Trains on your own images with your own reward. Copy this file anywhere, and change `reward`.

    python train.py --config=examples/own_task.py --config.task.train=train.jsonl --config.task.validation=val.jsonl

Each line of those files is like {"image": "photos/1.jpg", "prompt": "What is on the sign?", "answer": "stop"}.
"""

import difflib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax import Array

from oddgrid.train import Example, Settings, TaskData, read_examples


def reward(reply: str, answer: str) -> float:
    """Any Python will do. This gives partial credit for a reply that is spelled nearly like the answer."""
    return difflib.SequenceMatcher(None, reply.strip(" .\n").lower(), answer.lower()).ratio()


@dataclass
class OwnTask:
    train: str
    validation: str

    def load(self) -> TaskData:
        return TaskData(read_examples(self.train), read_examples(self.validation), description=self.validation)

    def parse(self, example: Example, reply: str) -> list[float]:
        return [reward(reply, example.target)]

    def reward(self, parsed: Array) -> Array:
        return parsed[..., 0]

    def score(self, example: Example, reply: str) -> float:
        return reward(reply, example.target) == 1


def get_config() -> dict[str, Any]:
    config = Settings().to_config()
    config["task"] = {"name": f"{Path(__file__).stem}:OwnTask", "train": "train.jsonl", "validation": "val.jsonl"}
    config["model"] |= {"name": "HuggingFaceTB/SmolVLM-256M-Instruct", "lora_rank": 16, "train_vision": False}
    config["grpo"] |= {"steps": 20, "prompts": 4, "replies": 8, "updates": 1, "max_reply_tokens": 16}
    config["grpo"] |= {"learning_rate": 1e-4, "curriculum": False}
    return config
