"""Putting the compiled functions in the place of Flax's layers, in any module."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.cpu import convolution, normalisation, rounding
from dre_jax.cpu.pointwise import convolved_by, is_plain_convolution
from dre_jax.cpu.vectors import LANES

# For smaller layers, leaving XLA costs more than it saves.
LEAST_MULTIPLY_ADDS = 30e6
LEAST_ACTIVATIONS = 2**19


def intercept(
    call: Callable[..., Any], args: Any, kwargs: Any, context: Any, rounds: bool = False
) -> Any:
    """For `flax.linen.intercept_methods`, while training. Unusual layers are left as they are.

    ``rounds`` is for the precision "bfloat16_products".
    """
    layer = context.module
    if context.method_name == "__call__" and len(args) == 1 and not kwargs:
        if is_plain_convolution(layer, args[0]) and _suits_the_loops(layer, args[0]):
            function = functools.partial(convolution.general_dilated, rounds=rounds)
            return convolved_by(function, layer, args[0])
        if rounds and type(layer) is nn.Dense and _is_large_and_plain(layer, args[0]):
            twin = layer.clone(parent=None, name=None, dot_general=rounding.dot_general)
            return twin.apply(layer.variables, args[0])
        if type(layer) is nn.BatchNorm and _is_plain_batch_norm(layer, args[0]):
            return _batch_norm(layer, args[0])
    return call(*args, **kwargs)


def _suits_the_loops(layer: Any, x: Array) -> bool:
    kernel = layer.get_variable("params", "kernel")
    positions = math.prod(x.shape[:3]) / np.prod(np.broadcast_to(layer.strides or 1, 2))
    return bool(
        x.dtype == kernel.dtype == (layer.dtype or x.dtype) == jnp.float32
        and kernel.shape[2] % LANES == kernel.shape[3] % LANES == 0
        and positions * kernel.size >= LEAST_MULTIPLY_ADDS
        and convolution.loops_work()
    )


def _is_large_and_plain(layer: nn.Dense, x: Array) -> bool:
    return (
        layer.dot_general is layer.dot_general_cls is layer.precision is None
        and x.dtype == (layer.dtype or x.dtype) == layer.param_dtype == jnp.float32
        and x.size * layer.features >= LEAST_MULTIPLY_ADDS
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
