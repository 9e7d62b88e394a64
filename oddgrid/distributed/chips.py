"""What a device can hold and compute, and the machines that `--plan` names."""

import functools
import math
import os
import re
import time
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oddgrid.distributed.process import GPU_MEMORY_SHARE
from oddgrid.io.errors import UserError, require

_GIB = 2**30


@dataclass(frozen=True)
class Chip:
    """The rates are from the makers' specifications."""

    kind: str  # As JAX names it.
    memory: int  # What a run may use of it.
    peak: float  # FLOP/s in bfloat16.
    bandwidth: float  # Bytes/s of its memory.


@dataclass(frozen=True)
class Tpu(Chip):
    megacore: bool  # Two cores make one device, a slice has three axes, and its name counts cores and not chips.


@dataclass(frozen=True)
class Gpu(Chip):
    capability: tuple[int, int]
    multiprocessors: int
    threads: int  # Of a multiprocessor, as is `shared_kib`.
    shared_kib: int
    l2_mib: int
    gigahertz: float


TPUS = {
    "v4": Tpu("TPU v4", int(30.75 * _GIB), 275e12, 1200e9, megacore=True),
    "v5e": Tpu("TPU v5 lite", int(15.75 * _GIB), 197e12, 819e9, megacore=False),
    "v5p": Tpu("TPU v5", int(95.74 * _GIB), 459e12, 2765e9, megacore=True),
    "v6e": Tpu("TPU v6 lite", int(31.24 * _GIB), 918e12, 1640e9, megacore=False),
}
# No real card has one of these kinds, since a real one tells its own memory.
GPUS = {
    "h100": Gpu(
        "NVIDIA H100 (80 GB)", int(79.1 * _GIB * GPU_MEMORY_SHARE), 989e12, 3352e9, (9, 0), 132, 2048, 228, 50, 1.98
    ),
    "a100": Gpu(
        "NVIDIA A100 (80 GB)", int(79.1 * _GIB * GPU_MEMORY_SHARE), 312e12, 2039e9, (8, 0), 108, 2048, 164, 40, 1.41
    ),
    "l4": Gpu("NVIDIA L4 (24 GB)", int(21.9 * _GIB * GPU_MEMORY_SHARE), 121e12, 300e9, (8, 9), 58, 1536, 100, 48, 2.04),
}
_BY_KIND: dict[str, Chip] = {chip.kind: chip for chip in (*TPUS.values(), *GPUS.values())}


class BusySizes(NamedTuple):
    """The sizes of work that are worth a program of their own. The largest keep the device busy."""

    rows: tuple[int, ...]  # Of a decoding step.
    chunks: tuple[int, ...]  # The tokens of a prefill.
    patches: int  # Of a pass of the vision tower.


def busy_sizes(platform: str) -> BusySizes:
    """A CPU is busy with little, and pays in full for padding. An accelerator is the other way round."""
    if platform == "cpu":
        return BusySizes((4, 8, 16, 24, 32, 48, 64), (128, 256, 512), 256)
    return BusySizes((16, 64, 256), (512, 2048), 4096)


def memory(device: jax.Device) -> int | None:
    """Bytes, or None for a CPU."""
    if device.device_kind in _BY_KIND:
        return _BY_KIND[device.device_kind].memory
    return (device.memory_stats() or {}).get("bytes_limit")


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def peak_rate(device: jax.Device, dtype: str) -> float:
    """FLOP/s: a known chip's specified peak, or what any other device reaches in a large matrix product."""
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
    chip: Chip | None = None  # None for GPUs that are known only by their memory.

    @classmethod
    def named(cls, name: str) -> "Machine":
        plain = name.strip().lower().replace("v5litepod", "v5e")
        if cards := re.fullmatch(rf"(?:([1-9][0-9]{{0,3}})x)?(?:([1-9][0-9]{{0,2}})gb|({'|'.join(GPUS)}))", plain):
            gpu = GPUS.get(cards[3])
            return cls(
                plain, int(cards[1] or 1), gpu.memory if gpu else int(int(cards[2]) * 1e9 * GPU_MEMORY_SHARE), gpu
            )
        if not (match := re.fullmatch(r"(v4|v5e|v5p|v6e)-([0-9]{1,4})", plain)):
            raise UserError(
                f"Unknown topology {name!r}. Name GPUs of {', '.join(GPUS)}, as in 8xh100; other GPUs by their memory, "
                f"as in 24gb or 8x40gb; or a TPU slice of {', '.join(TPUS)}, as in v5e-16."
            )
        tpu = TPUS[match[1]]
        count = int(match[2]) // (2 if tpu.megacore else 1)
        require(count >= 4 and math.log2(count) % 1 == 0, f"{name}: a slice here has 4, 8, 16, ... chips, not {count}.")
        return cls(plain, count, tpu.memory, tpu)

    @property
    def platform(self) -> str:
        return "tpu" if isinstance(self.chip, Tpu) else "gpu"

    @property
    def host_devices(self) -> int:
        """A host is taken to have up to 4 TPU chips, or 8 GPUs."""
        most = 4 if isinstance(self.chip, Tpu) else 8
        return self.devices if self.devices <= most else math.gcd(self.devices, most)
