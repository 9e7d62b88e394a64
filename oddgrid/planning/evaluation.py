"""Answers stand-in questions on devices that are only described, and compiles the programs that this launched."""

from collections.abc import Sequence
from typing import Any

import jax

from oddgrid.distributed.chips import Chip
from oddgrid.distributed.described import DescribedReplicas, Ledger
from oddgrid.planning.programs import DECODE, Plan, compile_all, decoding_traffic, engine_seconds
from oddgrid.planning.stand_ins import TEXT_TOKENS, StandInEnv, StandInProcessor
from oddgrid.rollout import JaxModel, run_episodes
from oddgrid.rollout.engine.sizes import choose_shards, sharded
from oddgrid.vlm import VLM, Bucket, ImageOptions, ModelConfig
from oddgrid.vlm.catalogue import MOST_PIXELS, known_config
from oddgrid.vlm.memory import Memory
from oddgrid.vlm.pretrained import peek_image_rules
from oddgrid.vlm.unstacked import for_inference

_HUGE_SIDE = 100_000  # Pixels.
_POOLS = 2  # It asks enough to fill the cache this many times, or the rows if those run out first.


def largest_prompt(name: str, config: ModelConfig, images: ImageOptions) -> Bucket:
    """One image of the most tokens that the model's limits allow, and some text."""
    if known_config(name):
        image_tokens = (images.max_pixels or MOST_PIXELS) // config.vision.token_side**2
    else:
        rules = peek_image_rules(name, images)
        image_tokens = (
            max(len(rules.layout((_HUGE_SIDE, height))[1]) for height in (_HUGE_SIDE, _HUGE_SIDE * 3 // 4))
            * rules.most_tile_tokens
        )
    return Bucket(image_tokens, image_tokens + TEXT_TOKENS)


def plan_evaluation(
    title: str, config: ModelConfig, prompt: Bucket, max_tokens: int, devices: Sequence[jax.Device], chip: Chip
) -> Plan:
    """`devices` are one host's, since each host evaluates alone."""
    ledger, shards = Ledger(), choose_shards(config, len(devices), chip.memory)
    placement, memory = DescribedReplicas(ledger, devices, shards), Memory(sharded(config, shards))
    shapes, dtype = VLM(config).weights(), config.compute.dtype
    weights = placement.put(jax.eval_shape(lambda own: {k: for_inference(k, x, dtype) for k, x in own.items()}, shapes))
    processor: Any = StandInProcessor(config, prompt, max_tokens)
    model = JaxModel(config, weights, processor, placement, max_tokens=max_tokens)
    sizes, usage = model.engine.sizes, model.engine.usage
    count = _POOLS * placement.replicas * max(min(sizes.rows[-1], sizes.longest // (prompt.tokens + max_tokens)), 1)
    env = StandInEnv(count)
    run_episodes(map(env.episode, env.load().train), model)
    needs = compile_all(ledger)
    seconds = engine_seconds(usage, memory, prompt, chip, placement.replicas)
    notes = [
        f"Compiled for prompts of {prompt.tokens:,} tokens ({prompt.image_tokens:,} of them image) that share nothing, "
        f"and replies of {max_tokens:,}.",
        f"At the roofline a host takes {seconds / count:.2f} s for each such call, with {count} to answer.",
    ]
    traffic = decoding_traffic(ledger.launches[DECODE], needs[DECODE].compiled, memory, usage, placement.replicas)
    return Plan(f"{title}: {placement.describe()}", chip.memory, needs, traffic, notes)
