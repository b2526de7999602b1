"""Masks from scores: exact top-k without a sort, or by sign."""

import numbers
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Cut(NamedTuple):
    """What is kept: magnitudes above ``threshold``, and those equal to it up to index ``last``."""

    threshold: Array  # The magnitude's bits as an integer, which are ordered like it.
    last: Array


def topk_mask(scores: ArrayLike, density: ArrayLike) -> Array:
    """A 0/1 mask of the largest ``|scores|``, with a straight-through gradient.

    It keeps exactly ``round(density * scores.size)`` entries, and at least one. Among equal
    scores the earliest are kept. The gradient is that of ``|scores|``, kept or not.

    Args:
        scores: An array of any shape, ranked as a whole.
        density: The share to keep, in (0, 1]. It may be traced.

    Returns:
        The mask, in the shape and floating-point type of ``scores``.

    >>> topk_mask(jnp.array([-3.0, 1.0, 2.0, 0.5]), 0.5).tolist()
    [1.0, 0.0, 1.0, 0.0]
    """
    scores = jnp.asarray(scores)
    if not jnp.issubdtype(scores.dtype, jnp.floating):
        scores = scores.astype(jnp.float32)
    if jnp.ndim(density) != 0:
        raise ValueError(f"density must be one number, got shape {jnp.shape(density)}")
    if isinstance(density, jax.core.Tracer):
        count = jnp.round(density * scores.size).astype(jnp.int32)
        return keep_largest(scores, jnp.clip(count, 1, scores.size))
    return keep_largest(scores, kept_count(scores.size, float(density)))  # type: ignore[arg-type]


def kept_count(size: int, density: float) -> int:
    """How many of ``size`` weights a layer keeps."""
    if not 0 < density <= 1:
        raise ValueError(f"density is the share kept and must be in (0, 1], got {density}")
    return max(1, round(size * density))


def keep_largest(scores: Array, count: int | Array) -> Array:
    """`topk_mask` by count."""
    if isinstance(count, numbers.Integral) and count >= scores.size:
        return _straight_through(scores, jnp.ones(scores.shape, bool))
    return keep_cut(scores, _search(magnitude_bits(scores), count))


def keep_cut(scores: Array, cut: Cut) -> Array:
    keys = magnitude_bits(scores)
    is_early = jnp.arange(keys.size, dtype=jnp.int32).reshape(keys.shape) <= cut.last
    return _straight_through(scores, (keys > cut.threshold) | ((keys == cut.threshold) & is_early))


def keep_positive(scores: Array) -> Array:
    """The mask of the scores above 0, with the scores' own gradient."""
    kept = (scores > 0).astype(scores.dtype)
    return kept + (scores - jax.lax.stop_gradient(scores))


def magnitude_bits(scores: Array) -> Array:
    magnitudes = jnp.abs(jax.lax.stop_gradient(scores))
    return jax.lax.bitcast_convert_type(magnitudes, jnp.dtype(f"int{8 * scores.dtype.itemsize}"))


@jax.custom_jvp
def _straight_through(scores: Array, kept: Array) -> Array:
    return kept.astype(scores.dtype)


@_straight_through.defjvp
def _straight_through_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # A score of exactly 0 counts as positive, or it could never move again.
    return _straight_through(*primals), jnp.where(primals[0] < 0, -tangents[0], tangents[0])


@jax.jit
def _search(keys: Array, count: Array) -> Cut:
    keys, bits = keys.ravel(), 8 * keys.dtype.itemsize
    threshold = _largest_where(lambda key: jnp.sum(keys >= key) >= count, bits - 1, keys.dtype)
    tied, spare = keys == threshold, count - jnp.sum(keys > threshold)
    positions = jnp.arange(keys.size, dtype=jnp.int32)
    last = _largest_where(
        lambda end: jnp.sum(tied & (positions < end)) < spare, keys.size.bit_length(), jnp.int32
    )
    return Cut(threshold, last)


def _largest_where(holds: Callable[[Array], Array], bits: int, dtype: jnp.dtype) -> Array:
    """The largest integer below ``2 ** bits`` for which the decreasing predicate holds."""

    def try_bit(index: Array, decided: Array) -> Array:
        candidate = decided | (jnp.ones((), dtype) << (bits - 1 - index).astype(dtype))
        return jnp.where(holds(candidate), candidate, decided)

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(bits), try_bit, jnp.zeros((), dtype))
