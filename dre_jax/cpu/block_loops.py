"""A transformer's block over whole images, in loops that stay within one core's caches.

All products are in integers, and all else is in float32.
"""

import math
from typing import Any

import numpy as np

from dre_jax.cpu import amx_loops
from dre_jax.cpu.compiling import compiled
from dre_jax.cpu.integer_loops import (
    COLUMNS,
    LARGEST,
    LONGEST,
    ROWS,
    TINY,
    multiply,
    round_row,
    vectorised,
)
from dre_jax.cpu.llvm import widest_vectors

# For each literal, Numba would compile a function anew.
_NO = np.int64(0)
_YES = np.int64(1)
_ONE = np.float32(1)
_HALF = np.float32(0.5)
# Taylor's for exp(x log 2), which is within 2e-7 where |x| < 1/2. Highest power first.
_POWER = tuple(np.float32(np.log(2) ** n / np.prod(range(1, n + 1))) for n in range(6, -1, -1))
# Abramowitz and Stegun's 7.1.28, for x / sqrt(2): erfc is this to the power of -16, within 3e-7.
_TERMS = (0.0000430638, 0.0002765672, 0.0001520143, 0.0092705272, 0.0422820123, 0.0705230784, 1)
_ERFC = tuple(np.float32(each / 2 ** ((6 - n) / 2)) for n, each in enumerate(_TERMS))


