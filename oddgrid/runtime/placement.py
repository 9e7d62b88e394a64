"""Where arrays live and how a function of one device's batch runs on all of them."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

_AXIS = "devices"


class Kind(enum.Enum):
    """How an argument or a result of a program is spread over the devices."""

    SHARED = enum.auto()  # One value for all: weights, optimiser state, scalars.
    BATCH = enum.auto()  # Each device has its own rows.
    PARTIAL = enum.auto()  # Each device has one term of a sum, which `total` completes.


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


class DataParallel:
    """`jax.pmap`: every device holds all the weights and takes its share of each batch."""

    def __init__(self, devices: Sequence[jax.Device] | None = None) -> None:
        self.devices = list(devices or jax.local_devices())
        self._mesh = Mesh(np.array(self.devices), (_AXIS,))

    def describe(self) -> str:
        return f"pmap over {len(self.devices)} x {self.devices[0].device_kind}"

    def memory_limit(self) -> int | None:
        """Bytes on one device, where the backend says."""
        return (self.devices[0].memory_stats() or {}).get("bytes_limit")

    def put(self, tree: PyTree) -> PyTree:
        """Places a `SHARED` value."""
        return jax.device_put(tree, NamedSharding(self._mesh, PartitionSpec()))

    def split(self, batch: PyTree) -> PyTree:
        """Deals the rows of host arrays out to the devices, as a `BATCH` value."""
        stacked = jax.tree.map(lambda x: x.reshape(len(self.devices), -1, *x.shape[1:]), batch)
        return jax.device_put(stacked, NamedSharding(self._mesh, PartitionSpec(_AXIS)))

    def join(self, batch: PyTree) -> PyTree:
        """The inverse of `split`."""
        return jax.tree.map(np.concatenate, jax.device_get(batch))

    def total(self, partial: PyTree) -> PyTree:
        """Inside a program, the sum of a `PARTIAL` value over the devices."""
        return jax.lax.psum(partial, _AXIS)

    def program(
        self,
        function: Callable[..., Any],
        takes: Sequence[Kind],
        gives: Kind | tuple[Kind, ...],
        donate: Sequence[int] = (),
    ) -> Callable[..., Any]:
        """Compiles `function`, whose arguments and results are of the given kinds."""

        def axis(kind: Kind) -> int | None:
            return None if kind is Kind.SHARED else 0

        # pmap counts its devices from a mapped argument, which a function of weights alone lacks.
        ranks = self.split(np.arange(len(self.devices)))

        mapped = jax.pmap(
            lambda _, *args: function(*args),
            _AXIS,
            in_axes=(0, *map(axis, takes)),
            out_axes=axis(gives) if isinstance(gives, Kind) else tuple(map(axis, gives)),
            devices=self.devices,
            donate_argnums=[index + 1 for index in donate],
        )
        return lambda *args: mapped(ranks, *args)
