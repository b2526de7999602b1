"""Each layer's cut by NumPy's selection, which needs a few passes where bisection needs 31."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from dre_jax.core.masks import Cut
from dre_jax.cpu.ffi import custom_call
from dre_jax.threads import in_parallel

_SAMPLE_STEP = 61  # A prime, so that the sample covers all channels.


def cpu_search(scores: Sequence[Array], counts: Sequence[int]) -> list[Cut]:
    like = jax.ShapeDtypeStruct((len(scores), 2), np.int32)
    cuts = _select(like, np.array(counts, np.int32), *scores)
    return [Cut(cuts[layer, 0], cuts[layer, 1]) for layer in range(len(scores))]


@custom_call
def _select(counts: np.ndarray, *arrays: np.ndarray) -> None:
    *layers, cuts = arrays

    def fill(first: int, last: int) -> None:
        for index in range(len(layers)):
            if first <= middles[index] < last:
                cuts[index] = _cut(layers[index], counts[index])

    sizes = np.array([layer.size for layer in layers])
    middles = sizes.cumsum() - (sizes + 1) // 2
    in_parallel(fill, int(sizes.sum()))


def _cut(scores: np.ndarray, count: int) -> tuple[int, int]:
    keys = scores.ravel().view(np.int32) & 0x7FFFFFFF
    places = np.flatnonzero(keys >= _likely_floor(keys, count))
    if len(places) < count:
        places = np.arange(len(keys))
    keys = keys[places]
    largest = np.partition(keys, -count)[-count:]
    spare = np.count_nonzero(largest == largest[0])
    return largest[0], places[keys == largest[0]][spare - 1]


def _likely_floor(keys: np.ndarray, count: int) -> int:
    """From a sample, a key a little below the cut."""
    sample = keys[::_SAMPLE_STEP]
    expected = count / _SAMPLE_STEP
    rank = min(math.ceil(expected + 5 * math.sqrt(expected) + 5), len(sample))
    return np.partition(sample, -rank)[-rank]
