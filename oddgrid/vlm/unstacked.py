"""Layers' matrices as arrays of their own, for inference. XLA copies a layer out of a stack, even by a static slice."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

Carry = TypeVar("Carry")
Layer = TypeVar("Layer", bound=nnx.Module)
Apply = Callable[[Carry, Layer, Int[Array, ""]], Carry]


def is_unstacked(name: str) -> bool:
    """Whether the engine wants this weight as a tuple of layers."""
    return name.startswith("decoder.layers.") and name.endswith(".kernel")


def for_inference(name: str, weight: Any, dtype: str) -> Any:
    return tuple(layer.astype(dtype) for layer in weight) if is_unstacked(name) else weight.astype(dtype)


def layer_views(stack: Any) -> Any:
    """On a CPU, a stack as a tuple of layers that share its memory. No other device has such views."""
    if not isinstance(stack, jax.Array) or [device.platform for device in stack.devices()] != ["cpu"]:
        return stack
    return tuple(jax.device_put(list(np.asarray(stack)), stack.sharding, may_alias=True))


@dataclass(frozen=True)
class OneOf:
    """One of several arrays, which is read where it lies."""

    arrays: tuple[Array, ...]
    number: Int[Array, ""]

    def apply(self, function: Callable[[Array], Array]) -> Array:
        return jax.lax.switch(self.number, [functools.partial(function, array) for array in self.arrays])


def run_layers(apply: Apply[Carry, Layer], carry: Carry, layers: Layer, *, unroll: bool) -> Carry:
    """As `scan_layers`, with no gradient, for a module whose weights are each a stack or a tuple of layers.

    An accelerator's loop copies each layer's weights, which a long prompt can afford. Decoding must `unroll` it.
    A CPU branches cheaply and compiles slowly, so it always loops, and branches to each product.
    """
    stacks, structure = jax.tree.flatten(layers, is_leaf=lambda node: type(node) is tuple)
    count = len(stacks[0])

    def layer_at(number: int | Array) -> Layer:
        return jax.tree.unflatten(structure, [stack[number] for stack in stacks])

    def unrolled(carry: Carry) -> Carry:
        traced_once = jax.jit(apply)
        for number in range(count):
            carry = traced_once(carry, layer_at(number), np.int32(number))
        return carry

    def copied(number: Array) -> Layer:
        if any(isinstance(stack, tuple) for stack in stacks):
            return jax.lax.switch(number, [functools.partial(layer_at, own) for own in range(count)])
        return layer_at(number)

    def in_place(number: Array) -> Layer:
        return jax.tree.unflatten(structure, [OneOf(x, number) if isinstance(x, tuple) else x[number] for x in stacks])

    def looped(layer: Callable[[Array], Layer], carry: Carry) -> Carry:
        return jax.lax.fori_loop(0, count, lambda number, carry: apply(carry, layer(number), number), carry)

    default = unrolled if unroll else functools.partial(looped, copied)
    return jax.lax.platform_dependent(carry, cpu=functools.partial(looped, in_place), default=default)
