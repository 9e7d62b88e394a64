"""The share of FLOPs that padding takes in the paper preset's updates, by the trainer's own plan of micro-batches.

    python benchmarks/padding.py [--devices 1 8 32]

No pixel is drawn and no model is run. Prompts have the sizes of the generated grids and 80 tokens of text. Replies
share no token, and their lengths are drawn: 12 tokens; 12, but about 300 for one in twenty; or about 500. "About" is
log-normal with a deviation of 0.6 in the logarithm, cut off at the preset's limit.
"""

import argparse
import functools
import json
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from oddgrid.configs.grpo_curriculum import get_config

from oddgrid.bench import difficulty
from oddgrid.bench.icons import IconSet
from oddgrid.bench.ranges import PAPER
from oddgrid.bench.sampling import draw
from oddgrid.io.threads import in_groups
from oddgrid.train import Settings
from oddgrid.train.batching.buckets import choose_buckets
from oddgrid.train.batching.micro_batches import plan_micro_batches
from oddgrid.train.batching.trees import Branch, Tree
from oddgrid.train.curriculum import Curriculum
from oddgrid.train.metrics.speed import step_flops
from oddgrid.train.run import batch_splits
from oddgrid.vlm import Bucket, Prompt
from oddgrid.vlm.catalogue import known_config
from oddgrid.vlm.prompts import bucket_for
from oddgrid.vlm.qwen3_vl import QwenImageRules

_TEXT, _SHORT, _SPREAD = 80, 12, 0.6


def _about(mean: int, random: np.random.Generator) -> float:
    return mean * random.lognormal(-(_SPREAD**2) / 2, _SPREAD)


_LENGTHS: dict[str, Callable[[np.random.Generator], float]] = {
    "12 tokens": lambda _: _SHORT,
    "5% about 300": lambda random: _about(300, random) if random.random() < 0.05 else _SHORT,
    "about 500": functools.partial(_about, 500),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 8, 16, 32])
    parser.add_argument("--micro_batch", type=int, help="default: the preset's")
    parser.add_argument("--images", type=int, default=6000)
    parser.add_argument("--every", type=int, default=10, help="steps")
    flags, preset = parser.parse_args(), get_config("paper").to_dict()
    preset["parallel"]["micro_batch"] = flags.micro_batch or preset["parallel"]["micro_batch"]
    settings = Settings.from_config(preset)
    config, grpo, icons = known_config(settings.model.name), settings.grpo, IconSet().split("test")
    assert config is not None
    records = [draw(icons, PAPER, 0, "train", index)[0] for index in range(flags.images)]
    rules = QwenImageRules(32, settings.model.min_pixels, settings.model.max_pixels)
    shown = (config.vision.tokens(rules.layout(record.image_size or (0, 0))[1][0]) for record in records)
    sizes = [Bucket(tokens, tokens + _TEXT) for tokens in shown]
    order = Curriculum.three_stage([difficulty(record, PAPER) for record in records], grpo.stage_steps, (0, 1))
    buckets = choose_buckets(sizes, settings.parallel.buckets)
    bucket = functools.partial(bucket_for, buckets=buckets, padded=rules.padded)
    flops = functools.partial(step_flops, config, settings, True, True)

    def group(size: Bucket, length: Callable[[], float]) -> Tree:
        lengths = (int(np.clip(length(), 1, grpo.max_reply_tokens)) for _ in range(grpo.replies))
        return Tree("", Prompt(np.zeros(0), (), size), [Branch((n,) * count) for n, count in enumerate(lengths)])

    figures: dict[str, Any] = {}
    for name, length in _LENGTHS.items():
        drawn, steps = functools.partial(length, np.random.default_rng(0)), range(0, grpo.steps, flags.every)
        groups = [group(sizes[index], drawn) for step in steps for index in order.batch(step, grpo.prompts)]
        useful = sum(flops(one.prompt.size, one.nodes, 0) for one in groups)
        for devices in flags.devices:
            gpus = [types.SimpleNamespace(platform="gpu")] * devices
            policy: Any = types.SimpleNamespace(
                bucket=bucket, placement=types.SimpleNamespace(devices=gpus, own_devices=gpus)
            )
            split, updates = batch_splits(settings, devices)[1], in_groups(groups, grpo.prompts // grpo.updates)
            plan = [batch for update in updates for batch in plan_micro_batches(update, split, policy, grpo, flops)]
            padded = sum(len(rows) * flops(shape.bucket, shape.nodes, 0) for rows, shape in plan)
            own = {"padding": round(1 - useful / padded, 3), "shapes": len({shape for _, shape in plan})}
            figures.setdefault(name, {})[f"{devices} device(s)"] = own
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