def blocks(images: Any, layers: Any, heads: int, epsilon: float) -> None:
    """In place. ``layers`` holds each one's (panels, by_column), the MLP's two in pieces."""
    tokens, width = images.shape[1:]
    size = width // heads
    panels = -(-tokens // COLUMNS)
    value_panels = size // COLUMNS
    for_dense = (
        *(_aligned((tokens, width), np.int16) for _ in range(2)),
        *map(_aligned, [(tokens, 2), (tokens, 2), (tokens, 3 * width), (tokens, width)]),
    )
    for_attention = (
        _aligned((panels, size // 2, COLUMNS), np.int32),
        _aligned((value_panels, (tokens + 1) // 2, COLUMNS), np.int32),
        _aligned((ROWS, size), np.int16),
        _aligned((ROWS, panels * COLUMNS), np.int16),
        *map(
            _aligned, [(panels, 3, COLUMNS), (value_panels, 3, COLUMNS), (ROWS, panels * COLUMNS)]
        ),
        _aligned((ROWS, 2)),
    )
    for_amx = None
    if amx_loops.is_granted():
        for_amx = tuple(_aligned(shape, np.int32) for shape in amx_loops.room(tokens, width))
    for image in images:
        _block(image, layers, np.float32(epsilon), for_dense, for_attention, for_amx)


def _aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """Zeros that start on a cache line."""
    flat = np.zeros(math.prod(shape) + 64, dtype)
    return flat[-flat.ctypes.data % 64 // flat.itemsize :][: math.prod(shape)].reshape(shape)


@compiled(_nrt=False)
def _block(x: Any, layers: Any, epsilon: Any, room: Any, for_attention: Any, amx: Any) -> None:
    levels, inner_levels, by_row, by_inner_row, projected, inner = room
    _round_standardised(x, epsilon, inner[0], levels, by_row)
    _dense(levels, by_row, layers[0][0], layers[0][1], projected, _NO, amx)
    _attend(projected, inner, for_attention)
    for row in range(len(x)):
        round_row(inner[row], levels[row], by_row[row])
    _dense(levels, by_row, layers[1][0], layers[1][1], x, _YES, amx)
    _round_standardised(x, epsilon, inner[0], levels, by_row)
    for piece in range(len(layers[2][0])):
        _dense(levels, by_row, layers[2][0][piece], layers[2][1][piece], inner, _NO, amx)
        for row in range(len(x)):
            _gelu(inner[row])
            round_row(inner[row], inner_levels[row], by_inner_row[row])
        _dense(inner_levels, by_inner_row, layers[3][0][piece], layers[3][1][piece], x, _YES, amx)


@vectorised
def _dense(
    levels: Any, by_row: Any, panels: Any, by_column: Any, out: Any, keep: int, amx: Any
) -> None:
    if amx is None:
        multiply(levels, by_row, panels, by_column, out, _NO, keep)
    if amx is not None:  # Numba drops a branch only by its own condition.
        amx_loops.multiply(levels, by_row, panels, by_column, out, keep, amx)


@vectorised
def _round_standardised(x: Any, epsilon: Any, spare: Any, levels: Any, by_row: Any) -> None:
    widest_vectors()
    for row in range(len(x)):
        values = x[row]
        width = x.shape[1]
        total = np.float32(0)
        squares = np.float32(0)
        for at in range(width):
            total += values[at]
        for at in range(width):
            spare[at] = values[at] - total / np.float32(width)
            squares += spare[at] * spare[at]
        round_row(spare, levels[row], by_row[row])
        for at in range(2):
            by_row[row, at] /= np.sqrt(squares / np.float32(width) + epsilon)


@vectorised
def _attend(projected: Any, mixed: Any, room: Any) -> None:
    """From queries, keys and values side by side. The scores come out in units of log 2."""
    widest_vectors()
    keys, values, levels, weights, by_key, by_value, scores, by_row = room
    tokens, width = mixed.shape
    size = levels.shape[1]
    rounded = levels[0]
    for at in range(0, width, size):
        for token in range(tokens):
            panel = token // COLUMNS
            column = token % COLUMNS
            round_row(projected[token, width + at : width + at + size], rounded, by_row[0])
            by_key[panel, 0, column] = by_row[0, 0]
            words = rounded.view(np.int32)
            for pair in range(size // 2):
                keys[panel, pair, column] = words[pair]
        for panel in range(len(values)):
            _pack(projected, 2 * width + at + panel * COLUMNS, values[panel], by_value[panel])
        for start in range(0, tokens, ROWS):
            count = min(ROWS, tokens - start)
            for row in range(count):
                round_row(projected[start + row, at : at + size], levels[row], by_row[row])
            multiply(levels, by_row, keys, by_key, scores[:count], _NO, _NO)
            for row in range(count):
                by_row[row, 0] = _round_softmax(scores[row], tokens, weights[row])
            multiply(weights, by_row, values, by_value, mixed[start : start + count], at, _NO)


@vectorised
def _pack(matrix: Any, at: int, panel: Any, by_column: Any) -> None:
    """`COLUMNS` of its columns as a panel of 16-bit pairs.

    Their means become the bias, so that weights which round to 0 lose only what is particular.
    """
    widest_vectors()
    steps = by_column[0]
    means = by_column[2]
    for column in range(COLUMNS):
        steps[column] = means[column] = 0
    for row in range(len(matrix)):
        values = matrix[row, at:]
        for column in range(COLUMNS):
            means[column] += values[column] / np.float32(len(matrix))
    for row in range(len(matrix)):
        values = matrix[row, at:]
        for column in range(COLUMNS):
            steps[column] += (values[column] - means[column]) * (values[column] - means[column])
    for column in range(COLUMNS):
        steps[column] = np.sqrt(steps[column]) / LARGEST + TINY
    for pair in range(len(panel)):
        # An odd last row is doubled, and meets a weight of 0.
        low = matrix[2 * pair, at:]
        high = matrix[min(2 * pair + 1, len(matrix) - 1), at:]
        words = panel[pair]
        for column in range(COLUMNS):
            inverse = _ONE / steps[column]
            first = np.int32(np.rint((low[column] - means[column]) * inverse))
            second = np.int32(np.rint((high[column] - means[column]) * inverse))
            words[column] = first & 0xFFFF | second << 16


@vectorised
def _round_softmax(scores: Any, count: int, levels: Any) -> Any:
    """Of the first ``count`` scores; the other levels become 0. It gives the levels' step."""
    widest_vectors()
    for at in range(count, len(scores)):
        scores[at] = -np.inf
    ordered = np.int32(-(1 << 31))
    for at in range(len(scores)):  # As integers that rise with the floats, whose maxima vectorise.
        bits = np.float32(scores[at]).view(np.int32)
        ordered = max(ordered, np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF)))
    top = np.int32(ordered ^ (ordered >> 31 & 0x7FFFFFFF)).view(np.float32)
    total = np.float32(0)
    squares = np.float32(0)
    for at in range(len(scores)):
        x = max(scores[at] - top, np.float32(-60))
        whole = np.rint(x)
        power = np.float32(0)
        for coefficient in _POWER:
            power = power * (x - whole) + coefficient
        scores[at] = power = power * np.int32((np.int32(whole) + 127) << 23).view(np.float32)
        total += power
        squares += power * power
    inverse = min(LONGEST / np.sqrt(squares), LARGEST)
    for at in range(len(scores)):
        levels[at] = np.int32(np.rint(scores[at] * inverse))
    return _ONE / (inverse * total)


@vectorised
def _gelu(values: Any) -> None:
    widest_vectors()
    for at in range(len(values)):
        x = values[at]
        root = np.float32(0)
        for coefficient in _ERFC:
            root = root * min(abs(x), np.float32(6)) + coefficient
        for _ in range(4):
            root *= root
        values[at] = max(x, np.float32(0)) - min(abs(x), np.float32(6)) * _HALF / root
