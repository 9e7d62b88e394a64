"""Lets a run resume even though a later release has changed the values of its preset."""

import copy
from collections.abc import Collection

from oddgrid.cli import config_file
from oddgrid.io.files import Json, differences, flatten

# What each preset of grpo_curriculum.py gave in earlier releases, where that is not what it gives now.
EARLIER: dict[str, list[Json]] = {
    "paper": [{"task.test_prompt": "long"}],
    "24gb": [{"task.test_prompt": "long"}],
    "cpu": [{"warmup.max_accuracy": 0.35}],
    "smolvlm": [
        {
            "model.image_side": 0,
            "model.connector.train": "auto",
            "model.connector.lr_scale": 1.0,
            "warmup.steps": 30,
            "warmup.prompts": 4,
            "warmup.learning_rate": 0.0005,
            "warmup.validate_every": 30,
            "warmup.easiest": 1.0,
            "grpo.steps": 25,
            "grpo.prompts": 4,
            "grpo.learning_rate": 0.0001,
            "grpo.schedule": "constant",
            "grpo.validate_every": 25,
            "objective.name": "grpo",
            "objective.kl_weight": 0.01,
            "optimizer.name": "adamw",
            "optimizer.beta2": 0.999,
            "parallel.micro_batch": 4,
            "parallel.validation_batch": 8,
            "checkpoint.every": 10,
            "task.prompt": "short",
            "task.ranges.cell": 128,
            "task.ranges.grid": (3, 4),
            "task.ranges.side": (80, 90),
            "task.test_prompt": "short",
            "task.train_images": 700,
            "task.validation_images": 70,
        }
    ],
}


def earlier_configs(config: Json, overridden: Collection[str], stored: Json | None = None) -> list[Json]:
    """What the same file and flags gave under each earlier definition.

    A value that differs from today's preset was set by the file, and stays. So does one that a `stored` run has too.
    """
    if config["preset"] not in EARLIER:
        return []
    today, own = flatten(config_file.load(*config_file.locate(f"grpo_curriculum:{config['preset']}"))), flatten(config)
    kept = {*overridden, *(key for key, value in flatten(stored or {}).items() if _same(own.get(key), value))}
    configs = []
    for definition in EARLIER[config["preset"]]:
        configs.append(copy.deepcopy(config))
        for key, value in definition.items():
            if key not in kept and key in own and own[key] == today[key]:
                config_file.put(configs[-1], key, value)
    return configs


def _same(a: object, b: object) -> bool:
    return not differences({"": a}, {"": b})
