"""What depends on the device: precision, chunk size, and advice before a long run."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from dre_jax import xla


def device_name() -> str:
    return jax.local_devices()[0].device_kind


def compute_dtype(precision: str) -> Any:
    """For "auto", bfloat16 where it is native: TPUs, and NVIDIA GPUs from Ampere on."""
    if precision != "auto":
        return jnp.dtype(precision)
    device = jax.local_devices()[0]
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    native = device.platform == "tpu" or (major.isdecimal() and int(major) >= 8)
    return jnp.dtype("bfloat16" if native else "float32")


def member_chunk(setting: int | None, members: int) -> int:
    # On the CPU a vmapped convolution becomes a grouped one, which is several times slower.
    return min(setting or (1 if xla.on_cpu() else members), members)


def has_unused_nvidia_gpu() -> bool:
    if not xla.on_cpu():
        return False
    if not shutil.which("nvidia-smi"):
        return any(Path("/proc/driver/nvidia/gpus").glob("*"))
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return listing.stdout.startswith(b"GPU")
