"""Each layer's cut by NumPy's selection, which needs a few passes where bisection needs 31."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from dre_jax.core.masks import Cut
from dre_jax.kernels.ffi import custom_call


def cpu_search(scores: Sequence[Array], counts: Sequence[int]) -> list[Cut]:
    like = jax.ShapeDtypeStruct((len(scores), 2), np.int32)
    cuts = _select(like, np.array(counts, np.int32), *scores)
    return [Cut(cuts[layer, 0], cuts[layer, 1]) for layer in range(len(scores))]


@custom_call
def _select(counts: np.ndarray, *arrays: np.ndarray) -> None:
    *layers, cuts = arrays
    for scores, count, cut in zip(layers, counts, cuts, strict=True):
        keys = scores.ravel().view(np.int32) & 0x7FFFFFFF
        largest = np.partition(keys, -count)[-count:]
        spare = np.count_nonzero(largest == largest[0])
        cut[:] = largest[0], np.flatnonzero(keys == largest[0])[spare - 1]
