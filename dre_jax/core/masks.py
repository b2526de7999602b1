"""Masks from scores: how many each layer keeps, and an exact top-k without a sort."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dre_jax.core.leaves import own_mesh

_ROW = 1024
_DIGIT_BITS = 4  # Of the thresholds, found in each pass over the scores.
Shapes = Mapping[str, tuple[int, ...]]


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
    with own_mesh(scores):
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
    bits = 8 * keys.dtype.itemsize
    keys = keys.ravel()
    zero = 0 * keys[0]  # Under vmap, it is then sharded as the keys are.
    threshold = _largest_where(lambda key: jnp.sum(keys >= key) >= count, bits - 1, zero)
    tied = keys == threshold
    spare = count - jnp.sum(keys > threshold)
    positions = jnp.arange(keys.size, dtype=jnp.int32)
    last = _largest_where(
        lambda end: jnp.sum(tied & (positions < end)) < spare,
        keys.size.bit_length(),
        zero.astype(jnp.int32),
    )
    return Cut(threshold, last)


def _largest_where(holds: Callable[[Array], Array], bits: int, zero: Array) -> Array:
    """The largest integer below ``2 ** bits`` for which the decreasing predicate holds."""

    def try_bit(index: Array, decided: Array) -> Array:
        candidate = decided | (jnp.ones((), zero.dtype) << (bits - 1 - index).astype(zero.dtype))
        return jnp.where(holds(candidate), candidate, decided)

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(bits), try_bit, zero)


# (each layer's float32 scores, how many it keeps) -> each layer's cut
Search = Callable[[Sequence[Array], Sequence[int]], list[Cut]]


def joint_search(scores: Sequence[Array], counts: Sequence[int]) -> list[Cut]:
    """One radix search over a table in which each layer fills whole rows."""
    layers = [
        jnp.pad(magnitude_bits(leaf).ravel(), (0, -leaf.size % _ROW), constant_values=-1)
        for leaf in scores
    ]
    keys = jnp.concatenate(layers).reshape(-1, _ROW)
    heights = np.array([layer.size // _ROW for layer in layers])
    starts = np.cumsum(heights) - heights
    owner = np.repeat(np.arange(len(layers), dtype=np.int32), heights)
    is_own = jnp.arange(len(layers))[:, None] == owner[None]
    wanted = np.array(counts, np.int32)

    def in_each_layer(flags: Array) -> Array:
        return jnp.where(is_own, flags.sum(axis=1, dtype=jnp.int32)[None], 0).sum(axis=1)

    def next_digit(thresholds: Array, shift: ArrayLike) -> tuple[Array, None]:
        steps = (keys - thresholds[owner, None]) >> shift
        digits = jnp.arange(1, 1 << _DIGIT_BITS, dtype=jnp.int32)
        keeps_enough = jax.vmap(lambda digit: in_each_layer(steps >= digit) >= wanted)(digits)
        return thresholds + (keeps_enough.sum(axis=0, dtype=jnp.int32) << shift), None

    shifts = np.arange(0, 31, _DIGIT_BITS, dtype=np.int32)[::-1]
    thresholds, _ = jax.lax.scan(next_digit, jnp.zeros(len(layers), jnp.int32), shifts)

    # Counting the ties through the whole table finds the row, then the column, of the last kept.
    ties = jnp.sum(keys == thresholds[owner, None], axis=1, dtype=jnp.int32)
    before = jnp.cumulative_sum(ties, include_initial=True)
    rank = before[starts] + wanted - in_each_layer(keys > thresholds[owner, None])
    rows = jnp.sum(before[None, 1:] < rank[:, None], axis=1)
    seen = before[rows, None] + jnp.cumsum(keys[rows] == thresholds[:, None], axis=1)
    lasts = (rows - starts) * _ROW + jnp.sum(seen < rank[:, None], axis=1)
    return [Cut(thresholds[layer], lasts[layer]) for layer in range(len(layers))]


def uniform(shapes: Shapes, density: float) -> dict[str, float]:
    return dict.fromkeys(shapes, density)


def erk(shapes: Shapes, density: float, cap: float = 1.0) -> dict[str, float]:
    """Erdős-Rényi-Kernel: a layer's density goes with sum(shape) / prod(shape), up to ``cap``."""
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    budget = density * sum(sizes.values())
    densities = dict.fromkeys(shapes, cap)
    sparse = list(shapes)
    while sparse:
        scale = budget / sum(sum(shapes[name]) for name in sparse)
        wanted = {name: scale * sum(shapes[name]) / sizes[name] for name in sparse}
        fullest = max(sparse, key=wanted.__getitem__)
        if wanted[fullest] <= cap:
            return densities | wanted
        sparse.remove(fullest)
        budget -= cap * sizes[fullest]
    return densities


def capped_erk(shapes: Shapes, density: float) -> dict[str, float]:
    """ERK up to a half, where a layer has the most masks to choose from. A full one has one."""
    return erk(shapes, density, cap=max(0.5, density))


ALLOCATIONS: Mapping[str, Callable[[Shapes, float], dict[str, float]]] = {
    "uniform": uniform,
    "erk": erk,
    "capped_erk": capped_erk,
}


def kept_counts(shapes: Shapes, density: float, allocation: str) -> dict[str, int]:
    """How many weights each kernel keeps."""
    densities = ALLOCATIONS[allocation](shapes, density)
    return {name: kept_count(math.prod(shapes[name]), densities[name]) for name in shapes}
