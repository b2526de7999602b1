"""Finding the cuts of all layers together, so that a GPU launches a few large kernels."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.core.masks import Cut, magnitude_bits

_ROW = 1024

# (each layer's float32 scores, how many it keeps) -> each layer's cut
Search = Callable[[Sequence[Array], Sequence[int]], list[Cut]]


def joint_search(scores: Sequence[Array], counts: Sequence[int]) -> list[Cut]:
    """One bisection over a table in which each layer fills whole rows."""
    layers = [
        jnp.pad(magnitude_bits(leaf).ravel(), (0, -leaf.size % _ROW), constant_values=-1)
        for leaf in scores
    ]
    keys = jnp.concatenate(layers).reshape(-1, _ROW)
    heights = np.array([layer.size // _ROW for layer in layers])
    ends, owner = np.cumsum(heights), np.repeat(np.arange(len(layers)), heights)
    starts, wanted = ends - heights, np.array(counts, np.int32)

    def running(flags: Array) -> Array:
        """How many are found before each row, and in all."""
        return jnp.cumulative_sum(flags.sum(axis=1, dtype=jnp.int32), include_initial=True)

    def in_each_layer(flags: Array) -> Array:
        before = running(flags)
        return before[ends] - before[starts]

    def try_bit(index: Array, thresholds: Array) -> Array:
        raised = thresholds | (1 << (30 - index))
        return jnp.where(in_each_layer(keys >= raised[owner, None]) >= wanted, raised, thresholds)

    zeros = jnp.zeros(len(layers), jnp.int32)
    thresholds = jax.lax.fori_loop(jnp.int32(0), jnp.int32(31), try_bit, zeros)

    # Counting the ties through the whole table finds the row, then the column, of the last kept.
    before = running(keys == thresholds[owner, None])
    rank = before[starts] + wanted - in_each_layer(keys > thresholds[owner, None])
    rows = jnp.sum(before[None, 1:] < rank[:, None], axis=1)
    seen = before[rows, None] + jnp.cumsum(keys[rows] == thresholds[:, None], axis=1)
    lasts = (rows - starts) * _ROW + jnp.sum(seen < rank[:, None], axis=1)
    return [Cut(thresholds[layer], lasts[layer]) for layer in range(len(layers))]
