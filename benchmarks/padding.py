"""The share of FLOPs that padding takes over a whole run of the paper preset, from its real batch plan.

    python benchmarks/padding.py [--devices=16]

The baseline pads every prompt to the largest. No pixel is drawn and no model is run. A prompt is taken to have 80
tokens of text, and a reply 12, of which it shares none.
"""

import argparse
import json

from oddgrid.configs.grpo_curriculum import get_config

from oddgrid.bench import difficulty
from oddgrid.bench.icons import IconSet
from oddgrid.bench.ranges import PAPER
from oddgrid.bench.sampling import draw
from oddgrid.io.threads import in_groups
from oddgrid.train import Curriculum, Settings
from oddgrid.train.buckets import choose_buckets, node_bucket
from oddgrid.train.run import batch_splits
from oddgrid.train.speed import step_flops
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

    def flops(size: Bucket, nodes: int) -> float:
        return step_flops(config, settings, True, True, size, nodes, _REPLY / 2)

    steps = [[sizes[n] for n in order.batch(step, grpo.prompts)] for step in range(grpo.steps)]
    nodes = node_bucket(grpo.replies * _REPLY, "tpu")
    useful = sum(flops(size, grpo.replies * _REPLY) for step in steps for size in step)
    figures = {
        "buckets": len(buckets),
        "baseline": 1 - useful / (grpo.steps * grpo.prompts * flops(buckets[-1], nodes)),
    }
    for devices in flags.devices:
        split = batch_splits(settings, devices)[1]
        updates = [[step[place] for place in places] for step in steps for places in split.deal(step, 0, 1)]
        largest = [rows[-1] for update in updates for rows in in_groups(update, devices * split.micro_batch)]
        padded = sum(flops(next(bucket for bucket in buckets if bucket.holds(size)), nodes) for size in largest)
        figures[f"{devices} devices"] = 1 - useful / (padded * devices * split.micro_batch)
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
