"""The seam to the two packages that the library works without: `cpu` and `apps`."""

import importlib
import os
from pathlib import Path
from typing import Any


def cpu_kernels() -> Any:
    """`dre_jax.cpu`, or None if it is deleted or ``DRE_CPU_KERNELS=0`` turns it off."""
    return None if os.environ.get("DRE_CPU_KERNELS") == "0" else _if_present("cpu")


def reports() -> Any:
    """What shows a run's results, or None if `dre_jax.apps` is deleted."""
    return _if_present("apps") and importlib.import_module("dre_jax.apps.report.run")


def _if_present(package: str) -> Any:
    is_present = Path(__file__).with_name(package).joinpath("__init__.py").exists()
    return importlib.import_module(f"dre_jax.{package}") if is_present else None
