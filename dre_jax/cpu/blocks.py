"""A transformer's frozen blocks, with their products in 16-bit integers.

Each column of a kernel has its own scale, and so has each row of the inputs. So no example depends
on another, and nothing is fitted on data. Sixteen bits are about as exact as float16.
"""

import functools
import importlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from dre_jax.cpu import ffi
from dre_jax.cpu.compiling import works

_HEAD_STEP = 64
_LAYERS = ("projections", "attention_out", "mlp_in", "mlp_out")
_PARTS = tuple(f"{name}_{part}" for name in _LAYERS for part in ("panels", "columns"))
Layer = tuple[np.ndarray, np.ndarray]


def covers(width: int, heads: int, hidden: int) -> bool:
    return not (width % (heads * _HEAD_STEP) or hidden % width)


@functools.cache
def is_available() -> bool:
    def attempt() -> None:
        side = _HEAD_STEP
        wide, square = (_packed((np.eye(side, n), np.zeros(n))) for n in (3 * side, side))
        pieces = tuple(part[None] for part in square)
        tokens = np.ones((1, 1, side), np.float32)
        _loops("block").blocks(tokens, (wide, square, pieces, pieces), 1, 1)

    return _loops("integer").HAS_AVX2 and works(attempt, "The 16-bit transformer block")


def packed(block: Mapping[str, Any], heads: int) -> dict[str, np.ndarray]:
    """A block's parameters as `apply` reads them, with its norms and gains in the kernels."""
    block = {path: np.asarray(array) for path, array in block.items()}

    def layer(name: str, norm: str = "", factor: Any = 1) -> Layer:
        kernel = block[f"{name}/kernel"] * factor
        bias = block[f"{name}/bias"] * factor
        if not norm:
            return kernel, bias
        return block[f"{norm}/scale"][:, None] * kernel, block[f"{norm}/bias"] @ kernel + bias

    def stacked(pieces: Iterable[Layer]) -> Iterator[np.ndarray]:
        return map(np.stack, zip(*(_packed(piece) for piece in pieces), strict=True))

    width = len(block["query/bias"])
    factors = {"query": 1 / math.log(2) / math.sqrt(width // heads), "key": 1, "value": 1}
    projections = [layer(name, "attention_norm", factor) for name, factor in factors.items()]
    kernels, biases = zip(*projections, strict=True)
    into = layer("mlp_in", "mlp_norm")
    out = layer("mlp_out", factor=block["mlp_gain"])
    # Shorter sums leave more bits for each term.
    pieces = [slice(at, at + width) for at in range(0, len(into[1]), width)]
    arrays = (
        *_packed((np.hstack(kernels), np.hstack(biases))),
        *_packed(layer("attention_out", factor=block["attention_gain"])),
        *stacked((into[0][:, piece], into[1][piece]) for piece in pieces),
        *stacked((out[0][piece], out[1] / len(pieces)) for piece in pieces),
    )
    return dict(zip(_PARTS, arrays, strict=True))


def apply(block: Mapping[str, Any], x: jax.Array, heads: int, epsilon: float) -> jax.Array:
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return _fill(like, x, np.array([heads, epsilon], np.float32), *(block[name] for name in _PARTS))


@ffi.custom_call
def _fill(x: np.ndarray, settings: np.ndarray, *others: np.ndarray) -> None:
    *arrays, out = others
    out[...] = x
    layers = tuple(zip(arrays[::2], arrays[1::2], strict=True))
    # On one core: each has images of its own.
    _loops("block").blocks(out, layers, int(settings[0]), settings[1])


def _packed(layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    kernel, bias = layer
    loops = _loops("integer")
    most = np.abs(kernel).max(axis=0)
    lengths = np.linalg.norm(kernel, axis=0)
    steps = np.maximum(lengths / loops.LONGEST, most / loops.LARGEST) + loops.TINY
    levels = np.rint(kernel / steps).astype(np.int16)
    panels = levels.reshape(len(kernel) // 2, 2, -1, loops.COLUMNS).transpose(2, 0, 3, 1)
    by_column = np.array([steps, levels.sum(axis=0), bias], np.float32)
    return (
        panels.copy().view(np.int32)[..., 0],
        by_column.reshape(3, -1, loops.COLUMNS).swapaxes(0, 1).copy(),
    )


def _loops(name: str) -> Any:
    return importlib.import_module(f"dre_jax.cpu.{name}_loops")  # They need Numba.
