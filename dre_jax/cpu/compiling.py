"""Compiling loops with Numba, and finding out whether that works here."""

import functools
import hashlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dre_jax import terminal


@functools.cache
def has_numba() -> bool:
    is_installed = importlib.util.find_spec("numba") is not None
    return is_installed and works(lambda: importlib.import_module("numba"), "Numba")


def works(attempt: Callable[[], object], name: str) -> bool:
    try:
        attempt()
    except Exception as error:  # A mismatch of versions, an unknown CPU, a full cache, and more.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        terminal.warn(f"{name} cannot be used here ({cause}). All works without it, but slower.")
        return False
    return True


@functools.cache
def source_digest(folder: Path = Path(__file__).parent) -> str:
    sources = (path.read_bytes() for path in sorted(folder.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, with a cache if there is a place for one."""
    import numba

    def decorate(function: Callable[..., Any]) -> Any:
        # Numba names a cache file after the function, and watches only the function's own file.
        function.__qualname__ += f"_{source_digest()}"
        try:
            return numba.njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # The install and the home are read-only.
            return numba.njit(nogil=True, **options)(function)

    return decorate
