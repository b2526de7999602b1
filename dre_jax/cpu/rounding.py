"""A dense layer's three products with factors rounded to bfloat16, and sums in float32.

That is the one form in which XLA uses a CPU's bfloat16 instructions.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def dot_general(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    """As `flax.linen.Dense` calls it."""
    return _product(x.reshape(-1, len(kernel)), kernel).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _product(x: Array, kernel: Array) -> Array:
    return _dot(x, kernel)


def _with_residuals(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    rounded = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    return _dot(*rounded), rounded


def _gradients(residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    return _dot(gradient, kernel.T), _dot(x.T, gradient)


_product.defvjp(_with_residuals, _gradients)


def _dot(a: Array, b: Array) -> Array:
    rounded = (factor.astype(jnp.bfloat16) for factor in (a, b))
    return jnp.dot(*rounded, preferred_element_type=jnp.float32)
