"""What a run or an evaluation needs of a device's memory, by `vlm.memory`. Nothing is traced or compiled."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from oddgrid.distributed.chips import Machine
from oddgrid.envs.env import most_turns
from oddgrid.io import terminal
from oddgrid.io.errors import require
from oddgrid.planning.stand_ins import LEGAL_REPLIES, LEGAL_REPLY_TOKENS, prompt_sizes
from oddgrid.rollout.engine.sizes import USABLE, Demand, Sizes, choose_shards, choose_sizes, sharded, working_bytes
from oddgrid.train.policy.budget import Budget
from oddgrid.train.run import batch_splits
from oddgrid.train.settings import TINY, Settings
from oddgrid.train.workdir.models import pretrained_name
from oddgrid.vlm import Bucket, Compute, ModelConfig
from oddgrid.vlm.catalogue import known_config
from oddgrid.vlm.memory import Memory
from oddgrid.vlm.pretrained import peek_config

_SURELY_FITS = 0.85  # Of the memory. Closer to the limit than this, only the compiler can tell.


class Footprint(NamedTuple):
    """Bytes on one device, in one phase."""

    held: float  # Weights, the optimiser's state and gradients.
    working: float  # Activations, and the least cache that holds the longest sequence.


@dataclass(frozen=True)
class Estimate:
    title: str
    limit: int
    phases: dict[str, Footprint]
    cache_tokens: int  # What the engine's pool would hold on each replica.
    remedy: str  # What to change if it does not fit.

    @property
    def peak(self) -> float:
        return max(map(sum, self.phases.values()))

    @property
    def fits(self) -> bool:
        return self.peak <= USABLE * self.limit

    def table(self) -> terminal.Table:
        rows = [[name, *(f"{size / 1e9:.1f}" for size in (*need, sum(need)))] for name, need in self.phases.items()]
        is_sure = self.peak <= _SURELY_FITS * self.limit
        verdict = "should fit" if is_sure else "may just fit" if self.fits else "should not fit"
        notes = [
            f"A run may use {self.limit / 1e9:.1f} GB of each device, so this {verdict}.",
            "Held is the weights, and in training the optimiser's state and the gradients. Working is the activations, "
            "and while decoding the cache of one longest sequence.",
            f"The cache takes what is free, up to what its rows can use: {self.cache_tokens:,} tokens on each replica.",
            "This is an estimate from shapes, for the largest prompts and the longest replies.",
            "It assumes flash attention. Plain attention, which a GPU uses in float32, needs more.",
        ]
        return terminal.Table(self.title, ["phase", "held (GB)", "working", "per device"], rows, notes)


def planned_config(name: str, image_side: int | None, compute: Compute) -> ModelConfig:
    """The model's shapes. For the Qwen3-VL checkpoints this needs no network."""
    require(name != TINY, "--plan is for a pretrained model. Name the paper preset, or --config.model.name.")
    config = known_config(name) or peek_config(pretrained_name(name))
    vision = dataclasses.replace(config.vision, tile=config.vision.tile and (image_side or config.vision.tile))
    return dataclasses.replace(config, vision=vision, compute=compute)


def trained_config(settings: Settings, kernel: str) -> ModelConfig:
    model = settings.model
    config = planned_config(model.name, model.image_side, Compute(model.dtype, model.remat, kernel))
    return dataclasses.replace(config, lora=model.lora)


def estimate_training(settings: Settings, machine: Machine) -> Estimate:
    config, grpo, turns = trained_config(settings, "plain"), settings.grpo, most_turns(settings.task)
    budget = Budget(config, settings, machine.devices, machine.host_devices, machine.memory)
    prompt = prompt_sizes(config, settings.model.images, grpo.max_prompt_tokens)[1]
    algorithm, (warmup, main) = settings.objective.algorithm(), batch_splits(settings, machine.devices)

    def gradient(prompts: int, replies: int, tokens: int) -> Footprint:
        """Each later turn adds as much again as the prompt. A group that does not fit is halved, as in training."""
        shown = Bucket((1 + replies * (turns - 1)) * prompt.image_tokens, prompt.tokens)
        nodes = replies * (turns * tokens + (turns - 1) * prompt.tokens)
        if replies > 1 and not algorithm.group_loss and not budget.holds(prompts, shown, nodes):
            return gradient(prompts, -(-replies // 2), tokens)
        return Footprint(budget.state, budget.in_gradient(prompts, shown, nodes))

    longest = turns * (prompt.tokens + grpo.max_reply_tokens)
    memory = Memory(sharded(config, budget.sampling_shards))
    sampling, sizes = _decoding(memory, machine, budget.held_in_sampling, prompt, longest, row_tokens=longest)
    if algorithm.samples or not algorithm.advantages:
        replies = grpo.replies if algorithm.samples else 1, grpo.max_reply_tokens
    else:
        replies = LEGAL_REPLIES, LEGAL_REPLY_TOKENS
    phases = {
        **({"warm-up": gradient(warmup.micro_batch, 1, grpo.max_reply_tokens)} if settings.warmup.steps else {}),
        "sampling" if algorithm.samples else "validation": sampling,
        "gradient": gradient(main.micro_batch, *replies),
    }
    title = f"{settings.model.name} on {machine.name}, by {budget.strategy}"
    return Estimate(
        title, machine.memory, phases, _pool_tokens(sizes), training_remedy(settings, budget, main.micro_batch)
    )


def training_remedy(settings: Settings, budget: Budget, micro_batch: int) -> str:
    if budget.state + budget.gradients > USABLE * (budget.limit or 0):
        lower = "Lower model.lora_rank" if settings.model.lora_rank else "Set model.lora_rank"
        return f"The state alone leaves no room. {lower}, or take more devices or a smaller model."
    first = ["lower parallel.micro_batch"] * (micro_batch > 1) + ["set model.remat"] * (not settings.model.remat)
    return f"To use less, {', or '.join([*first, 'lower model.max_pixels or grpo.max_reply_tokens'])}."


def estimate_evaluation(name: str, config: ModelConfig, prompt: Bucket, max_tokens: int, machine: Machine) -> Estimate:
    shards = choose_shards(config, machine.host_devices, machine.memory)
    memory = Memory(sharded(config, shards))
    footprint, sizes = _decoding(memory, machine, memory.weights, prompt, prompt.tokens + max_tokens, row_tokens=None)
    too_large = "The weights alone leave no room. Take more devices or a smaller model."
    return Estimate(
        f"{name} on {machine.name}" + f", each replica sharded over {shards}" * (shards > 1),
        machine.memory,
        {"evaluation": footprint},
        _pool_tokens(sizes),
        too_large if memory.weights > USABLE * machine.memory else "To use less, lower --max_pixels or --max_tokens.",
    )


def _decoding(
    memory: Memory, machine: Machine, held: int, prompt: Bucket, longest: int, row_tokens: int | None
) -> tuple[Footprint, Sizes]:
    tile = memory.config.vision.tile_tokens or prompt.image_tokens
    sizes = choose_sizes(memory, machine.platform, machine.memory, held, Demand(tile, row_tokens=row_tokens))
    cache = (1 + sizes.pages_for(longest)) * memory.page + memory.features(tile + sizes.chunks[-1])
    return Footprint(held, working_bytes(memory, sizes, tile) + cache), sizes


def _pool_tokens(sizes: Sizes) -> int:
    return max(sizes.busy_pages - 1, 0) * sizes.page_tokens
