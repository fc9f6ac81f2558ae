"""Builds the device mesh, selects its precision and ops, and coordinates multi-host runs."""

import ipaddress
import socket
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lgffn_jax.compute.accelerator import has_accelerator
from lgffn_jax.compute.ops.cpu import CpuOps, ShardedCpuOps
from lgffn_jax.compute.ops.gpu import GpuOps
from lgffn_jax.compute.ops.reference import ReferenceOps
from lgffn_jax.system.console import console, log_message
from lgffn_jax.system.environment import get_cpu_features, has_cpu_bfloat16_support
from lgffn_jax.system.errors import UserError

MIN_BFLOAT16_COMPUTE_CAPABILITY = 8
"""The first NVIDIA major version with bfloat16. AMD GPUs and TPUs are assumed to have it."""
MAX_PORT = 65535


def select_ops(platform: str, bfloat16: bool, batch_sharding: NamedSharding) -> ReferenceOps:
    """Returns the fastest implementation of the ops for `platform` and the number of devices."""
    if platform == "gpu":
        return GpuOps(bfloat16)
    if platform != "cpu":
        return ReferenceOps(bfloat16)
    if batch_sharding.num_devices == 1:
        return CpuOps(bfloat16)
    return ShardedCpuOps(bfloat16, batch_sharding=batch_sharding)


class DeviceMesh:
    """A data-parallel mesh: each device holds all the weights and one shard of each batch."""

    def __init__(self, devices: Sequence[Any] | None = None) -> None:
        self.device_list = list(devices or jax.devices())
        self.platform: str = self.device_list[0].platform
        mesh = Mesh(np.array(self.device_list), ("batch",))
        self.replicated_sharding = NamedSharding(mesh, PartitionSpec())
        self.batch_sharding = NamedSharding(mesh, PartitionSpec("batch"))
        has_avx512 = self.platform == "cpu" and "avx512f" in get_cpu_features()
        self.compiler_options = {"xla_cpu_prefer_vector_width": 512} if has_avx512 else None

    def __len__(self) -> int:
        return len(self.device_list)

    def __str__(self) -> str:
        return f"{len(self)} x {self.device_list[0].device_kind}"

    def resolve_precision(self, precision: str) -> str:
        """Resolves `auto` to `bfloat16` where that is faster, and otherwise to `float32`."""
        if precision != "auto":
            return precision
        if self.platform == "cpu":
            is_bfloat16_faster = has_cpu_bfloat16_support()
        else:
            major_version = getattr(self.device_list[0], "compute_capability", "").partition(".")[0]
            is_bfloat16_faster = (
                not major_version.isdigit() or int(major_version) >= MIN_BFLOAT16_COMPUTE_CAPABILITY
            )
        return "bfloat16" if is_bfloat16_faster else "float32"

    def create_ops(self, precision: str) -> ReferenceOps:
        """Returns the ops for these devices at `precision`, which may be `auto`."""
        bfloat16 = self.resolve_precision(precision) == "bfloat16"
        return select_ops(self.platform, bfloat16, self.batch_sharding)

    def get_host_temp_bytes(self, program: jax.stages.Compiled) -> int:
        """Returns the temporary bytes that `program` allocates on this process's heap."""
        memory_stats = program.memory_analysis() if self.platform == "cpu" else None
        return memory_stats.temp_size_in_bytes if memory_stats else 0

    def replicate(self, tree: Any) -> Any:
        """Copies `tree` to every device. Each process must pass the same values."""
        return self._put_on_devices(self.replicated_sharding, tree)

    def shard_batch(self, local_rows: Any) -> Any:
        """Shards a batch across the devices. Each process passes only its local rows."""
        return self._put_on_devices(self.batch_sharding, local_rows)

    @staticmethod
    def _put_on_devices(sharding: NamedSharding, tree: Any) -> Any:
        """Converts each process-local leaf of `tree` to a global array with `sharding`."""
        return jax.tree.map(
            lambda leaf: jax.make_array_from_process_local_data(sharding, np.asarray(leaf)), tree
        )


