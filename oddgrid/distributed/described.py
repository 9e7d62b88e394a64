"""Placements on devices that are only described. Code runs on them as usual, but programs are lowered and not run."""

import collections
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from oddgrid.distributed.inference import Replicas
from oddgrid.distributed.placement import DataParallel, FullySharded, Gives, Placement, Program, Spread, Strategy, title

_LARGE = 2**20


class Launch(NamedTuple):
    lowered: jax.stages.Lowered
    held: int  # Bytes that are alive on a device when it starts, its arguments included.
    size: int  # The bytes of its results and of the arguments that come from the host, which tell its variants apart.
    arguments: Any  # Their shapes.


class _Absent(jax.ShapeDtypeStruct):
    """Stands for an array. Unlike its base class, it can be weakly referenced."""


@dataclass
class Ledger:
    """What the code holds on each device, and for each program's name, its largest launch."""

    launches: dict[str, Launch] = field(default_factory=dict)
    variants: collections.Counter[str] = field(default_factory=collections.Counter)  # How many shapes each had.
    _alive: weakref.WeakValueDictionary[int, _Absent] = field(default_factory=weakref.WeakValueDictionary)

    @property
    def held(self) -> int:
        return _bytes(list(self._alive.values()))

    def allocate(self, shapes: PyTree) -> PyTree:
        arrays = jax.tree.map(lambda x: _Absent(x.shape, x.dtype, sharding=x.sharding), shapes)
        self._alive.update((id(array), array) for array in jax.tree.leaves(arrays))
        return arrays

    def view(self, array: _Absent, like: jax.ShapeDtypeStruct) -> _Absent:
        """It takes no memory of its own, and keeps the array alive."""
        view = _Absent(like.shape, like.dtype, sharding=like.sharding)
        weakref.finalize(view, lambda _: None, array)
        return view

    def launch(
        self, name: str, lowered: jax.stages.Lowered, arguments: Any, results: PyTree, donated: PyTree
    ) -> PyTree:
        sent = sum(x.nbytes for x in jax.tree.leaves(arguments) if not isinstance(x, _Absent))
        new = Launch(lowered, self.held, _bytes(results) + sent, _shapes(arguments))
        if (old := self.launches.get(name)) is None or new.held + new.size > old.held + old.size:
            self.launches[name] = new
        for array in jax.tree.leaves(donated):
            self._alive.pop(id(array), None)
        return self.allocate(results)


def _bytes(tree: PyTree) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


class _Described(Placement):
    """It plays the first host."""

    def __init__(self, ledger: Ledger, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ledger = ledger

    def program(
        self, function: Callable[..., Any], takes: Sequence[Spread], gives: Gives, donate: Sequence[int] = ()
    ) -> Program:
        lower = super().program(function, takes, gives, donate).lower  # type: ignore[safe-super]
        known: dict[object, jax.stages.Lowered] = {}

        def run(*arguments: Any) -> Any:
            leaves, structure = jax.tree.flatten(arguments)
            if (key := (structure, *((x.shape, x.dtype) for x in leaves))) not in known:
                known[key] = lower(*map(self._as_shapes, takes, arguments))
                self._ledger.variants[title(function)] += 1
            results = jax.tree.map(lambda spread, result: self.shapes(result, spread), gives, known[key].out_info)
            return self._ledger.launch(title(function), known[key], arguments, results, [arguments[n] for n in donate])

        return Program(run, lower)

    def bytes_in_use(self) -> int:
        return self._ledger.held

    def put(self, tree: PyTree) -> PyTree:
        return self._ledger.allocate(self.shapes(tree))

    def adopt(self, tree: PyTree, owner: Placement) -> PyTree:
        """What every device has whole, and is to have whole, is not copied."""

        def adopted(x: _Absent, wanted: jax.ShapeDtypeStruct) -> _Absent:
            is_same = x.sharding.is_fully_replicated and wanted.sharding.is_fully_replicated
            return self._ledger.view(x, wanted) if is_same else self._ledger.allocate(wanted)

        return jax.tree.map(adopted, tree, self.shapes(tree))

    def fetch(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: _worst(x.shape, x.dtype), tree)

    def wait(self, tree: PyTree) -> None:
        pass

    def _as_shapes(self, spread: Spread, argument: PyTree) -> PyTree:
        def shape(x: Any) -> jax.ShapeDtypeStruct:
            if isinstance(x, _Absent):
                return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
            return self.shapes(x, spread)

        return jax.tree.map(shape, argument)


def _worst(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Whole numbers are large and all different, so replies are as long as they can be and share no token."""
    if np.issubdtype(dtype, np.integer):
        return np.arange(_LARGE, _LARGE + math.prod(shape), dtype=dtype).reshape(shape)
    return np.broadcast_to(np.ones((), dtype), shape)


class _DescribedStrategy(_Described, Strategy):
    def split(self, batch: PyTree) -> PyTree:
        def stacked(x: np.ndarray) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(self.devices), len(x) // len(self.own_devices), *x.shape[1:]), x.dtype)

        return self._ledger.allocate(self.shapes(jax.tree.map(stacked, batch), Spread.BATCH))


class _DescribedDataParallel(_DescribedStrategy, DataParallel):
    pass


class _DescribedFullySharded(_DescribedStrategy, FullySharded):
    pass


class DescribedReplicas(_Described, Replicas):
    pass


def described(strategy: str, devices: Sequence[jax.Device], ledger: Ledger) -> Strategy:
    return (_DescribedDataParallel if strategy == "pmap" else _DescribedFullySharded)(ledger, devices)
