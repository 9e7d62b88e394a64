"""What a device can hold and compute, and TPU slices described for the compiler where there is no TPU."""

import contextlib
import functools
import importlib.util
import math
import os
import re
import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from oddgrid.distributed.process import GPU_MEMORY_SHARE
from oddgrid.io.errors import UserError, require

_GIB = 2**30


@dataclass(frozen=True)
class Tpu:
    kind: str  # As JAX names it.
    memory: int  # What the compiler may use of a chip's.
    peak: float  # FLOP/s in bfloat16, from Google Cloud's specifications.
    megacore: bool  # Two cores make one device, a slice has three axes, and its name counts cores and not chips.


TPUS = {
    "v4": Tpu("TPU v4", int(30.75 * _GIB), 275e12, megacore=True),
    "v5e": Tpu("TPU v5 lite", int(15.75 * _GIB), 197e12, megacore=False),
    "v5p": Tpu("TPU v5", int(95.74 * _GIB), 459e12, megacore=True),
    "v6e": Tpu("TPU v6 lite", int(31.24 * _GIB), 918e12, megacore=False),
}
_BY_KIND = {tpu.kind: tpu for tpu in TPUS.values()}


def memory(device: jax.Device) -> int | None:
    """Bytes, or None for a CPU."""
    if device.device_kind in _BY_KIND:
        return _BY_KIND[device.device_kind].memory
    return (device.memory_stats() or {}).get("bytes_limit")


def peak_rate(device: jax.Device, dtype: str) -> float:
    """FLOP/s: a TPU's specified peak, or what any other device reaches in a large matrix product."""
    return _BY_KIND[device.device_kind].peak if device.device_kind in _BY_KIND else _measured_rate(device, dtype)


@functools.cache
def _measured_rate(device: jax.Device, dtype: str) -> float:
    side = 1536 if device.platform == "cpu" else 8192
    matrix, product, times = jax.device_put(np.ones((side, side), jnp.dtype(dtype)), device), jax.jit(jnp.matmul), []
    for _ in range(6):
        began = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)


@dataclass(frozen=True)
class Machine:
    """A TPU slice or some GPUs, as `--plan` names them."""

    name: str
    devices: int
    memory: int  # What a run may use of each device's.
    tpu: str = ""  # A key of `TPUS`.

    @classmethod
    def named(cls, name: str) -> "Machine":
        plain = name.strip().lower().replace("v5litepod", "v5e")
        if cards := re.fullmatch(r"(?:([1-9][0-9]{0,3})x)?([1-9][0-9]{0,2})gb", plain):
            return cls(plain, int(cards[1] or 1), int(int(cards[2]) * 1e9 * GPU_MEMORY_SHARE))
        if not (match := re.fullmatch(r"(v4|v5e|v5p|v6e)-([0-9]{1,4})", plain)):
            raise UserError(
                f"Unknown topology {name!r}. Name a TPU slice of {', '.join(TPUS)}, as in v5e-16, "
                "or GPUs by their memory, as in 24gb or 8x80gb."
            )
        count = int(match[2]) // (2 if TPUS[match[1]].megacore else 1)
        require(count >= 4 and math.log2(count) % 1 == 0, f"{name}: a slice here has 4, 8, 16, ... chips, not {count}.")
        return cls(plain, count, TPUS[match[1]].memory, match[1])


def described_slice(name: str) -> list[jax.Device]:
    """The devices of a slice such as v5e-16, which programs can be compiled for and cannot run on."""
    from jax.experimental import topologies

    machine = Machine.named(name)
    require(machine.tpu, f"Only a TPU slice can be compiled for without its devices, and {name} is not one.")
    require(
        importlib.util.find_spec("libtpu"),
        "To go beyond an estimate, --plan needs the TPU compiler: pip install -e '.[plan]' (Linux).",
    )
    tpu, count = TPUS[machine.tpu], machine.devices
    sides = [1] * (3 if tpu.megacore else 2)
    for doubling in range(int(math.log2(count))):
        sides[doubling % len(sides)] *= 2
    # Without these, libtpu asks a cloud metadata server what machine it is on.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")
    os.environ["TPU_ACCELERATOR_TYPE"] = machine.name
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    options = {"chip_config_name": "megacore"} if tpu.megacore else {}
    shape = "x".join(map(str, sides if count == 4 else sorted(sides)))
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        return list(topologies.get_topology_desc(f"{machine.tpu}:{shape}", "tpu", **options).devices)
    raise UserError(f"The TPU compiler knows no slice {name} ({shape}).")
