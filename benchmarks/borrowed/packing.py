"""What a machine without a network lacks: wheels, and the default network for photos.

It imports only the standard library, since it runs before the wheels are unpacked.
"""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

NETWORK = "network"
# What a machine for JAX has. They are too large to carry, or are built for its CUDA.
EXPECTED = {
    *("jax", "flax", "optax", "orbax-checkpoint", "numpy", "scipy", "scikit-learn", "matplotlib"),
    *("pillow", "huggingface-hub", "safetensors", "torch", "pytest", "chex", "hypothesis"),
}
# No stage trains on a CPU, reads a 16-bit image or serves.
UNUSED = {"numba", "imagecodecs", "tifffile", "fastapi", "starlette", "uvicorn"}


def carried():
    """The project's other dependencies."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    names = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
    return sorted(names - EXPECTED - UNUSED)


def fetch(folder, python_version):
    platforms = [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (17, 24, 28)]
    options = ["--quiet", "--only-binary=:all:", f"--python-version={python_version}"]
    pip = [sys.executable, "-m", "pip", "download", f"--dest={folder}", *options, *platforms]
    subprocess.run([*pip, "--platform=manylinux2014_x86_64", *carried()], check=True)
    _fetch_network(folder / NETWORK)


def unpack(folder, into):
    """The wheels of the packages that this machine lacks. Its own versions stay."""
    if missing := sorted(name for name in EXPECTED if not _is_installed(name)):
        sys.exit(f"This machine lacks {', '.join(missing)}.")
    for wheel in folder.glob("*.whl"):
        if not _is_installed(wheel.name.partition("-")[0]):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(into)


def _is_installed(name):
    return any(importlib.metadata.distributions(name=name))


def _fetch_network(folder):
    """In float16, as a run rounds it anyway."""
    import numpy as np
    import safetensors.numpy

    from dre_jax.config.fields import read_config
    from dre_jax.models.pretrained import hub

    files = hub.locate(read_config("photos").model.pretrained)
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copyfile(files.path(name), folder / name)
    halved = {name: tensor.astype(np.float16) for name, tensor in files.tensors().items()}
    safetensors.numpy.save_file(halved, folder / "model.safetensors")
