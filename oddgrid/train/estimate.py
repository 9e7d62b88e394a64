"""What a run needs of a device's memory, reckoned from the model's shapes. Nothing is traced or compiled."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oddgrid.distributed.chips import Machine
from oddgrid.distributed.placement import choose_strategy
from oddgrid.io import terminal
from oddgrid.io.errors import require
from oddgrid.train.env import most_turns
from oddgrid.train.methods import METHODS
from oddgrid.train.policy import has_room_for_a_copy, is_trainable, state_bytes
from oddgrid.train.run import batch_splits
from oddgrid.train.settings import TINY, Settings
from oddgrid.train.stand_ins import LEGAL_REPLIES, LEGAL_REPLY_TOKENS, prompt_sizes
from oddgrid.vlm import VLM, ModelConfig
from oddgrid.vlm.catalogue import known_config
from oddgrid.vlm.pretrained import peek_config
from oddgrid.vlm.scoring import LOGIT_BLOCK

_FLOAT32 = 4
_HOST_DEVICES = 4  # The fewest that a host of several is taken to have.
_LOGIT_COPIES = 4  # Logits, log-probabilities, probabilities and their gradient.
_SURELY_FITS = 0.85  # Of the memory. Closer to the limit than this, only the compiler can tell.


class Footprint(NamedTuple):
    """Bytes on one device, in one phase."""

    held: float  # Weights, the optimiser's state and gradients.
    working: float  # Caches, activations and other temporaries.


@dataclass(frozen=True)
class Estimate:
    title: str
    limit: int
    phases: dict[str, Footprint]

    @property
    def peak(self) -> float:
        return max(map(sum, self.phases.values()))

    def table(self) -> terminal.Table:
        rows = [[name, *(f"{size / 1e9:.1f}" for size in (*need, sum(need)))] for name, need in self.phases.items()]
        share = self.peak / self.limit
        verdict = "should fit" if share <= _SURELY_FITS else "may just fit" if share <= 1 else "should not fit"
        notes = [
            f"The run may use {self.limit / 1e9:.1f} GB of each device, so this config {verdict}.",
            "Held is the weights, the optimiser's state and the gradients. Working is the caches and activations.",
            "This is an estimate from shapes, for the largest prompts and the longest replies.",
            "It assumes flash attention. Plain attention, which a GPU uses in float32, needs more.",
        ]
        return terminal.Table(self.title, ["phase", "held (GB)", "working", "per device"], rows, notes)


def planned_config(settings: Settings) -> ModelConfig:
    """The model's shapes as the run would have them. For the Qwen3-VL checkpoints this needs no network."""
    model = settings.model
    require(model.name != TINY, "--plan is for a pretrained model. Name the paper preset, or --config.model.name.")
    config = known_config(model.name) or peek_config(model.name)
    vision = dataclasses.replace(config.vision, tile=config.vision.tile and (model.image_side or config.vision.tile))
    return dataclasses.replace(config, vision=vision, lora=model.lora)


