"""Spreading a compiled loop over the cores."""

import functools
import os
from collections.abc import Callable
from concurrent import futures
from typing import Any

from dre_jax import xla


def in_parallel(kernel: Callable[..., None], items: int, *arguments: Any) -> None:
    """Call ``kernel(first, last, *arguments)`` on spans that cover the items.

    No two items may write the same place, so that the result does not depend on the cores.
    """
    parts = min(xla.cores(), items)
    spans = [(items * part // parts, items * (part + 1) // parts) for part in range(parts)]
    others = [pool().submit(kernel, *span, *arguments) for span in spans[1:]]
    try:
        kernel(*spans[0], *arguments)
    finally:  # XLA may free the arrays as soon as this returns.
        futures.wait(others)
    for other in others:
        other.result()


def pool() -> futures.ThreadPoolExecutor:
    return _pool_of(os.getpid())


@functools.cache
def _pool_of(process: int) -> futures.ThreadPoolExecutor:
    # A forked process inherits the pool but not its threads.
    return futures.ThreadPoolExecutor(xla.cores(), "dre_jax_kernels")
