"""Putting the compiled functions in the place of Flax's layers, in any module."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.kernels import convolution, normalisation
from dre_jax.kernels.vectors import LANES

# For smaller layers, leaving XLA costs more than it saves.
LEAST_MULTIPLY_ADDS = 30e6
LEAST_ACTIVATIONS = 2**19


def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """For `flax.linen.intercept_methods`, while training. Unusual layers are left as they are."""
    layer = context.module
    if context.method_name == "__call__" and len(args) == 1 and not kwargs:
        if type(layer) is nn.Conv and _is_plain_convolution(layer, args[0]):
            function = convolution.general_dilated
            twin = layer.clone(parent=None, name=None, conv_general_dilated=function)
            return twin.apply(layer.variables, args[0])
        if type(layer) is nn.BatchNorm and _is_plain_batch_norm(layer, args[0]):
            return _batch_norm(layer, args[0])
    return call(*args, **kwargs)


def _is_plain_convolution(layer: Any, x: Array) -> bool:
    kernel, own = layer.get_variable("params", "kernel"), layer.conv_general_dilated
    if not isinstance(kernel, Array) or kernel.ndim != 4 or x.ndim != 4:
        return False
    dilations = (layer.input_dilation or 1, layer.kernel_dilation or 1)
    positions = math.prod(x.shape[:3]) / np.prod(np.broadcast_to(layer.strides or 1, 2))
    return bool(
        (own is None or getattr(own, "is_plain_convolution", False))
        and layer.conv_general_dilated_cls is None
        and layer.feature_group_count == 1
        and all(np.all(np.equal(dilation, 1)) for dilation in dilations)
        and x.dtype == kernel.dtype == (layer.dtype or x.dtype) == jnp.float32
        and kernel.shape[2] % LANES == kernel.shape[3] % LANES == 0
        and positions * kernel.size >= LEAST_MULTIPLY_ADDS
    )


def _is_plain_batch_norm(layer: nn.BatchNorm, x: Array) -> bool:
    return (
        layer.use_running_average is False
        and layer.axis in (-1, x.ndim - 1)
        and layer.axis_name is None
        and layer.use_fast_variance
        and x.dtype == (layer.dtype or x.dtype) == jnp.float32
        and x.size >= LEAST_ACTIVATIONS
    )


def _batch_norm(layer: Any, x: Array) -> Array:
    mean, variance = normalisation.statistics(x)
    for name, value in (("mean", mean), ("var", variance)):
        old = layer.get_variable("batch_stats", name)
        layer.put_variable("batch_stats", name, layer.momentum * old + (1 - layer.momentum) * value)
    scale = layer.get_variable("params", "scale", jnp.ones_like(mean))
    bias = layer.get_variable("params", "bias", jnp.zeros_like(mean))
    return normalisation.normalise(x, mean, variance, scale, bias, layer.epsilon)
