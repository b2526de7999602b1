"""Large arrays in an ONNX graph, stored in fewer bytes. Runtimes unpack them as they load it."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from onnx import TensorProto

from dre_jax.inference.packing import in_8_bits

_SMALL = 4096
_MOST_DROPPED = 1 / 4  # Beyond that, listing the places saves nothing.


def compact(write: Callable[..., str], array: np.ndarray, common: Iterable[np.ndarray]) -> Any:
    """Nodes that give the array, if it is a masked copy of a ``common`` one or has few bits."""
    if array.dtype != np.float32 or array.size < _SMALL:
        return None
    for whole in (each for each in common if each.shape == array.shape):
        dropped = np.flatnonzero(array != whole)
        if 0 < len(dropped) < _MOST_DROPPED * array.size and not array.ravel()[dropped].any():
            places = dropped.astype(np.int32)[None]
            zeros = write("Cast", np.zeros(places.shape, np.int8), to=TensorProto.FLOAT)
            masked = write(
                "ScatterElements", write("Reshape", whole, [1, -1]), places, zeros, axis=1
            )
            return write("Reshape", masked, list(array.shape))
    steps, scales = in_8_bits(array)
    if array.ndim > 1 and np.allclose(steps * scales, array, rtol=1e-6, atol=0):
        return write("Mul", write("Cast", steps, to=TensorProto.FLOAT), scales)
    with np.errstate(over="ignore"):
        is_half = np.array_equal(halved := array.astype(np.float16), array)
    return write("Cast", halved, to=TensorProto.FLOAT) if is_half else None
