"""Where arrays live, and how a function of one device's batch runs on all of them."""

import abc
import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from oddgrid.distributed import chips, sharding
from oddgrid.distributed.sharding import AXIS, Shard, is_shard
from oddgrid.io import terminal


class Spread(enum.Enum):
    """How an argument or a result of a program is spread over the devices."""

    SHARDED = enum.auto()  # Weights and optimiser state: sharded under FSDP, and replicated under pmap.
    WHOLE = enum.auto()  # Replicated on every device.
    BATCH = enum.auto()  # Each device has its own rows.
    PARTIAL = enum.auto()  # A sum over the devices, to which each `contribute`s, and which `total` completes.
    LOCAL = enum.auto()  # Each device has a value of its own, which only programs read: the engine's cache.


Gives = Spread | tuple[Spread, ...]


@dataclass(frozen=True)
class Program:
    run: Callable[..., Any]
    lower: Callable[..., jax.stages.Lowered]  # Also for arguments that are only shapes, on devices that are absent.

    def __call__(self, *arguments: Any) -> Any:
        return self.run(*arguments)


def title(function: Callable[..., Any]) -> str:
    """A program's name, as people are told it."""
    return function.__name__.strip("_").replace("_", " ")


def announced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Says so whenever the function is traced, which is when it is about to be compiled."""

    @functools.wraps(function, updated=())
    def announcing(*arguments: Any) -> Any:
        terminal.note_work(f"compiling {title(function)}")
        return function(*arguments)

    return announcing


def jitted(
    function: Callable[..., Any], devices: Sequence[jax.Device], *, communicates: bool, **options: Any
) -> Program:
    run = jax.jit(function, **options)
    if communicates and devices[0].platform == "cpu":  # There, a long queue of such programs can deadlock.
        return Program(lambda *arguments: jax.block_until_ready(run(*arguments)), run.lower)
    return Program(run, run.lower)


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


class Placement(abc.ABC):
    """Every array is global: on several hosts, each holds the parts that lie on its own devices."""

    def __init__(self, devices: Sequence[jax.Device] | None = None) -> None:
        """By default, this host's devices."""
        self.devices = sorted(devices or jax.local_devices(), key=lambda device: (device.process_index, device.id))
        self.own_devices = [device for device in self.devices if device.process_index == jax.process_index()]
        self._mesh = Mesh(np.array(self.devices), (AXIS,))

    def memory_limit(self) -> int | None:
        """Bytes on one device, where that is known."""
        return chips.memory(self.own_devices[0])

    def bytes_in_use(self) -> int:
        """On the fullest of this host's devices. 0 where they do not tell."""
        return max((device.memory_stats() or {}).get("bytes_in_use", 0) for device in self.own_devices)

    @abc.abstractmethod
    def _spec(self, spread: Spread, path: jax.tree_util.KeyPath, shape: Sequence[int]) -> PartitionSpec: ...

    @abc.abstractmethod
    def describe(self) -> str: ...

    @abc.abstractmethod
    def split(self, batch: PyTree) -> PyTree:
        """Deals this host's rows out, as a `BATCH` value."""

    @abc.abstractmethod
    def program(
        self, function: Callable[..., Any], takes: Sequence[Spread], gives: Gives, donate: Sequence[int] = ()
    ) -> Program:
        """Compiles `function`, whose arguments and results are spread as given."""

    def shardings(self, tree: PyTree, spread: Spread = Spread.SHARDED) -> PyTree:
        return jax.tree.map_with_path(
            lambda path, x: NamedSharding(self._mesh, self._spec(spread, path, x.shape)), tree
        )

    def shapes(self, tree: PyTree, spread: Spread = Spread.SHARDED) -> PyTree:
        """What the value would be like if it were placed, with nothing allocated."""
        return jax.tree.map(
            lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), tree, self.shardings(tree, spread)
        )

    def put(self, tree: PyTree) -> PyTree:
        """Places host arrays as a `SHARDED` value. Each device is sent its own part only."""
        return jax.tree.map(
            lambda x, where: jax.make_array_from_callback(x.shape, where, x.__getitem__), tree, self.shardings(tree)
        )

    def wait(self, tree: PyTree) -> None:
        jax.block_until_ready(tree)

    def fetch(self, tree: PyTree) -> PyTree:
        """A value that lies on this host's devices, as NumPy arrays."""
        return jax.device_get(tree)

    def whole(self, x: jax.Array) -> jax.Array:
        """All of a `SHARDED` array, on each of this host's devices. Every host must ask for it."""
        if not x.is_fully_replicated:
            x = jax.jit(_identity, out_shardings=NamedSharding(self._mesh, PartitionSpec()))(x)
        return _rewrap(x, x.shape, NamedSharding(self._mesh.local_mesh, PartitionSpec()))

    def adopt(self, tree: PyTree, owner: "Placement") -> PyTree:
        """Brings a value that lies on all hosts' devices to these, which are one host's, an array at a time."""
        return jax.tree.map(lambda x, where: jax.device_put(owner.whole(x), where), tree, self.shardings(tree))


