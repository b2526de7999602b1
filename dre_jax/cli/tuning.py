"""Settings of the whole process that make training faster. A library must not touch these."""

import contextlib
import ctypes
import os
import platform
import tempfile

import platformdirs

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_CACHE_BYTES = 1 << 30


def keep_freed_memory() -> None:
    """XLA allocates a step's memory anew each time; glibc would hand it back, and fault it in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            mallopt(option, value)


def cache_compilations() -> None:
    """Keep compiled functions in the user's cache folder, unless JAX is told of another."""
    import jax

    if getattr(jax.config, "jax_compilation_cache_dir", None):
        return
    folder = platformdirs.user_cache_path("dre_jax") / "compiled"
    with contextlib.suppress(OSError):  # A read-only home only costs time.
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        jax.config.update("jax_compilation_cache_dir", os.fspath(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def tune_for_training() -> None:
    keep_freed_memory()  # First, since each thread keeps the arena that it starts with.
    cache_compilations()
