"""The layers that the backbones share."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

kaiming_normal = nn.initializers.variance_scaling(2.0, "fan_in", "normal")


def conv(features: int, size: int, stride: int = 1, *, name: str) -> nn.Conv:
    """A square convolution without bias, padded evenly on all sides as in the papers."""
    return nn.Conv(
        features,
        (size, size),
        strides=stride,
        padding=size // 2,
        use_bias=False,
        kernel_init=kaiming_normal,
        conv_general_dilated=_pointwise_product if size == 1 else None,
        name=name,
    )


def dense(features: int, bias: bool, *, name: str) -> nn.Dense:
    return nn.Dense(features, use_bias=bias, kernel_init=kaiming_normal, name=name)


def batch_norm(train: bool, affine: bool, *, name: str) -> nn.BatchNorm:
    """BatchNorm, with a scale and shift only if ``affine``."""
    return nn.BatchNorm(
        use_running_average=not train,
        momentum=0.9,
        epsilon=1e-5,
        use_scale=affine,
        use_bias=affine,
        name=name,
    )


def _pointwise_product(
    inputs: Array, kernel: Array, strides: Sequence[int], *_: Any, **__: Any
) -> Array:
    # As a matrix product a 1 x 1 convolution is faster on CPUs, and stays one under vmap.
    if tuple(strides) != (1, 1):
        inputs = jax.lax.slice(inputs, (0, 0, 0, 0), inputs.shape, (1, *strides, 1))
    return jnp.tensordot(inputs, kernel[0, 0], 1)


_pointwise_product.is_plain_convolution = True  # type: ignore[attr-defined]