def resolve_batch_size(batch_size: int, image_count: int) -> int:
    """Returns `batch_size`, reduced if the training split's `image_count` is smaller.

    The result is a multiple of the number of hosts. The number of devices never changes it.

    Raises:
        UserError: The batch can't be divided equally among the hosts.
    """
    host_count = jax.process_count()
    if batch_size % host_count or image_count < host_count:
        raise UserError(
            f"A batch can't be divided equally among {host_count} hosts with "
            f"train.batch_size={batch_size} and {image_count} training images. "
            f"Make train.batch_size a multiple of {host_count}, or use fewer hosts."
        )
    return min(batch_size, image_count - image_count % host_count)


def select_devices(batch_size: int, available_devices: Sequence[Any]) -> list[Any]:
    """Returns the most devices that divide `batch_size` evenly, with equally many on each host."""
    host_indices = sorted({device.process_index for device in available_devices})
    devices_by_host = [
        [device for device in available_devices if device.process_index == host]
        for host in host_indices
    ]
    candidate_counts = range(1, min(map(len, devices_by_host)) + 1)
    count_per_host = max(
        count for count in candidate_counts if batch_size % (count * len(host_indices)) == 0
    )
    return [device for host_devices in devices_by_host for device in host_devices[:count_per_host]]


def log_idle_devices(devices: DeviceMesh, batch_size: int) -> None:
    """Logs a message if training uses fewer devices than are available."""
    available_count = jax.device_count()
    if len(devices) < available_count:
        log_message(
            f"Training uses {len(devices)} of the {available_count} devices, since the batch of "
            f"{batch_size} must be divided equally among them, with the same number of devices on "
            "each host. See train.batch_size."
        )


def initialize_devices(
    coordinator: str | None, process_count: int | None, process_id: int | None
) -> None:
    """Initializes this host's devices, and joins a multi-host run if any argument is not None.

    Only the lead process logs to the console afterwards.
    """
    if (coordinator, process_count, process_id) != (None, None, None):
        _initialize_distributed(coordinator, process_count, process_id)
    has_accelerator()
    console.quiet = not is_lead_process()


def _initialize_distributed(
    coordinator: str | None, process_count: int | None, process_id: int | None
) -> None:
    """Validates the multi-host flags and connects this process to the coordinator."""
    host, _, port = (coordinator or "").rpartition(":")
    is_valid_port = port.isdecimal() and 0 < int(port) <= MAX_PORT
    if not (host and is_valid_port and process_id in range(process_count or 0)):
        raise UserError(
            f"Invalid multi-host flags: --coordinator={coordinator}, --processes={process_count}, "
            f"--process-id={process_id}. "
            "Give --coordinator HOST:PORT, --processes N and a --process-id below N."
        )
    # The preemption service intercepts SIGTERM, so the run would continue until it is killed.
    jax.config.update("jax_enable_preemption_service", False)
    # Only process 0 writes the cache. If it alone skips compilation, the other processes deadlock,
    # since GPU kernel autotuning is sharded across the hosts.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        coordinator,
        process_count,
        process_id,
        cluster_detection_method="deactivate",  # By default JAX probes for a cluster.
        coordinator_bind_address=resolve_bind_address(host, port) if process_id == 0 else None,
    )


def resolve_bind_address(host: str, port: str) -> str | None:
    """Returns the address that the coordinator listens on, or None for all interfaces.

    The result is `host:port` unless `host` is a machine name that resolves only to loopback.

    Raises:
        UserError: `host` can't be resolved.
    """
    hostname = host.strip("[]")
    try:
        addresses = [address_info[4][0] for address_info in socket.getaddrinfo(hostname, None)]
    except (socket.gaierror, UnicodeError):
        raise UserError(
            f"The --coordinator host {host} can't be resolved. Give the address of process 0."
        ) from None
    # Many systems resolve their own hostname to a loopback address, which other hosts can't reach.
    is_loopback = all(ipaddress.ip_address(address).is_loopback for address in addresses)
    return None if is_loopback and hostname not in ("localhost", *addresses) else f"{host}:{port}"


def is_lead_process() -> bool:
    """Returns whether this is process 0, which logs and writes the outputs."""
    return jax.process_index() == 0


def gather_from_processes(local_array: np.ndarray) -> np.ndarray:
    """Stacks every process's `local_array` along a new first axis. Blocks until all have called."""
    if jax.process_count() == 1:
        return local_array[None]
    return np.asarray(multihost_utils.process_allgather(local_array))


def synchronize_processes() -> None:
    """Blocks until every process has called this function."""
    gather_from_processes(np.zeros(1))
