"""How weights are cut for FSDP and for inference, and how under FSDP a device's part stands in for the whole."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

AXIS = "devices"  # Along which a batch is divided.
SHARDS = "shards"  # Along which the decoder is divided, for inference.

# By the last word of a weight's name, the axes that may be cut, best first. They count from the end, so they hold
# for one layer as for the stack. Other weights are small, and stay whole. The optimiser's state goes by the same names.
RULES = {
    "kernel": (-2, -1),
    "lora_a": (-2,),
    "lora_b": (-1,),
    "embedding": (-1,),
    "head": (-1,),
}
# A layer's first matrices are cut by outputs and its last by inputs, so that the shards add up only their results.
_INFERENCE_RULES = {
    r"decoder\.(delta_)?layers\.(q|k|v|gate|up)\.(kernel|bias|lora_b)": -1,
    r"decoder\.(delta_)?layers\.(out|down)\.(kernel|lora_a)": -2,
    r"decoder\.(embedding|head)": -2,
}


def cut_axis(path: jax.tree_util.KeyPath, shape: Sequence[int], devices: int) -> int | None:
    """The first axis of the weight's rule that the devices divide."""
    name = jax.tree_util.keystr(path[-1:], simple=True).rpartition(".")[2]
    return next((axis for axis in RULES.get(name, ()) if shape[axis] % devices == 0), None)


def inference_axis(name: str, shape: Sequence[int], shards: int) -> int | None:
    """The axis of a weight that is cut among the shards. The vision tower, DeltaNet and norms stay whole."""
    axis = next((axis for pattern, axis in _INFERENCE_RULES.items() if re.fullmatch(pattern, name)), None)
    return axis if axis and shards > 1 and shape[axis] % shards == 0 else None


def spec(axis: int | None, rank: int, along: str = AXIS) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * (rank + axis), along)


@struct.dataclass
class Shard:
    """One device's part of a weight.

    The layers only cast a weight or look up its rows, so that is where the devices communicate: a layer at a time,
    in the compute dtype, and without the layers knowing.
    """

    part: Array
    axis: int = struct.field(pytree_node=False)

    def astype(self, dtype: Any) -> Array:
        """The whole weight."""
        return _gather(self.part, self.part.ndim + self.axis, self.part.dtype, jnp.dtype(dtype))

    def __getitem__(self, rows: Int[Array, "*batch"]) -> Array:
        """Whole rows of a table that is cut by columns. Only those rows travel."""
        everyones = self.part[jax.lax.all_gather(rows, AXIS)]
        return jax.lax.all_to_all(everyones, AXIS, 0, everyones.ndim - 1, tiled=True)[0]


def is_shard(node: object) -> bool:
    return isinstance(node, Shard)


def gathered(weight: Any, dtype: Any) -> Array:
    """A whole weight for several uses. It travels in `dtype`, and its uses' gradients add up in its own."""
    return weight.astype(dtype).astype(weight.part.dtype) if is_shard(weight) else weight


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _gather(part: Array, axis: int, stored: Any, dtype: Any) -> Array:
    return jax.lax.all_gather(part.astype(dtype), AXIS, axis=axis, tiled=True)


def _scatter(axis: int, stored: Any, dtype: Any, _: None, gradient: Array) -> tuple[Array]:
    """Sums in the master's dtype. The transpose of the gather would round each partial sum to bfloat16."""
    return (jax.lax.psum_scatter(gradient.astype(stored), AXIS, scatter_dimension=axis, tiled=True),)


_gather.defvjp(lambda *arguments: (_gather(*arguments), None), _scatter)
