"""What must be settled before JAX starts. Nothing here imports it."""

import ctypes
import os
import platform
from pathlib import Path

from oddgrid.io.paths import cache_folder

_GOOGLE_PCI_VENDOR = "0x1ae0"
GPU_MEMORY_SHARE = 0.92  # JAX would take 0.75. The rest is for CUDA's own libraries.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def configure() -> None:
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder("compiled")))
    if on_tpu_vm():
        return
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # Or an installed libtpu would look for a metadata server.
    if not Path("/dev/nvidiactl").exists():
        _keep_freed_memory()
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # The setting's other name. JAX refuses both at once.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))


def on_tpu_vm() -> bool:
    """Told from the device files, since asking the metadata server is what must not happen anywhere else."""
    if any(Path("/dev").glob("accel[0-9]*")):
        return True
    vendors = Path("/sys/bus/pci/drivers/vfio-pci").glob("*/vendor")
    return any(vendor.read_text().strip() == _GOOGLE_PCI_VENDOR for vendor in vendors)


def _keep_freed_memory() -> None:
    """Has glibc reuse large blocks, which only its main arena can do.

    XLA's CPU backend allocates gigabytes for each program that it runs. By default glibc maps them afresh each
    time, and faulting their pages in takes a fifth of a training step.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in {_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}.items():
            ctypes.CDLL(None).mallopt(option, value)
