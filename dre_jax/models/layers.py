"""The layers that the backbones share."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

kaiming_normal = nn.initializers.variance_scaling(2.0, "fan_in", "normal")
# With a sixth of that variance, weights before a BatchNorm start turning six times as fast.
pytorch_default = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def conv(features: int, size: int, stride: int = 1, *, name: str) -> nn.Conv:
    """A square convolution without bias, padded evenly on all sides as in the papers."""
    return nn.Conv(
        features,
        (size, size),
        strides=stride,
        padding=size // 2,
        use_bias=False,
        kernel_init=kaiming_normal,
        name=name,
    )


def dense(features: int, bias: bool, *, name: str) -> nn.Dense:
    return nn.Dense(features, use_bias=bias, kernel_init=kaiming_normal, name=name)


def batch_norm(train: bool, affine: bool, *, name: str, epsilon: float = 1e-5) -> nn.BatchNorm:
    """BatchNorm, with a scale and shift only if ``affine``."""
    return nn.BatchNorm(
        use_running_average=not train,
        momentum=0.9,
        epsilon=epsilon,
        use_scale=affine,
        use_bias=affine,
        name=name,
    )


def halved(x: Array, train: bool) -> Array:
    """The maximum of each 2 x 2 pixels."""
    if not train:
        return nn.max_pool(x, (2, 2), strides=(2, 2), padding="SAME")
    # The gradient of max_pool is a slow scatter.
    count, height, width, channels = x.shape
    x = jnp.pad(x, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), constant_values=-jnp.inf)
    x = x.reshape(count, x.shape[1] // 2, 2, -1, 2, channels)
    rows = jnp.maximum(x[:, :, 0], x[:, :, 1])
    return jnp.maximum(rows[:, :, :, 0], rows[:, :, :, 1])


def attention(query: Array, key: Array, value: Array, bias: Array | None = None) -> Array:
    """Of arrays (batch, tokens, heads, width), in cuDNN's fused kernel where that takes them."""
    is_fused = bias is None and _cudnn_takes(jax.ShapeDtypeStruct(query.shape, query.dtype))
    return jax.nn.dot_product_attention(
        query, key, value, bias, implementation="cudnn" if is_fused else "xla"
    )


@functools.cache
def _cudnn_takes(query: jax.ShapeDtypeStruct) -> bool:
    """That depends on the card, cuDNN's version and the shape, and JAX does not fall back."""
    if jax.default_backend() != "gpu" or query.dtype != jnp.bfloat16:
        return False

    def total(x: Array) -> Array:
        return jax.nn.dot_product_attention(x, x, x, implementation="cudnn").sum()

    try:
        jax.jit(jax.grad(total)).lower(query).compile()
    except Exception:  # Each of its limits raises another kind.
        return False
    return True
