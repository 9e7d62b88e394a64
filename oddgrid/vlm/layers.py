"""Building blocks of the decoder and the vision towers.

A module is built from shapes alone, and allocates nothing until `VLM.with_weights` fills it. `stack` adds
leading axes to every weight, so that one module holds all the layers that `scan_layers` runs through.
Weights are cast to their input's dtype where they are used, which is what keeps float32 masters under
bfloat16 compute.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from oddgrid.vlm.config import Lora
from oddgrid.vlm.products import matmul
from oddgrid.vlm.unstacked import Apply, OneOf

Stack = tuple[int, ...]
Carry = TypeVar("Carry")
Layer = TypeVar("Layer", bound=nnx.Module)


def weight(*shape: int) -> nnx.Param:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


def cast(param: nnx.Param, like: Array) -> Array:
    return param.get_value().astype(like.dtype)


def kept(x: Array) -> Array:
    """Marks a result that is costly to make again. Cheap ones are never kept for the backward pass."""
    return checkpoint_name(x, "kept")


class Linear(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, stack: Stack = (), *, bias: bool = False, lora: Lora | None = None
    ) -> None:
        self.kernel = weight(*stack, inputs, outputs)
        self.bias = weight(*stack, outputs) if bias else None
        self.lora_a = weight(*stack, inputs, lora.rank) if lora else None
        self.lora_b = weight(*stack, lora.rank, outputs) if lora else None
        self.lora_scale = lora.alpha / lora.rank if lora else 0.0

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        def times(kernel: Array) -> Array:
            return matmul(x, kernel.astype(x.dtype))

        kernel = self.kernel.get_value()
        y = kernel.apply(times) if isinstance(kernel, OneOf) else times(kernel)
        if self.lora_a is not None and self.lora_b is not None:
            y += matmul(matmul(x, cast(self.lora_a, x)) * self.lora_scale, cast(self.lora_b, x))
        return kept(y if self.bias is None else y + cast(self.bias, x))


class RMSNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float, stack: Stack = (), *, adds_one: bool = False) -> None:
        self.scale = weight(*stack, width)
        self.epsilon, self.adds_one = epsilon, adds_one

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        normalised = _normalise(x.astype(jnp.float32), self.epsilon)
        if self.adds_one:  # In bfloat16, the sum would lose most of a small weight.
            return (normalised * (1 + cast(self.scale, x).astype(jnp.float32))).astype(x.dtype)
        return normalised.astype(x.dtype) * cast(self.scale, x)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float, stack: Stack = ()) -> None:
        self.scale = weight(*stack, width)
        self.bias = weight(*stack, width)
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        centred = x - x.mean(axis=-1, keepdims=True, dtype=jnp.float32)
        return _normalise(centred, self.epsilon).astype(x.dtype) * cast(self.scale, x) + cast(self.bias, x)


def _normalise(x: Array, epsilon: float) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + epsilon)


Rotation = tuple[Float[Array, "batch length 1 half"], Float[Array, "batch length 1 half"]]


def rotation(angles: Float[Array, "batch length half"]) -> Rotation:
    return jnp.cos(angles)[:, :, None], jnp.sin(angles)[:, :, None]


def rotate(x: Float[Array, "batch length heads width"], by: Rotation) -> Float[Array, "batch length heads width"]:
    """Rotary position embedding. It pairs the first channels with the next as many, and leaves any others."""
    cos, sin = by
    first, second, rest = jnp.split(x.astype(jnp.float32), [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)


def scan_layers(
    apply: Apply[Carry, Layer], carry: Carry, layers: Layer, *, remat: bool, first: Array | int = 0
) -> Carry:
    """Runs `apply(carry, layer, index)` through a stacked module, compiling the layer once.

    Each layer's input is saved for the backward pass. Without `remat`, so are the results marked by `kept`.
    """

    def body(carry: Carry, layer_and_index: tuple[Layer, Array]) -> tuple[Carry, None]:
        return apply(carry, *layer_and_index), None

    indices = first + jnp.arange(jax.tree.leaves(layers)[0].shape[0])
    policy = None if remat else jax.checkpoint_policies.save_only_these_names("kept")
    return jax.lax.scan(jax.checkpoint(body, prevent_cse=False, policy=policy), carry, (layers, indices))[0]


def scan_in_turn(kinds: Sequence[tuple[Apply[Carry, Any], nnx.Module]], carry: Carry, *, remat: bool) -> Carry:
    """As `scan_layers`, for kinds of layer that take turns: a run of each, and then one of the last, over and over."""
    if len(kinds) == 1:
        return scan_layers(kinds[0][0], carry, kinds[0][1], remat=remat)
    applies, stacks = zip(*kinds, strict=True)
    turns = len(jax.tree.leaves(stacks[-1])[0])

    def turn(carry: Carry, runs_and_number: tuple[Sequence[nnx.Module], Array]) -> tuple[Carry, None]:
        runs, number = runs_and_number
        for apply, run in zip(applies, runs, strict=True):
            carry = scan_layers(apply, carry, run, remat=remat, first=number * len(jax.tree.leaves(run)[0]))
        return carry, None

    by_turn = jax.tree.map(lambda stack: stack.reshape(turns, -1, *stack.shape[1:]), stacks)
    return jax.lax.scan(turn, carry, (by_turn, jnp.arange(turns)))[0]
