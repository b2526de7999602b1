"""The compiled convolution as a differentiable JAX function.

Only the weight gradient is dense: the forward pass and the input gradient skip zero weights.
"""

import functools
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax import xla
from dre_jax.cpu import training_loops, winograd
from dre_jax.cpu.compiling import works
from dre_jax.cpu.ffi import custom_call
from dre_jax.cpu.vectors import HAS_PAIRS, LANES
from dre_jax.threads import in_parallel

# Above these shares of kept weights, multiplying by the zeros is faster than skipping them.
_MOST_KEPT = 0.3
_MOST_KEPT_BESIDE_WINOGRAD = 0.1

Pairs = tuple[tuple[int, int], ...]


class _Layer(NamedTuple):
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    kernel: tuple[int, ...]
    stride_y: int
    stride_x: int
    top: int
    left: int
    paired: bool  # Whether factors may be rounded to bfloat16, two in a lane.

    def suits_winograd(self) -> bool:
        return winograd.pays(self.kernel, (self.stride_y, self.stride_x), self.outputs)


def general_dilated(
    x: Array, kernel: Array, strides: Any, padding: Any, rounds: bool = False, **_: Any
) -> Array:
    """`convolve`, called as Flax calls `jax.lax.conv_general_dilated`."""
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
    padding = tuple(map(tuple, padding))
    if (*kernel.shape[:2], *strides) == (5, 5, 2, 2) and set(padding) == {(2, 2)}:
        return convolve(_phases(x, 1), _phases(kernel, 0), (1, 1), ((1, 1), (1, 1)), rounds)
    return convolve(x, kernel, tuple(strides), padding, rounds)


