"""Describes NVIDIA GPUs in enough detail for XLA to compile for one that isn't installed."""

import importlib.metadata
from typing import Any, NamedTuple

from jax.experimental import topologies

USABLE_MEMORY_FRACTION = 0.75
"""The fraction of a GPU's memory that JAX allocates by default."""
KIB, MIB = 2**10, 2**20
COMMON_DEVICE_INFO = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "registers_per_block_limit": 65536,
    "registers_per_core_limit": 65536,
    "shared_memory_per_block": 48 * KIB,
}


class GpuSpec(NamedTuple):
    """The hardware specification of a GPU model."""

    name: str
    compute_capability: tuple[int, int]
    memory_bytes: int
    device_info: dict[str, float]
    """The GPU's published specifications, under XLA's field names."""

    @property
    def usable_memory_bytes(self) -> int:
        """The memory that JAX may use by default."""
        return int(USABLE_MEMORY_FRACTION * self.memory_bytes)

    def create_devices(self, device_count: int) -> list[Any]:
        """Returns compile-only JAX devices of this model, which can't run a program."""
        return topologies.get_topology_desc(
            platform="cuda",
            target_config=self._format_target_config(),
            topology=f"1x1x{device_count}",
        ).devices

    def _format_target_config(self) -> str:
        """Returns XLA's GPU target config as a text protocol buffer."""
        major, minor = self.compute_capability
        extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
        fields = {**COMMON_DEVICE_INFO, **self.device_info, "device_memory_size": self.memory_bytes}
        return f"""
            gpu_device_info {{
                {" ".join(f"{name}: {value}" for name, value in fields.items())}
                cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
            }}
            platform_name: "CUDA"
            device_description_str: "{self.name}"
            dnn_version_info {{ {_format_package_version("nvidia-cudnn-cu13")} }}
            runtime_version {{ {_format_package_version("nvidia-cuda-runtime")} }}
        """


def _format_package_version(package: str) -> str:
    """Formats the installed version of `package` as text protocol buffer fields."""
    major, minor, *_ = importlib.metadata.version(package).split(".")
    return f"major: {major} minor: {minor}"


H100 = GpuSpec(
    "H100",
    compute_capability=(9, 0),
    memory_bytes=81008 * MIB,
    device_info={
        "core_count": 132,
        "fpus_per_core": 128,
        "threads_per_core_limit": 2048,
        "shared_memory_per_core": 228 * KIB,
        "shared_memory_per_block_optin": 227 * KIB,
        "l2_cache_size": 50 * MIB,
        "memory_bandwidth": 3352 * 10**9,
        "clock_rate_ghz": 1.98,
    },
)
T4 = GpuSpec(
    "T4",
    compute_capability=(7, 5),
    memory_bytes=15360 * MIB,
    device_info={
        "core_count": 40,
        "fpus_per_core": 64,
        "threads_per_core_limit": 1024,
        "shared_memory_per_core": 64 * KIB,
        "shared_memory_per_block_optin": 64 * KIB,
        "l2_cache_size": 4 * MIB,
        "memory_bandwidth": 320 * 10**9,
        "clock_rate_ghz": 1.59,
    },
)
