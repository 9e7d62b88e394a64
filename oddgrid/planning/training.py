"""Takes a training step on devices that are only described, and compiles the programs that it launched."""

import dataclasses
import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import jax

from oddgrid.distributed import chips
from oddgrid.distributed.chips import Chip
from oddgrid.distributed.described import DescribedReplicas, Ledger, described
from oddgrid.envs.env import most_turns
from oddgrid.planning.estimate import trained_config
from oddgrid.planning.programs import DECODE, Plan, compile_all, decoding_traffic, engine_seconds
from oddgrid.planning.stand_ins import StandInEnv, StandInProcessor, prompt_sizes
from oddgrid.rollout.engine.sizes import sharded
from oddgrid.train.metrics.speed import Meter, step_flops
from oddgrid.train.optimizer import main_optimizer
from oddgrid.train.policy.budget import Budget, is_trainable
from oddgrid.train.policy.policy import Policy
from oddgrid.train.run import batch_splits
from oddgrid.train.settings import Settings
from oddgrid.train.step import Trainer
from oddgrid.train.teacher import room_for_teacher
from oddgrid.train.workdir.models import pretrained_name
from oddgrid.vlm import VLM, ModelConfig
from oddgrid.vlm.memory import Memory
from oddgrid.vlm.pretrained import peek_config

_SHORTEST_REPLY = 8


def plan_training(settings: Settings, devices: Sequence[jax.Device], name: str, chip: Chip) -> Plan:
    """Needs no weights, and for the Qwen3-VL checkpoints no network."""
    config, grpo = trained_config(settings, settings.model.compute(devices).attention), settings.grpo
    trainer, flops, ledger = dry_run(config, settings, devices)
    needs, algorithm, policy = compile_all(ledger), trainer.algorithm, trainer.policy
    has_reference = settings.objective.kl_weight > 0
    smallest, largest = prompt_sizes(config, settings.model.images, grpo.max_prompt_tokens)
    usage, replicas = policy.model.engine.usage, policy.on_host.replicas
    memory, rate = Memory(sharded(config, policy.on_host.shards)), len(devices) * chip.peak
    traffic, sampling = None, 0.0
    notes = [
        f"Compiled for prompts of {largest.tokens:,} tokens ({largest.image_tokens:,} of them image) and replies of "
        f"{grpo.max_reply_tokens:,} that share no token, with {trainer.split.micro_batch} prompt(s) on each device."
    ]
    if algorithm.samples:
        traffic = decoding_traffic(ledger.launches[DECODE], needs[DECODE].compiled, memory, usage, replicas)
        sampling = engine_seconds(usage, memory, largest, chip, replicas)
        notes.append(
            f"Sampling them takes {usage.chunks:,} chunks of prefill and {usage.steps:,} serial decoding steps, by "
            f"{policy.on_host.describe()}."
        )
    if algorithm.has_teacher:
        notes.append("The teacher's scoring is left out. It runs on the engine, as sampling does, and after it.")
    if settings.objective.teacher:
        held = room_for_teacher(peek_config(pretrained_name(settings.objective.teacher)), policy.budget)[1]
        notes.append(f"While the teacher scores, the weights take {held / 1e9:.1f} GB of each device.")
    shortest = min(_SHORTEST_REPLY, grpo.max_reply_tokens)
    each = step_flops(config, settings, algorithm.samples, has_reference, smallest, shortest, shortest / 2)
    # Sampling is timed apart, so its forward pass is taken out of the step's arithmetic.
    tree = largest, grpo.replies * grpo.max_reply_tokens, grpo.max_reply_tokens / 2
    without, whole = (step_flops(config, settings, one, has_reference, *tree) for one in (False, algorithm.samples))
    seconds = sampling + flops * without / whole / rate
    notes += [
        f"At the roofline such a step takes {seconds:.1f} s, of which sampling takes {sampling:.1f} s.",
        f"With the smallest prompts and replies of {shortest} tokens it takes {grpo.prompts * each / rate:.1f} s, and "
        f"the run's steps take {timedelta(seconds=round(grpo.steps * grpo.prompts * each / rate))}.",
    ]
    title = f"{settings.model.name} on {name}: {policy.placement.strategy} over {len(devices)} x {chip.kind}"
    return Plan(title, chip.memory, needs, traffic, notes)


class DryRun(NamedTuple):
    trainer: Trainer
    flops: float
    ledger: Ledger


def dry_run(config: ModelConfig, settings: Settings, devices: Sequence[jax.Device]) -> DryRun:
    """Takes one step of the main phase as the first host would."""
    ledger, grpo = Ledger(), settings.grpo
    settings = dataclasses.replace(settings, parallel=dataclasses.replace(settings.parallel, feature_disk_gb=0))
    strategy = Budget(config, settings, len(devices), len(devices), chips.memory(devices[0])).strategy
    placement = described(strategy, devices, ledger)
    largest, shapes = prompt_sizes(config, settings.model.images, grpo.max_prompt_tokens)[1], VLM(config).weights()
    trainable = placement.put({name: x for name, x in shapes.items() if is_trainable(name, config, settings.model)})
    frozen = placement.put(
        {name: x.update(dtype=config.compute.dtype) for name, x in shapes.items() if name not in trainable}
    )
    env = StandInEnv(grpo.prompts, most_turns(settings.task))
    processor: Any = StandInProcessor(config, largest, grpo.max_reply_tokens)
    replicas = functools.partial(DescribedReplicas, ledger)
    policy = Policy(config, processor, frozen, placement, settings, [largest], env.turns, replicas)
    optimizer, split = main_optimizer(grpo, settings.optimizer), batch_splits(settings, len(devices))[1]
    trainer = Trainer(settings, env, policy, optimizer, split)
    examples, state, meter = env.load().train, trainer.updater.start(trainable), Meter()
    batch = {place: examples[place] for place in split.deal([largest] * len(examples), *placement.host)}
    ledger.launches.clear()  # Those of the start, which needs less than any step.
    groups = trainer.sample_and_reward(trainable, 0, batch, lambda place, _: examples[place])
    trainer.update(state, trainer.advantages(groups), meter)
    return DryRun(trainer, meter.flops * placement.host[1], ledger)
