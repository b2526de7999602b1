"""BatchNorm with a hand-written gradient: one pass for the sums, and one that XLA fuses."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.cpu import training_loops
from dre_jax.cpu.ffi import custom_call
from dre_jax.threads import in_parallel

_BLOCK_ROWS = 256  # Longer sums lose digits in float32.
_LEAST_SHARED = 1 << 20  # Fewer numbers are summed before another thread has woken.


def statistics(x: Array) -> tuple[Array, Array]:
    """Each channel's mean and variance, as constants."""
    x = jax.lax.stop_gradient(x)
    mean, square = _means(x, x)
    return mean, jnp.maximum(square - mean**2, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def normalise(
    x: Array, mean: Array, variance: Array, scale: Array, bias: Array, epsilon: float
) -> Array:
    """Its gradient takes ``mean`` and ``variance`` to be the `statistics` of ``x``."""
    return (x - _like(x, mean)) * _like(x, scale * (variance + epsilon) ** -0.5) + _like(x, bias)


def _with_residuals(*arguments: Any) -> tuple[Array, Any]:
    return normalise(*arguments), arguments[:4]


def _gradients(epsilon: float, residuals: Any, gradient: Array) -> Any:
    x, mean, variance, scale = residuals
    inverse = (variance + epsilon) ** -0.5
    rows = x.size // x.shape[-1]
    level, product = _means(gradient, x)
    slope = (product - level * mean) * inverse
    # One multiply-add of x, so that XLA does not store the centred x of the forward pass.
    shift = slope * inverse * mean - level
    of_x = (gradient - x * _like(x, slope * inverse) + _like(x, shift)) * _like(x, scale * inverse)
    return of_x, None, None, rows * slope, rows * level


normalise.defvjp(_with_residuals, _gradients)


def _like(x: Array, by_channel: Array) -> Array:
    return jnp.broadcast_to(by_channel, x.shape)


def _means(a: Array, b: Array) -> tuple[Array, Array]:
    like = jax.ShapeDtypeStruct(a.shape[-1:], a.dtype)
    return tuple(_fill_means((like, like), a, b))


@custom_call
def _fill_means(a: np.ndarray, b: np.ndarray, plain: np.ndarray, products: np.ndarray) -> None:
    a = a.reshape(-1, len(plain))
    b = b.reshape(-1, len(plain))
    sums = np.zeros((-(-len(a) // _BLOCK_ROWS), 2, len(plain)), np.float32)
    if a.size < _LEAST_SHARED:
        training_loops.channel_sums(0, len(sums), a, b, sums)
    else:
        in_parallel(training_loops.channel_sums, len(sums), a, b, sums)
    plain[:], products[:] = sums.sum(axis=0, dtype=np.float64) / len(a)
