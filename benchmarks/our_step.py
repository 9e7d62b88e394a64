"""Times our GRPO step. It imports only what the training step does, so that it runs wherever JAX is installed."""

import dataclasses
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath
from PIL import Image
from workload import compile_times

from oddgrid.distributed import chips
from oddgrid.distributed.placement import STRATEGIES
from oddgrid.io.files import Json
from oddgrid.rollout import Episode, Outcome
from oddgrid.rollout.engine import Usage
from oddgrid.rollout.engine.sizes import sharded
from oddgrid.train import Example, Settings
from oddgrid.train.batching.buckets import choose_buckets, measure
from oddgrid.train.batching.trees import BatchSplit
from oddgrid.train.metrics.groups import describe_sampled
from oddgrid.train.metrics.speed import Meter
from oddgrid.train.optimizer import main_optimizer
from oddgrid.train.policy.budget import Budget
from oddgrid.train.policy.policy import Policy, load_weights
from oddgrid.train.step import Trainer
from oddgrid.vlm import Pretrained, TinySize, create_tiny, open_pretrained
from oddgrid.vlm.catalogue import known_config
from oddgrid.vlm.memory import Memory
from oddgrid.vlm.tiny import random_weights

LARGE_SETTINGS = {"dtype": "bfloat16", "remat": True, "min_pixels": 262_144, "max_pixels": 1_048_576}


class _ByLength:
    """A reward that differs between replies and costs nothing."""

    def episode(self, example: Example) -> Episode:
        return example.episode()

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, list[int]]:
        return {"length": [len(outcome.response or "") for outcome in outcomes]}


def random_large(settings: Settings, texts: Sequence[str], layers: int | None) -> Pretrained:
    """A checkpoint of Qwen3-VL-2B's shapes, with random weights and a tokenizer that is fitted to the texts."""

    class Random(Pretrained):
        def weights(self, place: Any = None) -> Json:
            return {name: place(name, weight) for name, weight in random_weights(self.config, seed=0).items()}

    with tempfile.TemporaryDirectory() as folder:
        create_tiny(folder, texts, TinySize(merge=2))
        tiny = open_pretrained(folder, settings.model.images)
    config = known_config("Qwen/Qwen3-VL-2B-Instruct")
    assert config is not None
    decoder = dataclasses.replace(config.decoder, layers=layers or config.decoder.layers)
    vision = dataclasses.replace(config.vision, layers=layers or config.vision.layers)
    config = dataclasses.replace(config, decoder=decoder, vision=vision, placeholders=tiny.config.placeholders)
    return Random(tiny.folder, config, tiny.processor)


def time_step(
    base: Pretrained,
    settings: Settings,
    prompts: Sequence[tuple[str, Image.Image]],
    steps: int,
    profile: str | None,
    *,
    may_stop: bool = False,
) -> Json:
    """The fastest of `steps`, after one that compiles. Unless it `may_stop`, every reply runs to the limit on tokens.

    The steps take the prompts in turn. With `profile`, one more step is recorded in that folder, and is not timed.
    """
    compute = settings.model.compute(jax.local_devices())
    stop_tokens = base.config.stop_tokens if may_stop else ()
    base = dataclasses.replace(base, config=dataclasses.replace(base.config, compute=compute, stop_tokens=stop_tokens))
    devices = jax.local_devices()
    placement = STRATEGIES[
        Budget(base.config, settings, len(devices), len(devices), chips.memory(devices[0])).strategy
    ]()
    config, frozen, trainable = load_weights(base, settings, placement)
    examples = [Example(str(n), text, (image.copy,), (image.size,), "") for n, (text, image) in enumerate(prompts)]
    sizes = measure(examples, base.processor, 4096)
    policy = Policy(config, base.processor, frozen, placement, settings, choose_buckets(sizes, 8))
    count = settings.grpo.prompts
    split = BatchSplit.of("--prompts", count, 1, len(placement.devices), settings.parallel.micro_batch)
    trainer = Trainer(settings, _ByLength(), policy, main_optimizer(settings.grpo, settings.optimizer), split)
    state = trainer.updater.start(trainable)
    del trainable

    memory, compiling = Memory(sharded(config, policy.on_host.shards)), compile_times()

    def take(number: int) -> Json:
        nonlocal state
        first = number * count % len(examples)
        batch = {place: examples[first + place] for place in split.deal(sizes[first : first + count], *placement.host)}
        usage = policy.model.engine.usage = Usage()
        began, compiled = time.perf_counter(), len(compiling)
        with (meter := Meter()).phase("sample"):
            groups = trainer.sample_and_reward(state.trainable, number, batch, lambda place, _: examples[first + place])
        state, metrics = trainer.update(state, rollouts := trainer.advantages(groups), meter)
        cache = memory.cache_traffic(usage.attended, usage.tokens) // policy.on_host.replicas
        work = {"flops": meter.flops, "decoding_bytes": usage.steps * memory.decoding_weights + cache}
        times = {"seconds": time.perf_counter() - began, "compile_seconds": sum(compiling[compiled:])}
        return metrics | describe_sampled(rollouts, 0, epath.Path(), resamples=False).metrics | work | times

    first, *timed = map(take, range(1 + steps))
    if profile:
        with jax.profiler.trace(profile, create_perfetto_trace=True):
            take(1 + steps)
    best, device = min(timed, key=lambda row: row["seconds"]), placement.own_devices[0]
    kept = ("reply_tokens", "padding", "flops", "decoding_bytes", "sampler_gap", "skipped_updates")
    return {
        **{key: value for key, value in best.items() if key.endswith("seconds") or key in kept},
        "first_step_seconds": first["seconds"],
        "steps": [
            {key: row[key] for key in ("seconds", "sample_seconds", "compile_seconds", "reply_tokens")} for row in timed
        ],
        "peak_rate": chips.peak_rate(device, compute.dtype) * len(placement.devices),
        "device_peak_gb": (device.memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e9,
        "placement": placement.describe(),
    }
