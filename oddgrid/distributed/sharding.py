"""How weights are cut for FSDP, and how a device's part stands in for the whole inside a program."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Int, PyTree

AXIS = "devices"

# By the last word of a weight's name, the axes that may be cut, best first. They count from the end, so they hold
# for one layer as for the stack. Other weights are small, and stay whole. The optimiser's state goes by the same names.
RULES = {
    "kernel": (-2, -1),
    "lora_a": (-2,),
    "lora_b": (-1,),
    "embedding": (-1,),
    "head": (-1,),
}


def cut_axis(path: jax.tree_util.KeyPath, shape: Sequence[int], devices: int) -> int | None:
    """The first axis of the weight's rule that the devices divide."""
    name = jax.tree_util.keystr(path[-1:], simple=True).rpartition(".")[2]
    return next((axis for axis in RULES.get(name, ()) if shape[axis] % devices == 0), None)


def spec(axis: int | None, rank: int) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * (rank + axis), AXIS)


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


def any_in_lockstep(flag: Bool[Array, ""], weights: PyTree) -> Bool[Array, ""]:
    """A loop's condition. If the loop gathers weights, every device must go round it as often as the slowest."""
    if not any(map(is_shard, jax.tree.leaves(weights, is_shard))):
        return flag
    return jax.lax.pmax(flag.astype(jnp.int32), AXIS) > 0


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _gather(part: Array, axis: int, stored: Any, dtype: Any) -> Array:
    return jax.lax.all_gather(part.astype(dtype), AXIS, axis=axis, tiled=True)


def _scatter(axis: int, stored: Any, dtype: Any, _: None, gradient: Array) -> tuple[Array]:
    """Sums in the master's dtype. The transpose of the gather would round each partial sum to bfloat16."""
    return (jax.lax.psum_scatter(gradient.astype(stored), AXIS, scatter_dimension=axis, tiled=True),)


_gather.defvjp(lambda *arguments: (_gather(*arguments), None), _scatter)
