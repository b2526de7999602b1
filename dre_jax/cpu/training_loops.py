"""A convolution and its gradients as compiled loops over flat float32 arrays.

``sources[tap, pixel]`` is the input pixel that one tap of one output pixel reads, or -1 in the
padding. That one table covers every size, stride and padding, in both directions.
"""

from typing import Any

import numpy as np
from llvmlite import binding

from dre_jax.cpu.compiling import compiled
from dre_jax.cpu.vectors import LANES, accumulate, fetch, pack, transpose

PIXELS = 64  # Of one tile of the output, or of half a paired one.
ROWS = 4  # Of a dense tile,
WIDEST = 64 if binding.get_host_cpu_features().get("avx512f") else 16  # which fills the registers.
_PANEL = 128  # So many rows of the output's gradient stay in the first cache.

_compiled = compiled()


@_compiled
def kept_entries(kernel: Any, backward: bool, most: int) -> Any:
    """The non-zero weights of (taps, in, out) by the channel that they write, if ``most`` or fewer.

    Returns where each channel's entries end, their values, and the rows that they read in a tile.
    """
    _, inputs, outputs = kernel.shape
    flat = kernel.ravel()
    kept = np.empty(most + outputs + 1, np.uint32)
    count = 0
    for row in range(0, flat.size, outputs):
        for at in range(np.uint64(row), np.uint64(row + outputs)):
            kept[np.uint64(count)] = at
            count += flat[at] != 0
        if count > most:
            return None
    kept = kept[:count]
    rows = kept // np.uint32(outputs)
    columns = kept % np.uint32(outputs)
    if backward:
        taps = rows // np.uint32(inputs)
        rows, columns = taps * np.uint32(outputs) + columns, rows % np.uint32(inputs)
    ends = np.zeros((inputs if backward else outputs) + 2, np.int64)
    for column in columns:
        ends[column + 2] += 1
    ends = np.cumsum(ends)
    values = np.empty(count, np.float32)
    offsets = np.empty(count, np.int32)
    for entry in range(count):
        place = ends[columns[entry] + 1]
        ends[columns[entry] + 1] += 1
        values[place] = flat[kept[entry]]
        offsets[place] = rows[entry] * PIXELS
    return ends[:-1], values, offsets


@_compiled
def convolve(
    first: int, last: int, x: Any, sources: Any, weights: Any, out: Any, width: int, paired: bool
) -> None:
    """Fill the tiles ``first`` to ``last`` of ``out`` from ``x``. Both are (pixels, channels).

    ``weights`` is what `kept_entries` returns. For a dense kernel, ``ends`` is empty and ``values``
    is (channels / ROWS, rows, ROWS). A tile is turned so that pixels run along the vectors, which
    makes each weight one multiply-add of a contiguous run. If ``paired``, a lane holds two pixels,
    and ``values`` is what `in_each_half` returns.
    """
    ends, values, offsets = weights
    taps = len(sources)
    inputs = x.shape[1]
    outputs = out.shape[1]
    size = PIXELS * (1 + paired)
    patches = aligned(taps * inputs * PIXELS)
    sums = aligned(LANES * size)
    places = np.arange(len(offsets), dtype=np.int32) * np.int32(1 + paired if len(ends) else ROWS)
    product = (values, places, patches, offsets, sums)
    gather = (x.ravel(), sources.ravel(), patches)
    spare = aligned(size * outputs)  # For a last tile that overhangs the output.
    sum_rows = np.arange(LANES, dtype=np.int32)
    for start in range(first * size, last * size, size):
        for tap in range(taps):
            for pixel in range(0, PIXELS, LANES):
                row = tap * sources.shape[1] + start + pixel
                for channel in range(0, inputs, LANES):
                    target = (tap * inputs + channel) * PIXELS + pixel
                    transpose(size - PIXELS, gather, (row, inputs, channel, target, PIXELS))
        tile = out[start : start + size].ravel()
        scatter = (sums, sum_rows, tile if len(tile) == len(spare) else spare)
        for block in range(0, outputs, LANES):
            if len(ends):
                for row in range(LANES):
                    begin = ends[block + row]
                    end = ends[block + row + 1]
                    where = (begin, end, 0, 1, 0, row * size, PIXELS, 0)
                    _fetch_part(out, start + size, size, block + row, outputs)
                    if len(x) == len(out):
                        _fetch_part(x, start + size, size, block + row, outputs)
                    if paired:
                        accumulate(2, 64, True, product, where)
                    else:
                        accumulate(1, 64, False, product, where)
            else:
                for row in range(0, LANES, ROWS):
                    for pixel in range(0, PIXELS, width):
                        own = (block + row) * len(offsets)
                        target = row * PIXELS + pixel
                        where = (0, len(offsets), own, 1, pixel, target, PIXELS, 0)
                        accumulate(4, width, False, product, where)
            for pixel in range(0, size, LANES):
                transpose(0, scatter, (0, size, pixel, pixel * outputs + block, outputs))
        if len(tile) < len(spare):
            for at in range(len(tile)):
                tile[at] = spare[at]


