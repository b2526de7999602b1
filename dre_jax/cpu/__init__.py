"""Kernels for training and predicting on a CPU. They skip masked weights.

They only save time. The library calls the functions here alone, through `dre_jax.optional`, and
leaves the work to XLA wherever one gives None.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from dre_jax.core.masks import Search
from dre_jax.cpu import blocks, ffi, pointwise
from dre_jax.cpu.compiling import has_numba, works
from dre_jax.cpu.selection import cpu_search

prediction_layers = pointwise.intercept
packed_block = blocks.apply


def threshold_search() -> Search | None:
    return cpu_search if ffi.is_available() else None


def training_layers(rounds: bool) -> Callable[..., Any] | None:
    """A Flax interceptor. With ``rounds``, the factors of products are rounded to bfloat16."""
    layers = functools.partial(importlib.import_module, "dre_jax.cpu.layers")
    if _can_compile() and works(layers, "Numba"):
        return functools.partial(layers().intercept, rounds=rounds)
    return None


def features() -> set[str]:
    """The CPU's instruction sets, by LLVM's names."""
    return importlib.import_module("dre_jax.cpu.llvm").FEATURES if _can_compile() else set()


def block_packing(width: int, heads: int, hidden: int) -> Callable[[Any], Any] | None:
    """What turns a transformer block's parameters into the integers that `packed_block` reads."""
    if blocks.covers(width, heads, hidden) and _can_compile() and blocks.is_available():
        return functools.partial(blocks.packed, heads=heads)
    return None


def skipping_engine(network: Any, members: Any) -> Any:
    """Raises `Unsupported` for a network that it does not cover."""
    from dre_jax.cpu.sparse_engine import SparseEngine

    if not has_numba():
        return None
    engine = SparseEngine(network, members)
    return engine if works(engine.warm_up, "The sparse engine") else None


def _can_compile() -> bool:
    return ffi.is_available() and has_numba()
