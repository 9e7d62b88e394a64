"""The placement for inference: replicas of the model, each on one device or sharded over a few."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from oddgrid.distributed import sharding
from oddgrid.distributed.placement import Gives, Placement, Program, Spread, announced, jitted
from oddgrid.distributed.sharding import AXIS, SHARDS

_GPU_OPTIONS = {
    # XLA would join the matrices that share an input, which copies them at every token.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # It counts the donated cache twice, finds the device full, and computes things again to no gain.
    "xla_disable_hlo_passes": "rematerialization",
}


class Replicas(Placement):
    """One host's devices. A replica's `shards` each hold some of the decoder's heads and MLP columns.

    A `BATCH` value has an axis of replicas first, and may be given to a program as NumPy arrays.
    """

    def __init__(self, devices: Sequence[jax.Device] | None = None, shards: int = 1) -> None:
        super().__init__(devices)
        self.shards = shards
        self._mesh = Mesh(np.array(self.devices).reshape(-1, shards), (AXIS, SHARDS))

    @property
    def replicas(self) -> int:
        return len(self.devices) // self.shards

    def describe(self) -> str:
        each = f", each sharded over {self.shards}" if self.shards > 1 else ""
        return f"{self.replicas} replica(s) on {len(self.devices)} x {self.devices[0].device_kind}{each}"

    def split(self, batch: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.reshape(self.replicas, len(x) // self.replicas, *x.shape[1:]), batch)

    def join(self, batch: PyTree) -> PyTree:
        return jax.tree.map(np.concatenate, self.fetch(batch))

    def program(
        self, function: Callable[..., Any], takes: Sequence[Spread], gives: Gives, donate: Sequence[int] = ()
    ) -> Program:
        def on_device(*arguments: Any) -> Any:
            own = jax.tree.map(functools.partial(_if_batch, lambda x: x[0]), tuple(takes), arguments)
            return jax.tree.map(functools.partial(_if_batch, lambda x: x[None]), gives, announced(function)(*own))

        @functools.wraps(function, updated=())
        def placed(*arguments: Any) -> Any:
            where = jax.tree.map(lambda spread, value: self.shardings(value, spread), tuple(takes), arguments)
            in_specs, out_specs = jax.tree.map(lambda one: one.spec, where), jax.tree.map(_SPECS.__getitem__, gives)
            return jax.shard_map(on_device, mesh=self._mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(
                *arguments
            )

        given = tuple(None if one is Spread.SHARDED else self._on_mesh(one) for one in takes)
        options = {"in_shardings": given, "out_shardings": jax.tree.map(self._on_mesh, gives), "donate_argnums": donate}
        compiler_options = _GPU_OPTIONS if self.devices[0].platform == "gpu" else None
        program = jitted(
            placed, self.devices, communicates=self.shards > 1, compiler_options=compiler_options, **options
        )

        # Among several hosts, JAX divides no NumPy argument by itself, even over one host's devices.
        def divided(spread: Spread, value: PyTree) -> PyTree:
            return jax.device_put(value, self._on_mesh(spread)) if spread is Spread.BATCH else value

        return Program(lambda *arguments: program(*map(divided, takes, arguments)), program.lower)

    def _on_mesh(self, spread: Spread) -> NamedSharding:
        return NamedSharding(self._mesh, _SPECS[spread])

    def _spec(self, spread: Spread, path: jax.tree_util.KeyPath, shape: Sequence[int]) -> PartitionSpec:
        if spread is not Spread.SHARDED:
            return _SPECS[spread]
        name = jax.tree_util.keystr(path[:1], simple=True)
        return sharding.spec(sharding.inference_axis(name, shape, self.shards), len(shape), SHARDS)


_SPECS = {
    Spread.WHOLE: PartitionSpec(),
    Spread.BATCH: PartitionSpec(AXIS),
    Spread.LOCAL: PartitionSpec((AXIS, SHARDS)),
}


def _if_batch(change: Callable[[jax.Array], jax.Array], spread: Spread, value: PyTree) -> PyTree:
    return jax.tree.map(change, value) if spread is Spread.BATCH else value
