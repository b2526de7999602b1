"""A 1 x 1 convolution as a matrix product, which is faster on CPUs and needs no Numba.

It is for CPUs alone: with a stride, it aborts the GPU compiler of JAX 0.11.
"""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """For `flax.linen.intercept_methods`."""
    layer = context.module
    is_call = context.method_name == "__call__" and len(args) == 1 and not kwargs
    if is_call and is_plain_convolution(layer, args[0]) and _is_pointwise(layer):
        return convolved_by(_product, layer, args[0])
    return call(*args, **kwargs)


def is_plain_convolution(layer: Any, x: Array) -> bool:
    if type(layer) is not nn.Conv or jnp.ndim(x) != 4:
        return False
    dilations = (layer.input_dilation or 1, layer.kernel_dilation or 1)
    return (
        getattr(layer.get_variable("params", "kernel"), "ndim", None) == 4
        and layer.conv_general_dilated is None
        and layer.conv_general_dilated_cls is None
        and layer.feature_group_count == 1
        and all(np.all(np.equal(dilation, 1)) for dilation in dilations)
    )


def convolved_by(function: Callable[..., Array], layer: nn.Conv, x: Array) -> Any:
    """The layer's result, with ``function`` in the place of `jax.lax.conv_general_dilated`."""
    twin = layer.clone(parent=None, name=None, conv_general_dilated=function)
    return twin.apply(layer.variables, x)


def _is_pointwise(layer: nn.Conv) -> bool:
    return tuple(np.ravel(layer.kernel_size)) == (1, 1) and layer.padding in (0, "SAME", "VALID")


def _product(inputs: Array, kernel: Array, strides: Sequence[int], *_: Any, **__: Any) -> Array:
    if tuple(strides) != (1, 1):
        inputs = jax.lax.slice(inputs, (0, 0, 0, 0), inputs.shape, (1, *strides, 1))
    return jnp.tensordot(inputs, kernel[0, 0], 1)
