"""One float32 array as a few small ones: where it is not 0, and its values there."""

import math
import zlib
from collections.abc import Mapping

import numpy as np


def pack(array: np.ndarray) -> dict[str, np.ndarray]:
    """Lossless parts: ``positions`` if some values are 0, then ``values`` or their ``signs``."""
    values = np.asarray(array, np.float32).ravel()
    parts = {}
    if not values.all():
        # The bits are independent, so Huffman codes alone beat looking for repeats.
        deflate = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
        bits = np.packbits(values != 0).tobytes()
        parts["positions"] = np.frombuffer(deflate.compress(bits) + deflate.flush(), np.uint8)
        values = values[values != 0]
    if values.size > 1 and np.all(np.abs(values) == np.abs(values[0])):
        return parts | {"magnitude": np.abs(values[:1]), "signs": np.packbits(values < 0)}
    return parts | {"values": values}


def unpack(parts: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    size = math.prod(shape)
    kept = np.ones(size, bool)
    if "positions" in parts:
        bits = zlib.decompressobj().decompress(parts["positions"].tobytes(), size // 8 + 1)
        kept = np.unpackbits(np.frombuffer(bits, np.uint8), count=size).view(bool)
    array = np.zeros(size, np.float32)
    if "signs" in parts:
        negative = np.unpackbits(parts["signs"], count=int(kept.sum()))
        array[kept] = np.where(negative, -parts["magnitude"], parts["magnitude"])
    else:
        array[kept] = parts["values"]
    return array.reshape(shape)
