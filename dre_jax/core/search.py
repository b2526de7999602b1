"""Finding the cuts of all layers together, so that a GPU launches a few large kernels."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.core.masks import Cut, magnitude_bits

_ROW = 1024
_DIGIT_BITS = 4  # Of the thresholds, found in each pass over the scores.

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

    def next_digit(thresholds: Array, shift: Array) -> tuple[Array, None]:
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