def _phases(array: Array, axis: int) -> Array:
    """Each 2 x 2 pixels as one of four times the channels. A 5 x 5 kernel becomes 3 x 3."""
    odd = [(0, side % 2 if at in (axis, axis + 1) else 0) for at, side in enumerate(array.shape)]
    array = jnp.pad(array, odd)
    before = array.shape[:axis]
    height, width, channels, *after = array.shape[axis:]
    split = array.reshape(*before, height // 2, 2, width // 2, 2, channels, *after)
    return split.swapaxes(axis + 1, axis + 2).reshape(*before, height // 2, width // 2, -1, *after)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def convolve(
    x: Array, kernel: Array, strides: tuple[int, int], padding: Pairs, rounds: bool
) -> Array:
    """Convolve (N, H, W, in) with (height, width, in, out). Channels are multiples of `LANES`.

    ``rounds`` lets factors be rounded to bfloat16 wherever that is faster.
    """
    sides = [
        (side + sum(padding[axis]) - kernel.shape[axis]) // strides[axis] + 1
        for axis, side in enumerate(x.shape[1:3])
    ]
    like = jax.ShapeDtypeStruct((len(x), *sides, kernel.shape[3]), x.dtype)
    return _forward(like, _settings(strides, padding, rounds), x, kernel)


@functools.cache
def loops_work() -> bool:
    """They are compiled now, while XLA's convolution can still take their place."""

    def attempt() -> None:
        x: Any = np.ones((1, 32, 32, LANES), np.float32)
        for side in (1, 3):
            kernel = np.ones((side, side, LANES, LANES), x.dtype)
            padding = (side // 2,) * 2
            with jax.ensure_compile_time_eval():
                jax.block_until_ready(_gradients((1, 1), (padding,) * 2, True, (x, kernel), x))

    return works(attempt, "The compiled convolution")


def _with_residuals(x: Array, kernel: Array, *settings: Any) -> tuple[Array, Any]:
    return convolve(x, kernel, *settings), (x, kernel)


def _gradients(strides: Any, padding: Pairs, rounds: bool, residuals: Any, gradient: Array) -> Any:
    likes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in residuals]
    return tuple(_backward(likes, _settings(strides, padding, rounds), *residuals, gradient))


convolve.defvjp(_with_residuals, _gradients)


def _settings(strides: Sequence[int], padding: Pairs, rounds: bool) -> np.ndarray:
    return np.array([*strides, padding[0][0], padding[1][0], rounds and HAS_PAIRS], np.int32)


@custom_call
def _forward(settings: np.ndarray, x: np.ndarray, kernel: np.ndarray, out: np.ndarray) -> None:
    _apply(_Layer(x.shape, out.shape, kernel.shape, *settings.tolist()), x, kernel, out, False)


@custom_call
def _backward(
    settings: np.ndarray,
    x: np.ndarray,
    kernel: np.ndarray,
    gradient: np.ndarray,
    of_x: np.ndarray,
    of_kernel: np.ndarray,
) -> None:
    layer = _Layer(x.shape, gradient.shape, kernel.shape, *settings.tolist())
    _input_gradient(layer, gradient, kernel, of_x)
    if layer.suits_winograd():
        corner = layer.top, layer.left
        winograd.weight_gradient(x, gradient, corner, of_kernel, bool(layer.paired))
    else:
        _weight_gradient(layer, x, gradient, of_kernel)


def _weight_gradient(layer: _Layer, x: np.ndarray, gradient: np.ndarray, out: np.ndarray) -> None:
    """Each core takes some input channels, and if those are few, only some output channels."""
    inputs, outputs = out.shape[2:]
    width = math.gcd(outputs, training_loops.WIDEST)
    by_tap = out.reshape(-1, inputs, outputs)
    arrays = (_by_pixel(x), _sources(layer)[0], _by_pixel(gradient), by_tap)

    def spans(channels: int, step: int, most: int) -> list[tuple[int, int]]:
        count = min(channels // step, most)
        return list(pairwise(channels // step * at // count * step for at in range(count + 1)))

    def fill(first: int, last: int) -> None:
        for part in parts[first:last]:
            training_loops.weight_gradient(part, *arrays, width, bool(layer.paired))

    down = spans(inputs, LANES, xla.cores())
    across = spans(outputs, width, xla.cores() // len(down))
    parts = [(*rows, *columns) for rows in down for columns in across]
    in_parallel(fill, len(parts))


def _input_gradient(
    layer: _Layer, gradient: np.ndarray, kernel: np.ndarray, out: np.ndarray
) -> None:
    """With a stride, only some taps reach each phase of the pixels, which is a layer of its own."""
    down = layer.stride_y
    across = layer.stride_x
    if down == across == 1:
        _apply(layer, gradient, kernel, out, True)
        return
    for y, x in np.ndindex(down, across):
        top, tap_y = divmod(y + layer.top, down)
        left, tap_x = divmod(x + layer.left, across)
        taps = kernel[tap_y::down, tap_x::across].copy()
        phase = out[:, y::down, x::across]
        if taps.size and phase.size:
            sums = np.empty(phase.shape, out.dtype)
            part = _Layer(sums.shape, gradient.shape, taps.shape, 1, 1, top, left, layer.paired)
            _apply(part, gradient, taps, sums, True)
            phase[...] = sums
        else:
            phase[...] = 0


def _apply(
    layer: _Layer, x: np.ndarray, kernel: np.ndarray, out: np.ndarray, backward: bool
) -> None:
    most = kernel.size * (_MOST_KEPT_BESIDE_WINOGRAD if layer.suits_winograd() else _MOST_KEPT)
    by_tap = kernel.reshape(-1, *kernel.shape[2:])
    weights = training_loops.kept_entries(by_tap, backward, int(most))
    if weights is None and layer.suits_winograd():
        if backward:
            turned = kernel[::-1, ::-1].swapaxes(2, 3).copy()
            winograd.convolve(x, turned, (2 - layer.top, 2 - layer.left), out)
        else:
            winograd.convolve(x, kernel, (layer.top, layer.left), out)
        return
    sources = _sources(layer)[backward]
    paired = bool(layer.paired) and weights is not None
    if paired:
        weights = weights[0], training_loops.in_each_half(weights[1]), weights[2]
    if weights is None:
        matrix = by_tap.swapaxes(1, 2) if backward else by_tap
        grouped = matrix.reshape(
            -1, out.shape[-1] // training_loops.ROWS, training_loops.ROWS
        ).swapaxes(0, 1)
        offsets = np.arange(grouped.shape[1], dtype=np.int32) * training_loops.PIXELS
        weights = np.empty(0, np.int64), grouped.ravel(), offsets
    tiles = math.ceil(math.prod(out.shape[:3]) / training_loops.PIXELS / (1 + paired))
    arrays = (_by_pixel(x), sources, weights, _by_pixel(out))
    in_parallel(training_loops.convolve, tiles, *arrays, training_loops.WIDEST, paired)


@functools.lru_cache(maxsize=256)
def _sources(layer: _Layer) -> tuple[np.ndarray, np.ndarray]:
    """For each tap: what each output pixel reads, and which output reads each input pixel."""
    inputs, outputs, kernel, stride_y, stride_x, top, left, _ = layer
    size = kernel[:2]
    tap_y, tap_x, image, y, x = np.indices((*size, *outputs[:3]), sparse=True)
    y = y * stride_y + tap_y - top
    x = x * stride_x + tap_x - left
    inside = (y >= 0) & (y < inputs[1]) & (x >= 0) & (x < inputs[2])
    read = np.where(inside, (image * inputs[1] + y) * inputs[2] + x, -1).reshape(
        math.prod(size), -1
    )
    tap, pixel = np.nonzero(read >= 0)

    def table(shape: tuple[int, ...], pixels: np.ndarray, starts: np.ndarray) -> np.ndarray:
        tiles = 2 * math.ceil(math.prod(shape[:3]) / training_loops.PIXELS / 2)
        filled = np.full((len(read), tiles * training_loops.PIXELS), -1, np.int32)
        filled[tap, pixels] = starts
        return filled

    return table(outputs, pixel, read[tap, pixel]), table(inputs, read[tap, pixel], pixel)


def _by_pixel(images: np.ndarray) -> np.ndarray:
    return images.reshape(-1, images.shape[-1])
