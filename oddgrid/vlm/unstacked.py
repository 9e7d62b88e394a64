"""Layers' matrices as arrays of their own, for inference. XLA copies a layer out of a stack, even by a static slice."""

import functools
import itertools
from collections.abc import Callable, Sequence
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
    return name.startswith(("decoder.layers.", "decoder.delta_layers.")) and name.endswith(".kernel")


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


class _Kind:
    """One kind of layer, whose weights are each a stack or a tuple of layers. It has three ways to apply one."""

    def __init__(self, apply: Apply[Any, Any], layers: nnx.Module) -> None:
        self._stacks, self._structure = jax.tree.flatten(layers, is_leaf=lambda node: type(node) is tuple)
        self._apply, self._traced_once, self.count = apply, jax.jit(apply), len(self._stacks[0])

    def known(self, number: int, carry: Carry) -> Carry:
        return self._traced_once(carry, self._layer_at(number), np.int32(number))

    def copied(self, number: Array, carry: Carry) -> Carry:
        if not any(isinstance(stack, tuple) for stack in self._stacks):
            return self._apply(carry, self._layer_at(number), number)
        layer = jax.lax.switch(number, [functools.partial(self._layer_at, own) for own in range(self.count)])
        return self._apply(carry, layer, number)

    def in_place(self, number: Array, carry: Carry) -> Carry:
        weights = [OneOf(x, number) if isinstance(x, tuple) else x[number] for x in self._stacks]
        return self._apply(carry, jax.tree.unflatten(self._structure, weights), number)

    def _layer_at(self, number: int | Array) -> nnx.Module:
        return jax.tree.unflatten(self._structure, [stack[number] for stack in self._stacks])


def run_layers(kinds: Sequence[tuple[Apply[Carry, Any], nnx.Module]], carry: Carry, *, unroll: bool) -> Carry:
    """As `scan_in_turn`, with no gradient.

    An accelerator's loop copies each layer's weights, which a long prompt can afford. Decoding must `unroll` it.
    A CPU branches cheaply and compiles slowly, so it always loops, and branches to each product.
    """
    *others, last = every = [_Kind(*kind) for kind in kinds]

    def unrolled(carry: Carry) -> Carry:
        for turn, kind in itertools.product(range(last.count), every):
            for number in range(turn * (run := kind.count // last.count), (turn + 1) * run):
                carry = kind.known(number, carry)
        return carry

    def looped(way: Callable[[_Kind, Array, Carry], Carry], carry: Carry) -> Carry:
        def take_turn(turn: Array, carry: Carry) -> Carry:
            for kind in others:
                run = kind.count // last.count
                carry = jax.lax.fori_loop(0, run, functools.partial(in_run, kind, turn * run), carry)
            return way(last, turn, carry)

        def in_run(kind: _Kind, first: Array, offset: Array, carry: Carry) -> Carry:
            return way(kind, first + offset, carry)

        return jax.lax.fori_loop(0, last.count, take_turn, carry)

    default = unrolled if unroll else functools.partial(looped, _Kind.copied)
    return jax.lax.platform_dependent(carry, cpu=functools.partial(looped, _Kind.in_place), default=default)
