"""Frozen dense layers in 8-bit integers.

Each column of a kernel has its own scale, and each row of the inputs its own range, so no example
depends on another and nothing is fitted on data.
"""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from dre_jax.kernels import ffi, has_numba, works


@functools.cache
def is_available() -> bool:
    def attempt() -> None:
        params = packed({"/kernel": np.eye(64, dtype=np.float32), "/bias": np.zeros(64)})
        _product(np.ones((1, 64), np.float32), params["/packed"], params["/by_column"])

    is_possible = ffi.is_available() and has_numba() and _loops().HAS_VNNI
    return is_possible and works(attempt, "The 8-bit product")


def packed(params: Mapping[str, Any]) -> dict[str, Any]:
    """Each dense layer that suits the loop gets its kernel and bias as `intercept` reads them."""
    changed, group, columns = dict(params), _loops().GROUP, _loops().COLUMNS
    for path, kernel in params.items():
        layer, _, name = path.rpartition("/")
        if name != "kernel" or kernel.ndim != 2 or any(side % 64 for side in kernel.shape):
            continue
        scales = np.maximum(np.abs(changed.pop(path)).max(axis=0) / 127, 1e-30)
        levels = np.rint(kernel / scales).astype(np.int8)
        panels = levels.reshape(len(kernel) // group, group, -1, columns).transpose(2, 0, 3, 1)
        by_column = np.array([scales, levels.sum(axis=0), changed.pop(f"{layer}/bias")], np.float32)
        changed[f"{layer}/packed"] = panels.copy().view(np.int32)[..., 0]
        changed[f"{layer}/by_column"] = by_column.reshape(3, -1, columns).swapaxes(0, 1)
    return changed


def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """For `flax.linen.intercept_methods`."""
    layer = context.module
    is_dense = type(layer) is nn.Dense and context.method_name == "__call__"
    if is_dense and layer.has_variable("params", "packed"):
        params = layer.variables["params"]
        return _product(args[0], params["packed"], params["by_column"])
    return call(*args, **kwargs)


def _product(x: Any, panels: Any, by_column: Any) -> jax.Array:
    like = jax.ShapeDtypeStruct((len(x), len(panels) * panels.shape[2]), x.dtype)
    return _fill_product(like, x, panels, by_column)


@ffi.custom_call
def _fill_product(x: np.ndarray, *others: np.ndarray) -> None:
    _loops().multiply(x, *others)  # On one core: each has images of its own.


def _loops() -> Any:
    return importlib.import_module("dre_jax.kernels.integer_loops")  # It needs Numba.
