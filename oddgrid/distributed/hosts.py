"""Several hosts that run one command. On a single host, these functions need no communication."""

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from oddgrid.distributed.process import on_tpu_vm
from oddgrid.io import files
from oddgrid.io.errors import UserError, require
from oddgrid.io.paths import is_remote

Item = TypeVar("Item")

_LEAST_MESSAGE = 1024


def join(coordinator: str | None, hosts: int | None, index: int | None, timeout: int) -> None:
    """Joins the hosts that are named, or those of a TPU slice or a Slurm step. Call it before any use of JAX.

    A host that is silent for `timeout` seconds is taken for dead, which ends the others.
    """
    options: dict[str, Any]
    if hosts == 1 or jax.distributed.is_initialized():
        return
    if coordinator or hosts or index is not None:
        require(coordinator and hosts and index is not None, "--coordinator, --num_hosts and --host_index go together.")
        assert coordinator and hosts and index is not None
        require(index < hosts, f"--host_index counts from 0, so it must be below --num_hosts ({hosts}).")
        name, _, port = coordinator.rpartition(":")
        require(name and port.isdecimal(), f"--coordinator must be HOST:PORT, not {coordinator!r}.")
        options = {"coordinator_address": coordinator, "num_processes": hosts, "process_id": index}
        options["coordinator_bind_address"] = coordinator if name in ("localhost", "127.0.0.1") else None
        options["cluster_detection_method"] = "deactivate"
    elif (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        options = {"cluster_detection_method": "slurm"}
        # JAX would give each task one GPU, also where a task has a node to itself.
        if os.environ.get("SLURM_STEP_NUM_NODES") == str(tasks) and "SLURM_GPUS_ON_NODE" in os.environ:
            options["local_device_ids"] = range(int(os.environ["SLURM_GPUS_ON_NODE"]))
    elif on_tpu_vm() and "," in os.environ.get("TPU_WORKER_HOSTNAMES", ","):
        options = {}
    else:
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from `signals`.
    jax.distributed.initialize(heartbeat_timeout_seconds=timeout, **options)
    if jax.default_backend() == "gpu":
        _cache_programs_only_if_shared()
    gather(None)  # Opens the connections now, while the hosts are together.


def _cache_programs_only_if_shared() -> None:
    """GPU hosts compile together, and only the lead writes to the cache.

    If it alone found a program there, it would skip a compilation in which the others wait. A bucket is no safer,
    since a read from it that fails counts as a miss.
    """
    folder = jax.config.values["jax_compilation_cache_dir"]
    is_wanted = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    if not all(gather(bool(is_wanted and folder and not is_remote(folder)))):
        return
    with contextlib.suppress(UserError):  # The lead cannot write there. A run does not need the cache.
        if not _blind_hosts(epath.Path(folder)):
            jax.config.update("jax_enable_compilation_cache", True)
            compilation_cache.reset_cache()  # It has noted that it is off.


def count() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def index() -> int:
    return jax.process_index() if jax.distributed.is_initialized() else 0


def is_lead() -> bool:
    """The lead host writes what there is only one of."""
    return index() == 0


def share(items: Sequence[Item]) -> Sequence[Item]:
    """This host's stretch of the items."""
    return items[len(items) * index() // count() : len(items) * (index() + 1) // count()]


def gather(value: Any) -> list[Any]:
    """Every host's value, which must be JSON. It waits for them all."""
    if count() == 1:
        return [value]
    message = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(message))).max())
    padded = message.ljust(max(1 << longest.bit_length(), _LEAST_MESSAGE))  # Each length is a compilation.
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))]


def together(action: Callable[[], Item]) -> Item:
    """Runs `action` on every host and waits for all. If it meets bad input on any, all of them raise that."""
    if count() == 1:
        return action()
    try:
        result = action()
    except UserError as error:
        gather(str(error))
        raise
    for host, message in enumerate(gather(None)):
        require(message is None, f"On host {host}: {message}")
    return result


def on_lead(action: Callable[[], Item]) -> Item:
    """Runs `action` on the lead host alone. All get its result, which must be JSON, or its `UserError`."""
    return gather(together(action if is_lead() else lambda: None))[0]


def _blind_hosts(folder: epath.Path) -> list[str]:
    """Those that do not see a file which the lead writes there."""
    probe = folder / on_lead(lambda: f".probe-{uuid.uuid4().hex}")
    on_lead(lambda: files.write_atomically(probe, ""))
    blind = [str(host) for host, sees in enumerate(gather(probe.exists())) if not sees]
    on_lead(probe.unlink)
    return blind


@contextlib.contextmanager
def shared_folder(folder: epath.Path) -> Iterator[None]:
    """Creates and locks the folder, and makes sure that it is the same folder on every host."""
    with contextlib.ExitStack() as stack:
        on_lead(lambda: stack.enter_context(files.exclusive(folder)))
        blind = _blind_hosts(folder) if count() > 1 else []
        require(
            not blind,
            f"Host {', '.join(blind)} does not see what host 0 writes to {folder}. "
            "Use a gs:// path or a file system that all hosts share.",
        )
        yield
