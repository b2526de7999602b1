"""Spreading a compiled loop, or several small fits, over the cores."""

import functools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any

from threadpoolctl import ThreadpoolController

from dre_jax import xla

_MOST_FITS = 3  # At once, since each holds a copy of its data.
_own = threading.local()


def in_parallel(kernel: Callable[..., None], items: int, *arguments: Any) -> None:
    """Call ``kernel(first, last, *arguments)`` on spans that cover the items.

    No two items may write the same place, so that the result does not depend on the cores. A call
    from within a span stays on its core.
    """
    parts = 1 if getattr(_own, "is_in_span", False) else min(xla.cores(), items)
    if parts == 1:
        kernel(0, items, *arguments)
        return

    def run(part: int) -> None:
        _own.is_in_span = True
        try:
            kernel(items * part // parts, items * (part + 1) // parts, *arguments)
        finally:
            _own.is_in_span = False

    others = [pool().submit(run, part) for part in range(1, parts)]
    try:
        run(0)
    finally:  # XLA may free the arrays as soon as this returns.
        futures.wait(others)
    for other in others:
        other.result()


def side_by_side(fit: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Each on one core. On thin matrices, BLAS's own threads cost more than they give."""
    with (
        _libraries().limit(limits=1, user_api="blas"),
        futures.ThreadPoolExecutor(min(xla.cores(), _MOST_FITS)) as threads,
    ):
        return list(threads.map(fit, items))


@functools.cache
def _libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401 (only a BLAS that is loaded can be limited)

    return ThreadpoolController()


def pool() -> futures.ThreadPoolExecutor:
    return _pool_of(os.getpid())


@functools.cache
def _pool_of(process: int) -> futures.ThreadPoolExecutor:
    # A forked process inherits the pool but not its threads.
    return futures.ThreadPoolExecutor(xla.cores(), "dre_jax_kernels")
