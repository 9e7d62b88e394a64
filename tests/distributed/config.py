"""A short run whose images and replies differ in size, so that hosts must agree on both."""

from oddgrid.train import Settings


def get_config():
    config = {
        "task": {"name": "tests.train.tasks:Lengths"},
        "model": {"tiny": {"width": 16, "layers": 1, "vision_layers": 1, "heads": 2, "patch": 8}},
        "warmup": {
            "steps": 10,
            "prompts": 4,
            "validate_every": 5,
            "learning_rate": 8e-3,
            "stop_accuracy": 2,
        },
        "grpo": {"steps": 10, "prompts": 8, "updates": 1, "max_reply_tokens": 8, "learning_rate": 1e-3},
        "parallel": {"buckets": 2, "validation_batch": 2},
        "checkpoint": {"every": 2},
    }
    return Settings.from_config(config).to_config()
