"""GPUs that need not exist, for XLA to compile for."""

from typing import NamedTuple

import jax
from jax.experimental import topologies


class Gpu(NamedTuple):
    gpu: str
    """Its name."""
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def generation(self) -> int:
        return self.capability[0]


A100 = Gpu("NVIDIA A100", (8, 0), 108)
L4 = Gpu("NVIDIA L4", (8, 9), 58)
H100 = Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132)
B200 = Gpu("NVIDIA B200", (10, 0), 148)
RTX_5090 = Gpu("NVIDIA GeForce RTX 5090", (12, 0), 170)

_SHARED_KIB = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99}

# What is not filled in is an H100's. It steers XLA's cost model, and no kernel.
_DESCRIPTION = """
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
  core_count: {multiprocessors}
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {shared_per_core}
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3350000000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98 device_memory_size: 80000000000
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}}
platform_name: "CUDA"
device_description_str: "{name}"
"""


def shared_bytes(gpu: Gpu) -> int:
    """The most shared memory that a block may ask for."""
    return 1024 * _SHARED_KIB[gpu.capability]


def absent_devices(gpu: Gpu, count: int) -> list[jax.Device]:
    """Devices that programs can be compiled for, but not run on."""
    major, minor = gpu.capability
    description = _DESCRIPTION.format(
        name=gpu.gpu,
        major=major,
        minor=minor,
        features="feature_extension: ACCELERATED_FEATURES" if major >= 9 else "",
        multiprocessors=gpu.multiprocessors,
        shared=shared_bytes(gpu),
        shared_per_core=shared_bytes(gpu) + 1024,
    )
    return topologies.get_topology_desc("", "cuda", target_config=description, topology=f"1x1x{count}").devices
