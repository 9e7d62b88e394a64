"""The share of FLOPs that padding takes over a whole run of the paper preset, from its real batch plan.

    python benchmarks/padding.py [--devices=16]

The baseline pads every prompt to the largest. No pixel is drawn and no model is run. A prompt is taken to have 80
tokens of text, and a reply 12.
"""

import argparse
import json

from oddgrid.configs.grpo_curriculum import get_config

from oddgrid.bench import difficulty
from oddgrid.bench.icons import IconSet
from oddgrid.bench.ranges import PAPER
from oddgrid.bench.sampling import draw
from oddgrid.grpo import Curriculum, Settings
from oddgrid.grpo.batching import choose_buckets, plan_batches, reply_bucket
from oddgrid.grpo.run import batch_splits
from oddgrid.grpo.speed import step_flops
from oddgrid.vlm import Bucket
from oddgrid.vlm.catalogue import known_config
from oddgrid.vlm.qwen3_vl import QwenImageRules

_TEXT, _REPLY = 80, 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--images", type=int, default=6000)
    flags = parser.parse_args()
    settings = Settings.from_config(get_config("paper"))
    config, grpo, icons = known_config(settings.model.name), settings.grpo, IconSet().split("test")
    assert config is not None
    records = [draw(icons, PAPER, 0, "train", index)[0] for index in range(flags.images)]
    rules = QwenImageRules(32, settings.model.min_pixels, settings.model.max_pixels)
    tiles = [rules.layout(record.image_size or (0, 0))[1][0] for record in records]
    sizes = [Bucket(width * height // 32**2, width * height // 32**2 + _TEXT) for width, height in tiles]
    order = Curriculum.three_stage([difficulty(record, PAPER) for record in records], grpo.stage_steps, (0, 1))
    buckets = choose_buckets(sizes, settings.parallel.buckets)

    def flops(size: Bucket, tokens: int) -> float:
        return step_flops(config, settings, size, [tokens] * grpo.replies)

    steps, scored = (
        [[sizes[n] for n in order.batch(step, grpo.prompts)] for step in range(grpo.steps)],
        reply_bucket(_REPLY, grpo.max_reply_tokens),
    )
    useful = sum(flops(size, _REPLY) for step in steps for size in step)
    figures = {
        "buckets": len(buckets),
        "baseline": 1 - useful / (grpo.steps * grpo.prompts * flops(buckets[-1], scored)),
    }
    for devices in flags.devices:
        split = batch_splits(settings, devices)[1]
        padded = sum(
            split.rows * flops(bucket, scored) for step in steps for _, bucket in plan_batches(step, split, buckets)
        )
        figures[f"{devices} devices"] = 1 - useful / padded
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
