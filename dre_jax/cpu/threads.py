"""Spreading a compiled loop over the cores."""

import functools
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
    others = [_pool().submit(kernel, *span, *arguments) for span in spans[1:]]
    try:
        kernel(*spans[0], *arguments)
    finally:  # XLA may free the arrays as soon as this returns.
        futures.wait(others)
    for other in others:
        other.result()


@functools.cache
def _pool() -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(xla.cores())
