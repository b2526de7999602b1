"""NVIDIA cards that XLA can compile for without having one. It needs jax-cuda13-pjrt."""

from typing import NamedTuple

from jax.experimental import topologies


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    cores: int
    fpus_per_core: int
    gigahertz: float
    threads_per_core: int
    shared_per_block: int  # Bytes, at the most.
    shared_per_core: int
    gigabytes: float
    gigabytes_a_second: int
    l2_mebibytes: int


CARDS = {
    "H100": Card("NVIDIA H100", (9, 0), 132, 128, 1.98, 2048, 232448, 233472, 84.9, 3352, 50),
    "A100": Card("NVIDIA A100", (8, 0), 108, 64, 1.41, 2048, 166912, 167936, 42.5, 1555, 40),
    "T4": Card("Tesla T4", (7, 5), 40, 64, 1.59, 1024, 65536, 65536, 15, 320, 4),
}


def described_devices(card, count=1):
    description = f"""
        platform_name: "CUDA"
        dnn_version_info {{ major: 9 minor: 10 }}
        device_description_str: "{card.name}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {card.capability[0]} minor: {card.capability[1]} }}
            core_count: {card.cores}
            fpus_per_core: {card.fpus_per_core}
            clock_rate_ghz: {card.gigahertz}
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: {card.threads_per_core}
            shared_memory_per_block: 49152
            shared_memory_per_block_optin: {card.shared_per_block}
            shared_memory_per_core: {card.shared_per_core}
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
            device_memory_size: {int(card.gigabytes * 1e9)}
            memory_bandwidth: {card.gigabytes_a_second * 10**9}
            l2_cache_size: {card.l2_mebibytes << 20}
        }}"""
    options = {"target_config": description, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc("", "cuda", **options).devices