def in_each_half(values: np.ndarray) -> np.ndarray:
    """Each weight in bfloat16 twice: as the factor of a lane's first pixel, then of its second."""
    rounded = (values.view(np.uint32) + (1 << 15)) >> 16
    return np.stack([rounded, rounded << 16], axis=1).ravel().view(np.float32)


@_compiled
def weight_gradient(
    part: Any, x: Any, sources: Any, gradient: Any, out: Any, width: int, paired: bool
) -> None:
    """Fill ``out[:, top:bottom, left:right]`` of (taps, in, out), with these four as ``part``."""
    top, bottom, left, right = part
    taps, _, outputs = out.shape
    pixels = _PANEL * (1 + paired)
    columns = (right - left) // width
    tiles = (bottom - top) // ROWS
    # The spare row keeps the panels out of each other's lines of the cache.
    of_x = aligned((_PANEL + 1) * (bottom - top)).reshape(-1, _PANEL + 1, LANES)
    of_gradient = aligned((_PANEL + 1) * (right - left)).reshape(-1, _PANEL + 1, width)
    in_x = np.arange(_PANEL) * LANES
    in_gradient = np.arange(_PANEL) * width
    for start in range(0, len(gradient), pixels):
        rows = np.arange(start, min(start + pixels, len(gradient))).astype(np.int32)
        terms = _fill_panels(gradient, rows, left, paired, of_gradient)
        for tap in range(taps):
            _fill_panels(x, sources[tap, start : start + len(rows)], top, paired, of_x)
            for column in range(columns):
                product = (of_x, in_x, of_gradient[column], in_gradient, out[tap])
                for row in range(0, bottom - top, ROWS):
                    place = row // LANES * (_PANEL + 1) * LANES + row % LANES
                    target = (top + row) * outputs + left + column * width
                    where = (0, terms, place, 1, 0, target, outputs, int(start > 0))
                    accumulate(4, width, paired, product, where)
                    done = (tap * columns + column) * tiles + row // ROWS
                    _fetch_part(gradient, start + pixels, pixels, done, taps * columns * tiles)
                    if len(x) == len(gradient):
                        _fetch_part(x, start + pixels, pixels, done, taps * columns * tiles)


@compiled(inline="always")
def _fetch_part(array: Any, row: int, rows: int, part: int, parts: int) -> None:
    """One part of the rows that come next, so that memory is read while the products are summed."""
    start = row * array.shape[1]
    size = (rows * array.shape[1] // LANES // parts + 1) * LANES
    for at in range(start + part * size, min(start + (part + 1) * size, array.size), LANES):
        fetch((array,), at)


@_compiled
def _fill_panels(source: Any, rows: Any, channel: int, paired: bool, panels: Any) -> int:
    """From these rows, with each panel a span of channels. Returns how many rows it has."""
    count, height, width = panels.shape
    pitch = source.shape[1]
    step = 1 + paired
    for at in range(0, len(rows), step):
        first = rows[at] * pitch
        second = (rows[at + 1] if at + 1 < len(rows) else -1) * pitch
        for panel in range(count):
            for lane in range(0, width, LANES):
                read = channel + panel * width + lane
                write = (panel * height + at // step) * width
                pack(paired, (source, panels), (first + read, second + read, write + lane))
    return (len(rows) + paired) // step


@_compiled
def channel_sums(first: int, last: int, a: Any, b: Any, out: Any) -> None:
    """For blocks ``first`` to ``last`` of rows, the sums of ``a`` and of ``a * b`` by channel."""
    for block in range(first, last):
        plain = out[block, 0]
        products = out[block, 1]
        for row in range(block * len(a) // len(out), (block + 1) * len(a) // len(out)):
            for channel in range(a.shape[1]):
                plain[channel] += a[row, channel]
                products[channel] += a[row, channel] * b[row, channel]


@_compiled
def aligned(size: int) -> Any:
    memory = np.empty(size + LANES, np.float32)
    skipped = -np.int64(memory.ctypes.data // 4) % LANES
    return memory[skipped : skipped + size]