class Strategy(Placement):
    """A placement for training, which may span hosts."""

    strategy: str

    def describe(self) -> str:
        hosts = self.host[1]
        spread = f" on {hosts} hosts" if hosts > 1 else ""
        return f"{self.strategy} over {len(self.devices)} x {self.devices[0].device_kind}{spread}"

    @abc.abstractmethod
    def contribute(self, terms: PyTree) -> PyTree:
        """Inside a program, one device's terms in the form in which they add to a `PARTIAL` value."""

    @abc.abstractmethod
    def total(self, partial: PyTree) -> PyTree:
        """Inside a program, the sum that a `PARTIAL` value stands for."""

    @property
    def host(self) -> tuple[int, int]:
        """This host's index, and the count of hosts."""
        each = len(self.own_devices)
        return self.devices.index(self.own_devices[0]) // each, len(self.devices) // each

    def split(self, batch: PyTree) -> PyTree:
        stacked = jax.tree.map(
            lambda x: x.reshape(len(self.own_devices), len(x) // len(self.own_devices), *x.shape[1:]), batch
        )
        local = jax.device_put(stacked, NamedSharding(self._mesh.local_mesh, PartitionSpec(AXIS)))
        return self._as_global(local, Spread.BATCH)

    def _as_global(self, local: PyTree, spread: Spread) -> PyTree:
        """Renames arrays over this host's devices as parts of arrays over all. Nothing is copied."""
        if len(self.own_devices) == len(self.devices):
            return local
        mapped = spread in (Spread.BATCH, Spread.PARTIAL)
        where = NamedSharding(self._mesh, PartitionSpec(AXIS) if mapped else PartitionSpec())
        return jax.tree.map(
            lambda x: _rewrap(x, (len(self.devices), *x.shape[1:]) if mapped else x.shape, where), local
        )


class DataParallel(Strategy):
    """`jax.pmap`: every device holds all the weights and takes its share of each batch."""

    strategy = "pmap"

    def _spec(self, spread: Spread, path: jax.tree_util.KeyPath, shape: Sequence[int]) -> PartitionSpec:
        return PartitionSpec() if _mapped_axis(spread) is None else PartitionSpec(AXIS)

    def contribute(self, terms: PyTree) -> PyTree:
        return terms

    def total(self, partial: PyTree) -> PyTree:
        return jax.lax.psum(partial, AXIS) if len(self.devices) > 1 else partial  # XLA would copy it.

    def program(
        self, function: Callable[..., Any], takes: Sequence[Spread], gives: Gives, donate: Sequence[int] = ()
    ) -> Program:
        mapped = jax.pmap(
            functools.wraps(function, updated=())(lambda _, *arguments: announced(function)(*arguments)),
            AXIS,
            in_axes=(0, *map(_mapped_axis, takes)),
            out_axes=jax.tree.map(_mapped_axis, gives),
            devices=self.devices,
            axis_size=len(self.devices),
            donate_argnums=[index + 1 for index in donate],
        )
        # pmap counts its devices from a mapped argument, which a function of weights alone lacks.
        ranks = np.arange(len(self.own_devices), dtype=np.int32)

        def run(*arguments: Any) -> Any:
            return jax.tree.map(
                lambda spread, result: self._as_global(result, spread), gives, mapped(ranks, *arguments)
            )

        return Program(run, functools.partial(mapped.lower, np.arange(len(self.devices), dtype=np.int32)))


class FullySharded(Strategy):
    """FSDP: every device holds a part of each large weight, and gathers a layer's when it comes to that layer."""

    strategy = "fsdp"

    def _spec(self, spread: Spread, path: jax.tree_util.KeyPath, shape: Sequence[int]) -> PartitionSpec:
        if spread in (Spread.WHOLE, Spread.BATCH):
            return PartitionSpec(AXIS) if spread is Spread.BATCH else PartitionSpec()
        return sharding.spec(sharding.cut_axis(path, shape, len(self.devices)), len(shape))

    def contribute(self, terms: PyTree) -> PyTree:
        # The gradient of a shard has been summed over the devices on its way back through the gather.
        return jax.tree.map(lambda x: x if is_shard(x) else jax.lax.psum(x, AXIS), terms, is_leaf=is_shard)

    def total(self, partial: PyTree) -> PyTree:
        return partial

    def program(
        self, function: Callable[..., Any], takes: Sequence[Spread], gives: Gives, donate: Sequence[int] = ()
    ) -> Program:
        @announced
        @functools.wraps(function, updated=())
        def placed(*arguments: Any) -> Any:
            # With no batch there is no choice for the compiler to get wrong, so it partitions such programs itself.
            results = (
                self._by_device(function, takes, gives, arguments) if Spread.BATCH in takes else function(*arguments)
            )
            shardings = jax.tree.map(lambda spread, result: self.shardings(result, spread), gives, results)
            return jax.lax.with_sharding_constraint(results, shardings)

        # Arguments tell it its devices. But JAX 0.11's compiler can crash on an unused input of `shard_map`.
        options = {"donate_argnums": donate, "keep_unused": Spread.BATCH not in takes}
        return jitted(placed, self.devices, communicates=True, **options)

    def _by_device(
        self, function: Callable[..., Any], takes: Sequence[Spread], gives: Gives, arguments: Sequence[Any]
    ) -> Any:
        """Runs `function` on each device's rows and `Shard`s. It gives a batch, or the `PARTIAL` that it took."""

        def mark(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array | Shard:
            axis = sharding.cut_axis(path, x.shape, len(self.devices))
            return x if axis is None else Shard(x, axis)

        def spec(x: jax.Array | Shard) -> PartitionSpec:
            return sharding.spec(x.axis, x.part.ndim) if isinstance(x, Shard) else PartitionSpec()

        def on_device(*arguments: Any) -> Any:
            rows = (
                jax.tree.map(lambda x: x[0], a) if k is Spread.BATCH else a
                for k, a in zip(takes, arguments, strict=True)
            )
            result = function(*rows)
            return jax.tree.map(lambda x: x[None], result) if gives is Spread.BATCH else result

        marked = [
            jax.tree.map_with_path(mark, argument) if spread in (Spread.SHARDED, Spread.PARTIAL) else argument
            for spread, argument in zip(takes, arguments, strict=True)
        ]
        in_specs = tuple(
            PartitionSpec(AXIS) if spread is Spread.BATCH else jax.tree.map(spec, argument, is_leaf=is_shard)
            for spread, argument in zip(takes, marked, strict=True)
        )
        out_specs = PartitionSpec(AXIS) if gives is Spread.BATCH else in_specs[takes.index(Spread.PARTIAL)]
        results = jax.shard_map(on_device, mesh=self._mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(
            *marked
        )
        return jax.tree.map(lambda x: x.part if is_shard(x) else x, results, is_leaf=is_shard)


STRATEGIES: dict[str, type[Strategy]] = {"pmap": DataParallel, "fsdp": FullySharded}


def _mapped_axis(spread: Spread) -> int | None:
    return 0 if spread in (Spread.BATCH, Spread.PARTIAL) else None


def _identity(x: jax.Array) -> jax.Array:
    return x


def _rewrap(x: jax.Array, shape: Sequence[int], where: NamedSharding) -> jax.Array:
    return jax.make_array_from_single_device_arrays(tuple(shape), where, [shard.data for shard in x.addressable_shards])
