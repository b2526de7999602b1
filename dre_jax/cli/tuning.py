"""Settings of the whole process that make the commands faster. A library must not touch these."""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib.util
import os
import platform
import tempfile

import platformdirs

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_OLD_GLIBC_LIMIT = 1 << 25
_LARGEST_INT = (1 << 31) - 1
_KEPT_BLOCK_SHARE = 0.1  # Of the machine's memory. Holes of a few such blocks may stay unused.
_CACHE_BYTES = 1 << 30


def keep_freed_memory() -> None:
    """On a CPU, XLA allocates a step's memory anew; glibc would hand it back, and fault it in."""
    import jax

    has_accelerator = importlib.util.find_spec("jax_plugins") or importlib.util.find_spec("libtpu")
    if has_accelerator or platform.libc_ver()[0] != "glibc":
        return
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_ARENA_MAX, 1)
    mallopt(_M_TRIM_THRESHOLD, -1)
    for largest in (_OLD_GLIBC_LIMIT, min(int(_KEPT_BLOCK_SHARE * memory), _LARGEST_INT)):
        mallopt(_M_MMAP_THRESHOLD, largest)
    # Each step that waits in the queue would hold a block of its own.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


@functools.cache
def exit_quickly() -> None:
    """Python's last collections would walk all that JAX has imported, for a third of a second."""
    atexit.register(gc.freeze)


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


def tune_for_training(is_one_process: bool = True) -> None:
    keep_freed_memory()  # First, since each thread keeps the arena that it starts with.
    # Only the first process writes a cache. If the others cannot see it, then after a restart they
    # wait, for up to a day, for its share of the autotuning.
    if is_one_process:
        cache_compilations()
