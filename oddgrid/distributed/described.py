"""Placements on devices that are only described. Code runs on them as usual, but programs are lowered and not run."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from oddgrid.distributed.placement import DataParallel, FullySharded, Gives, Placement, Program, Spread

_LARGE = 2**20


class Launch(NamedTuple):
    lowered: jax.stages.Lowered
    held: int  # Bytes that are alive on a device when it starts, its arguments included.
    results: int


class _Absent(jax.ShapeDtypeStruct):
    """Stands for an array. Unlike its base class, it can be weakly referenced."""


@dataclass
class Ledger:
    """What the code holds on each device, and for each program's name, the launch at which that is most."""

    launches: dict[str, Launch] = field(default_factory=dict)
    _alive: weakref.WeakValueDictionary[int, _Absent] = field(default_factory=weakref.WeakValueDictionary)

    def allocate(self, shapes: PyTree) -> PyTree:
        arrays = jax.tree.map(lambda x: _Absent(x.shape, x.dtype, sharding=x.sharding), shapes)
        self._alive.update((id(array), array) for array in jax.tree.leaves(arrays))
        return arrays

    def view(self, array: _Absent, like: jax.ShapeDtypeStruct) -> _Absent:
        """It takes no memory of its own, and keeps the array alive."""
        view = _Absent(like.shape, like.dtype, sharding=like.sharding)
        weakref.finalize(view, lambda _: None, array)
        return view

    def launch(self, name: str, lowered: jax.stages.Lowered, results: PyTree, donated: PyTree) -> PyTree:
        new, old = Launch(lowered, _bytes(list(self._alive.values())), _bytes(results)), self.launches.get(name)
        if old is None or new.held + new.results > old.held + old.results:
            self.launches[name] = new
        for array in jax.tree.leaves(donated):
            self._alive.pop(id(array), None)
        return self.allocate(results)


def _bytes(tree: PyTree) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


class _Described(Placement):
    """It plays the first host."""

    def __init__(self, devices: Sequence[jax.Device], ledger: Ledger) -> None:
        super().__init__(devices)
        self._ledger = ledger

    def on_host(self, strategy: str) -> Placement:
        return described(strategy, self.own_devices, self._ledger)

    def program(
        self, function: Callable[..., Any], takes: Sequence[Spread], gives: Gives, donate: Sequence[int] = ()
    ) -> Program:
        lower = super().program(function, takes, gives, donate).lower  # type: ignore[safe-super]
        known: dict[object, jax.stages.Lowered] = {}

        def run(*arguments: Any) -> Any:
            leaves, structure = jax.tree.flatten(arguments)
            if (key := (structure, *((x.shape, x.dtype) for x in leaves))) not in known:
                plain = [
                    jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
                    if isinstance(x, _Absent)
                    else self.shapes(x, Spread.WHOLE)
                    for x in leaves
                ]
                known[key] = lower(*jax.tree.unflatten(structure, plain))
            results = jax.tree.map(lambda spread, result: self.shapes(result, spread), gives, known[key].out_info)
            return self._ledger.launch(function.__name__, known[key], results, [arguments[index] for index in donate])

        return Program(run, lower)

    def put(self, tree: PyTree) -> PyTree:
        return self._ledger.allocate(self.shapes(tree))

    def split(self, batch: PyTree) -> PyTree:
        def stacked(x: np.ndarray) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(self.devices), len(x) // len(self.own_devices), *x.shape[1:]), x.dtype)

        return self._ledger.allocate(self.shapes(jax.tree.map(stacked, batch), Spread.BATCH))

    def adopt(self, tree: PyTree, owner: Placement) -> PyTree:
        """What every device has whole already is not copied, so it is still the one array."""
        if owner.devices == self.devices:
            return tree
        return jax.tree.map(
            lambda x, wanted: (
                self._ledger.view(x, wanted) if x.sharding.is_fully_replicated else self._ledger.allocate(wanted)
            ),
            tree,
            self.shapes(tree),
        )

    def join(self, batch: PyTree) -> PyTree:
        return jax.tree.map(lambda x: _worst((len(self.own_devices) * x.shape[1], *x.shape[2:]), x.dtype), batch)

    def fetch(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: _worst(x.shape, x.dtype), tree)

    def wait(self, tree: PyTree) -> None:
        pass


def _worst(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Whole numbers are large and all different, so replies are as long as they can be and share no token."""
    if np.issubdtype(dtype, np.integer):
        return np.arange(_LARGE, _LARGE + math.prod(shape), dtype=dtype).reshape(shape)
    return np.ones(shape, dtype)


class _DescribedDataParallel(_Described, DataParallel):
    pass


class _DescribedFullySharded(_Described, FullySharded):
    pass


def described(strategy: str, devices: Sequence[jax.Device], ledger: Ledger) -> Placement:
    return (_DescribedDataParallel if strategy == "pmap" else _DescribedFullySharded)(devices, ledger)
