"""Devices that are described to the compiler, so that programs can be compiled for them where there are none."""

import contextlib
import importlib.util
import math
import os

import jax
from jax.experimental import topologies

from oddgrid.distributed.chips import Gpu, Machine, Tpu
from oddgrid.distributed.process import GPU_MEMORY_SHARE
from oddgrid.io.errors import UserError, first_line, require


def described_devices(machine: Machine) -> list[jax.Device]:
    if isinstance(machine.chip, Gpu):
        return _gpus(machine, machine.chip)
    assert isinstance(machine.chip, Tpu), "GPUs that are known only by their memory cannot be compiled for."
    return _slice(machine, machine.chip)


def _gpus(machine: Machine, gpu: Gpu) -> list[jax.Device]:
    jax.devices()  # Registers the CUDA plugin, if that is installed.
    _tell_cudnn_of(gpu)
    hosts = f"1x{machine.devices // machine.host_devices}x{machine.host_devices}"
    try:
        return list(topologies.get_topology_desc(platform="cuda", target_config=_target(gpu), topology=hosts).devices)
    except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
        raise UserError(
            f"To go beyond an estimate, --plan needs the GPU compiler: pip install -e '.[cuda]' (Linux; it needs no "
            f"card). Or add --estimate_only. JAX says: {first_line(error)}"
        ) from error


def _tell_cudnn_of(gpu: Gpu) -> None:
    """JAX asks the local card whether cuDNN takes heads 256 wide, and a plan has none."""
    from jax._src.cudnn import fused_attention_stablehlo

    def has(capability: str) -> bool:
        return gpu.capability >= tuple(map(int, capability.split(".")))

    vars(fused_attention_stablehlo)["check_compute_capability"] = has


def _target(gpu: Gpu) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    (major, minor), shared = gpu.capability, gpu.shared_kib * 1024
    features = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    return f"""
        gpu_device_info {{
          threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: {gpu.threads}
          core_count: {gpu.multiprocessors} fpus_per_core: {64 if gpu.capability == (8, 0) else 128}
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared - 1024} shared_memory_per_core: {shared}
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_core_limit: 65536 registers_per_block_limit: 65536 clock_rate_ghz: {gpu.gigahertz}
          memory_bandwidth: {int(gpu.bandwidth)} l2_cache_size: {gpu.l2_mib * 2**20}
          device_memory_size: {int(gpu.memory / GPU_MEMORY_SHARE)}
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
        }}
        platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 patch: 0 }} device_description_str: "{gpu.kind}"
    """


def _slice(machine: Machine, tpu: Tpu) -> list[jax.Device]:
    require(
        importlib.util.find_spec("libtpu"),
        "To go beyond an estimate, --plan needs the TPU compiler: pip install -e '.[plan]' (Linux). "
        "Or add --estimate_only.",
    )
    sides = [1] * (3 if tpu.megacore else 2)
    for doubling in range(int(math.log2(machine.devices))):
        sides[doubling % len(sides)] *= 2
    # Without these, libtpu asks a cloud metadata server what machine it is on.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")
    os.environ["TPU_ACCELERATOR_TYPE"] = machine.name
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    options = {"chip_config_name": "megacore"} if tpu.megacore else {}
    shape = "x".join(map(str, sides if machine.devices == 4 else sorted(sides)))
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        return list(topologies.get_topology_desc(f"{machine.name.partition('-')[0]}:{shape}", "tpu", **options).devices)
    raise UserError(f"The TPU compiler knows no slice {machine.name} ({shape}).")
