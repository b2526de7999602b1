"""A dense 3 x 3 convolution and its weight gradient in a quarter of the multiplications.

This is Winograd's F(4 x 4, 3 x 3) (Lavin and Gray 2016). A tile of 4 x 4 outputs reads 6 x 6
inputs. In their *spectrum* the convolution is 36 matrix products over the channels, and not 144.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dre_jax import xla
from dre_jax.cpu import winograd_loops as loops
from dre_jax.cpu.training_loops import ROWS, WIDEST, aligned
from dre_jax.cpu.vectors import LANES
from dre_jax.cpu.winograd_loops import SPAN, TILE, Kind
from dre_jax.threads import in_parallel

_BLOCK_TILES = 128  # So many tiles' spectra stay in the cache.
_MOST_GROUPS = 8
_KERNEL_COST = 32  # Transforming the kernel costs as much as this many tiles,
_TILE_COST = 6  # and a tile as much as this many pixels of a plain convolution.


class _Spectrum(NamedTuple):
    """For each of the 36 frequencies, (channels / width, rows, width)."""

    values: np.ndarray
    rows: int
    channels: int
    width: int

    @classmethod
    def empty(cls, rows: int, channels: int) -> "_Spectrum":
        # The slack keeps the frequencies out of each other's lines of the cache.
        values = aligned(SPAN**2 * (rows * channels + LANES)).reshape(SPAN**2, -1)
        return cls(values, rows, channels, math.gcd(channels, WIDEST))

    def paired(self) -> "_Spectrum":
        """It takes this one's memory."""
        in_parallel(loops.pair_rows, SPAN**2, self.values, self.width)
        return self._replace(rows=self.rows // 2)

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's and each channel's part of an index."""
        block, within = np.divmod(np.arange(self.channels), self.width)
        return np.arange(self.rows) * self.width, block * self.rows * self.width + within


def pays(kernel: Sequence[int], strides: Sequence[int], outputs: Sequence[int]) -> bool:
    images, height, width, _ = outputs
    tiles = images * math.ceil(height / TILE) * math.ceil(width / TILE)
    is_cheaper = _TILE_COST * (tiles + _KERNEL_COST) < images * height * width
    return (*kernel[:2], *strides) == (3, 3, 1, 1) and is_cheaper


def convolve(x: np.ndarray, kernel: np.ndarray, corner: tuple[int, int], out: np.ndarray) -> None:
    """Fill ``out``. ``corner`` is the padding above and to the left of ``x``."""
    weights = _spectrum(Kind.KERNEL, kernel, _taps(kernel))
    blocks = _blocks(x.shape, out.shape, corner)

    def fill(first: int, last: int) -> None:
        for reads, writes in blocks[first:last]:
            inputs = _spectrum(Kind.INPUT, x, reads)
            sums = _Spectrum.empty(len(reads), out.shape[-1])
            _multiply(inputs, *inputs.places(), weights, sums, keep=False, paired=False)
            _transform(Kind.TO_OUTPUT, out, writes, sums)

    _share_out(fill, len(blocks))


def weight_gradient(
    x: np.ndarray, gradient: np.ndarray, corner: tuple[int, int], out: np.ndarray, paired: bool
) -> None:
    blocks = _blocks(x.shape, gradient.shape, corner)
    # A core sums whole groups of blocks. Their number follows from the shapes, not the cores.
    worthwhile = len(blocks) * _BLOCK_TILES // (4 * max(out.shape[2:]))
    groups = 1 << (min(max(worthwhile, 1), len(blocks), _MOST_GROUPS).bit_length() - 1)
    parts = np.empty((groups, *out.shape), out.dtype) if groups > 1 else out[None]

    def fill(first: int, last: int) -> None:
        sums = _Spectrum.empty(*out.shape[2:])
        for group in range(first, last):
            share = blocks[len(blocks) * group // groups : len(blocks) * (group + 1) // groups]
            for number, (reads, writes) in enumerate(share):
                inputs = _spectrum(Kind.INPUT, x, reads)
                outputs = _spectrum(Kind.OUTPUT, gradient, writes)
                if paired:
                    inputs = inputs.paired()
                    outputs = outputs.paired()
                tiles, channels = inputs.places()
                _multiply(inputs, channels, tiles, outputs, sums, keep=number > 0, paired=paired)
            _transform(Kind.TO_KERNEL, parts[group], _taps(out), sums)

    _share_out(fill, groups)
    if groups > 1:
        parts.sum(axis=0, out=out)


def _share_out(fill: Callable[[int, int], None], items: int) -> None:
    """Whole items to each core if there are enough, or else the steps within each."""
    if items >= xla.cores():
        in_parallel(fill, items)
    else:
        fill(0, items)


def _spectrum(kind: Kind, array: np.ndarray, squares: np.ndarray) -> _Spectrum:
    spectrum = _Spectrum.empty(len(squares), array.shape[-1])
    _transform(kind, array, squares, spectrum)
    return spectrum


def _transform(kind: Kind, array: np.ndarray, squares: np.ndarray, spectrum: _Spectrum) -> None:
    arrays = (array.reshape(-1, spectrum.channels), squares, spectrum.values)
    in_parallel(loops.transform, len(squares), kind.value, *arrays, spectrum.width)


def _multiply(
    a: _Spectrum,
    rows: np.ndarray,
    terms: np.ndarray,
    b: _Spectrum,
    out: _Spectrum,
    keep: bool,
    paired: bool,
) -> None:
    arrays = (a.values, rows, terms, b.values, out.values)
    in_parallel(loops.multiply, SPAN**2, *arrays, b.width, keep, paired)


def _taps(kernel: np.ndarray) -> np.ndarray:
    """For each input channel, its nine rows of the kernel."""
    return np.arange(9 * kernel.shape[2], dtype=np.int32).reshape(9, -1).T.copy()


def _blocks(
    inputs: tuple[int, ...], outputs: tuple[int, ...], corner: tuple[int, int]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The pixels that each tile of a block reads, and those that it writes."""
    grid = (outputs[0], *(math.ceil(side / TILE) for side in outputs[1:3]))
    reads = _squares(grid, inputs, SPAN, corner)
    writes = _squares(grid, outputs, TILE, (0, 0))
    starts = range(_BLOCK_TILES, len(reads), _BLOCK_TILES)
    return list(zip(np.split(reads, starts), np.split(writes, starts), strict=True))


@functools.lru_cache(maxsize=128)
def _squares(
    grid: tuple[int, ...], shape: tuple[int, ...], side: int, corner: tuple[int, int]
) -> np.ndarray:
    """(tiles, side²) numbers of pixels, or -1 outside the image. Empty tiles round up the count."""
    image, row, column, y, x = np.indices((*grid, side, side), sparse=True)
    y = row * TILE + y - corner[0]
    x = column * TILE + x - corner[1]
    inside = (y >= 0) & (y < shape[1]) & (x >= 0) & (x < shape[2])
    pixels = np.where(inside, (image * shape[1] + y) * shape[2] + x, -1).reshape(-1, side**2)
    return np.pad(pixels, ((0, -len(pixels) % ROWS), (0, 0)), constant_values=-1).astype(np.int32)
