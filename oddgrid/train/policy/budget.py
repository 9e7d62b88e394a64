"""How a run spends a device's memory, by `vlm.memory`: its state, its copy for sampling, and its token trees."""

import dataclasses
import functools
import math
from dataclasses import dataclass

from oddgrid.rollout.engine.sizes import USABLE, choose_shards, sharded
from oddgrid.train.settings import ModelSettings, Settings
from oddgrid.vlm import Bucket, ModelConfig
from oddgrid.vlm.lora import is_adapter
from oddgrid.vlm.memory import FLOAT32, Memory
from oddgrid.vlm.model import part_of
from oddgrid.vlm.unstacked import is_unstacked

# Of a device's memory, what a state may take and still leave room to compute.
_ROOM_FOR_STATE = 0.6


def is_trainable(name: str, config: ModelConfig, settings: ModelSettings) -> bool:
    training = settings.training(part_of(name, config))
    return training == "whole" or (training == "lora" and is_adapter(name))


@dataclass(frozen=True)
class Budget:
    """All in bytes on one device."""

    base: ModelConfig
    settings: Settings
    devices: int
    host_devices: int
    limit: int | None  # None for a CPU.
    given_strategy: str | None = None  # In place of the settings'.

    @functools.cached_property
    def memory(self) -> Memory:
        model = self.settings.model
        compute = dataclasses.replace(self.base.compute, dtype=model.dtype, remat=model.remat)
        return Memory(dataclasses.replace(self.base, lora=model.lora, compute=compute))

    @property
    def strategy(self) -> str:
        """For "auto", pmap where the state fits one device, since it communicates once an update, not once a layer."""
        if (named := self.given_strategy or self.settings.parallel.strategy) != "auto":
            return named
        return (
            "pmap" if self.devices == 1 or self._whole_state <= _ROOM_FOR_STATE * (self.limit or math.inf) else "fsdp"
        )

    @property
    def state(self) -> int:
        """The weights, their gradients, two moments and the reference."""
        return self._whole_state // self._parts

    @property
    def gradients(self) -> int:
        return FLOAT32 * self._trained // self._parts

    @property
    def sampling_shards(self) -> int:
        """Over how many of a host's devices one replica of the model lies while it samples."""
        if self.strategy == "pmap":
            return 1
        return choose_shards(
            self.memory.config, self.host_devices, self.limit and self.limit - self.state + self.gradients
        )

    @property
    def held_in_sampling(self) -> int:
        """The state without gradients, and a copy of the weights. Under pmap, only of those that need one."""
        if self.strategy == "pmap":
            copy = self.memory.itemsize * self.memory.values(lambda name: self._is_cast(name) or self.unstacks(name))
        else:
            copy = Memory(sharded(self.memory.config, self.sampling_shards)).weights
        return self.state - self.gradients + copy

    def unstacks(self, name: str) -> bool:
        """Whether a weight that needs no cast is copied all the same, for decoding, where there is room for that."""
        return is_unstacked(name) and self._has_room_to_unstack

    def in_gradient(self, prompts: int, shown: Bucket, nodes: int) -> int:
        """What a micro-batch's gradient takes beside the state. `shown` has the image tokens of later turns too."""
        decoder, is_frozen = self.base.decoder, self.settings.model.training("encoder") == "frozen"
        # FSDP gathers one weight at a time, with its gradient. The embedding is the largest.
        gathered = (self._parts > 1) * decoder.vocabulary * decoder.width * (self.memory.itemsize + FLOAT32)
        tree = self.memory.backward(shown.tokens, nodes, 0 if is_frozen else shown.image_tokens)
        # A micro-batch's own gradient is whole before it is added to the others'.
        return self.gradients + gathered + prompts * tree

    def holds(self, prompts: int, shown: Bucket, nodes: int) -> bool:
        return not self.limit or self.state + self.in_gradient(prompts, shown, nodes) <= USABLE * self.limit

    def _is_cast(self, name: str) -> bool:
        return self.memory.itemsize != FLOAT32 and is_trainable(name, self.base, self.settings.model)

    @functools.cached_property
    def _has_room_to_unstack(self) -> bool:
        """A CPU needs no room, as it has `layer_views`."""
        held = self.state - self.gradients + self.memory.weights
        return self.limit is not None and held <= _ROOM_FOR_STATE * self.limit

    @property
    def _parts(self) -> int:
        return self.devices if self.strategy == "fsdp" else 1

    @functools.cached_property
    def _trained(self) -> int:
        return self.memory.values(lambda name: is_trainable(name, self.base, self.settings.model))

    @functools.cached_property
    def _whole_state(self) -> int:
        itemsize = self.memory.itemsize
        each_trained = 4 * FLOAT32 + (itemsize if self.settings.objective.keeps_reference else 0)
        return self._trained * each_trained + (self.memory.values() - self._trained) * itemsize