def estimate(settings: Settings, machine: Machine) -> Estimate:
    config, grpo, parallel = planned_config(settings), settings.grpo, settings.parallel
    strategy = choose_strategy(parallel.strategy, state_bytes(config, settings), machine.devices, machine.memory)
    warmup, main = batch_splits(settings, machine.devices)
    shapes, shards = _Shapes(config, settings), machine.devices if strategy == "fsdp" else 1
    gradients = _FLOAT32 * shapes.trained / shards
    resting = state_bytes(config, settings) / shards - gradients

    if strategy == "pmap":
        copy: float = shapes.itemsize * shapes.trained * (shapes.itemsize != _FLOAT32)
    else:
        is_whole = has_room_for_a_copy(config, settings, machine.devices, machine.memory)
        copy = shapes.itemsize * shapes.weights / (1 if is_whole else min(_HOST_DEVICES, machine.devices))

    # FSDP gathers one weight at a time, with its gradient. The embedding is the largest.
    gathered = (shards > 1) * config.decoder.vocabulary * config.decoder.width * (shapes.itemsize + _FLOAT32)

    def gradient(prompts: int, replies: int, tokens: int) -> Footprint:
        # A micro-batch's own gradient is whole before it is added to the others'.
        return Footprint(resting + gradients, gradients + gathered + prompts * shapes.backward(replies, tokens))

    phases, name = {}, settings.objective.name
    if settings.warmup.steps:
        phases["warm-up"] = gradient(warmup.micro_batch, 1, grpo.max_reply_tokens)
    if METHODS[name].samples:
        prompts = min(max(parallel.sample_batch, parallel.micro_batch), grpo.prompts // machine.devices)
        phases["sampling"] = Footprint(resting + copy, prompts * shapes.decoding(grpo.replies))
    replies = {"exact": (LEGAL_REPLIES, LEGAL_REPLY_TOKENS), "sft": (1, grpo.max_reply_tokens)}
    phases["gradient"] = gradient(main.micro_batch, *replies.get(name, (grpo.replies, grpo.max_reply_tokens)))
    phases["validation"] = Footprint(resting + copy, parallel.validation_batch * shapes.decoding(1))
    return Estimate(f"{settings.model.name} on {machine.name}, by {strategy}", machine.memory, phases)


class _Shapes:
    """The methods give bytes for one prompt of the largest size. Each later turn adds as much again."""

    def __init__(self, config: ModelConfig, settings: Settings) -> None:
        sizes = {name: weight.size for name, weight in VLM(config).weights().items()}
        self.weights = sum(sizes.values())
        self.trained = sum(size for name, size in sizes.items() if is_trainable(name, config, settings.model))
        self.itemsize = np.dtype(settings.model.dtype).itemsize
        self._decoder, self._vision, self._settings = config.decoder, config.vision, settings
        self._prompt, self._turns = prompt_sizes(config, settings)[1], most_turns(settings.task)
        self._patches = self._prompt.image_tokens * config.vision.merge**2

    def decoding(self, replies: int) -> float:
        per_token, longest = self._decoder.cached_values, self._settings.grpo.max_reply_tokens
        prompt = self._turns * self._prompt.tokens + (self._turns - 1) * longest
        prefill = max(prompt * self._in_decoder_layer(), self._patches * self._in_vision_layer())
        # The replies' cache is copied when it grows.
        return self.itemsize * (prompt * per_token + max(prefill, 2 * replies * longest * per_token))

    def backward(self, replies: int, tokens: int) -> float:
        decoder, vision, model = self._decoder, self._vision, self._settings.model
        images = 1 + replies * (self._turns - 1)
        row = images * self._prompt.tokens + replies * self._turns * tokens
        patches = images * self._patches * (model.training("encoder") != "frozen")

        def saved(width: int, in_layer: int) -> int:
            return width if model.remat else width + in_layer

        values = row * decoder.layers * saved(decoder.width, self._in_decoder_layer())
        values += patches * vision.layers * saved(vision.width, self._in_vision_layer())
        # A layer's values and their gradients, with the float32 copies that norms and activations make.
        layer = 4 * self.itemsize * max(row * self._in_decoder_layer(), patches * self._in_vision_layer())
        logits = _LOGIT_COPIES * _FLOAT32 * min(replies * self._turns * tokens, LOGIT_BLOCK) * decoder.vocabulary
        return self.itemsize * values + max(layer, logits)

    def _in_decoder_layer(self) -> int:
        """The outputs of a layer's attention and matrices, for one token."""
        decoder = self._decoder
        return 2 * (decoder.head_width * (decoder.heads + decoder.key_heads) + decoder.mlp_width + decoder.width)

    def _in_vision_layer(self) -> int:
        return 6 * self._vision.width + self._vision.mlp_width
