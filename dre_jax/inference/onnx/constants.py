"""Large arrays in an ONNX graph, stored in fewer bytes. Runtimes unpack them as they load it."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from onnx import TensorProto

from dre_jax.inference.packing import in_8_bits

_SMALL = 4096
# Each byte's bits. Not every runtime can shift them.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32)


def compact(write: Callable[..., str], array: np.ndarray, common: Iterable[np.ndarray]) -> Any:
    """Nodes that give the array, if it is a masked copy of a ``common`` one or has few bits."""
    if array.dtype != np.float32 or array.size < _SMALL:
        return None
    for whole in (each.reshape(array.shape) for each in common if each.size == array.size):
        is_kept = array == whole
        if not (is_kept.all() or array[~is_kept].any() or array.size % 8):
            packed = np.packbits(is_kept).view(np.int8)[None]  # OpenCV misreads unsigned bytes.
            mask = write("Gather", _BITS, write("Cast", packed, to=TensorProto.INT32))
            return write("Mul", whole, write("Reshape", mask, list(array.shape)))
    steps, scales = in_8_bits(array)
    if array.ndim > 1 and np.allclose(steps * scales, array, rtol=1e-6, atol=0):
        return write("Mul", write("Cast", steps, to=TensorProto.FLOAT), scales)
    with np.errstate(over="ignore"):
        is_half = np.array_equal(halved := array.astype(np.float16), array)
    return write("Cast", halved, to=TensorProto.FLOAT) if is_half else None
