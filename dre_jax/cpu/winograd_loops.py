"""The compiled loops of `winograd`: transforms of small squares, and matrix products."""

import enum
import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from dre_jax.cpu.compiling import compiled
from dre_jax.cpu.llvm import INDEX, inlined, pointers, prefetch
from dre_jax.cpu.training_loops import ROWS
from dre_jax.cpu.vectors import LANES, accumulate, pack

TILE = 4
SPAN = 6
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # They lose fewer digits than the usual 0, ±1, ±2.
_TERMS = 128  # Of a product at a time, so that its right factor stays in the first cache.
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class Kind(enum.Enum):
    """What is transformed into a spectrum, or what a spectrum is transformed to."""

    INPUT, OUTPUT, KERNEL, TO_OUTPUT, TO_KERNEL = range(5)


def _values(terms: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the points, and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


# A square s becomes matrix @ s @ matrix.T.
_MATRICES = {
    Kind.INPUT: np.linalg.inv(_values(SPAN)).T.round(12),
    Kind.OUTPUT: _values(TILE),
    Kind.KERNEL: _values(3),
    Kind.TO_OUTPUT: _values(TILE).T,
    Kind.TO_KERNEL: _values(3).T,
}


@compiled()
def transform(
    first: int, last: int, kind: int, pixels: Any, squares: Any, spectrum: Any, width: int
) -> None:
    """Between the rows of ``pixels`` that each of ``squares`` lists, and a row of ``spectrum``."""
    arrays = (pixels.ravel(), squares.ravel(), spectrum.ravel())
    channels = pixels.shape[1]
    for row in range(first, last):
        coming = min(row + 1, last - 1)
        for block in range(0, channels, width):
            for lane in range(0, width, LANES):
                start = block * len(squares) + row * width + lane
                places = (row * squares.shape[1], channels, block + lane, start, spectrum.shape[1])
                _transform_lanes(kind, arrays, (*places, coming * squares.shape[1]))


@compiled()
def multiply(
    first: int,
    last: int,
    a: Any,
    rows: Any,
    terms: Any,
    b: Any,
    out: Any,
    width: int,
    keep: bool,
    paired: bool,
) -> None:
    """For frequencies ``first`` to ``last``: out[r] = Σ a[rows[r] + terms[t]] * b[t]."""
    in_b = np.arange(len(terms)) * width
    step = rows[1] - rows[0]
    for frequency in range(first, last):
        product = (a[frequency], terms, b[frequency], in_b, out[frequency])
        for block in range(0, (out.shape[1] - LANES) // len(rows), width):
            for start in range(0, len(terms), _TERMS):
                end = min(start + _TERMS, len(terms))
                adds = int(keep or start > 0)
                for row in range(0, len(rows), ROWS):
                    factors = (rows[row], step, block * len(terms))
                    target = (block * len(rows) + row * width, width, adds)
                    accumulate(4, width, paired, product, (start, end, *factors, *target))


@compiled()
def pair_rows(first: int, last: int, spectrum: Any, width: int) -> None:
    """For frequencies ``first`` to ``last``, `pack` the rows in twos into the first half."""
    for values in spectrum[first:last]:
        for start in range(0, len(values) // 2 - LANES // 2, width):
            for at in range(start, start + width, LANES):
                pack(True, (values, values), (start + at, start + at + width, at))


@inlined
def _transform_lanes(_: Any, kind: Any, arrays: Any, places: Any) -> Any:
    """One square of `LANES` channels. A pixel numbered -1 reads as 0, and is not written."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pixels, squares, spectrum = pointers(context, builder, arrays, arguments[1])
        first, channels, channel, start, pitch, coming = cgutils.unpack_tuple(builder, arguments[2])
        zeros = cgutils.alloca_once_value(builder, _VECTOR(None))
        spare = cgutils.alloca_once(builder, _VECTOR)

        def address(array: Any, base: Any, count: Any, step: Any) -> Any:
            at = builder.gep(array, [builder.add(base, builder.mul(count, step))])
            return builder.bitcast(at, _VECTOR.as_pointer())

        def in_spectrum(place: int) -> Any:
            return address(spectrum, start, INDEX(place), pitch)

        def in_pixels(outside: Any, place: int) -> Any:
            pixel, later = (
                builder.sext(
                    builder.load(builder.gep(squares, [builder.add(at, INDEX(place))])), INDEX
                )
                for at in (first, coming)
            )
            # The CPU cannot foresee so many streams.
            prefetch(builder, address(pixels, channel, later, channels), 1)
            is_outside = builder.icmp_signed("<", pixel, INDEX(0))
            return builder.select(is_outside, outside, address(pixels, channel, pixel, channels))

        for name, matrix in _MATRICES.items():
            is_inward = len(matrix) == SPAN
            source = functools.partial(in_pixels, zeros) if is_inward else in_spectrum
            target = in_spectrum if is_inward else functools.partial(in_pixels, spare)
            with builder.if_then(builder.icmp_signed("==", arguments[0], INDEX(name.value))):
                _sandwich(builder, matrix, source, target)

    return types.void(kind, arrays, places), generate


def _sandwich(builder: Any, matrix: np.ndarray, source: Any, target: Any) -> None:
    def times(vectors: Any) -> list[Any]:
        add = functools.partial(builder.fadd, flags=["contract"])
        scaled = functools.partial(builder.fmul, flags=["contract"])
        return [
            functools.reduce(
                add, (scaled(v, _VECTOR(float(w))) for w, v in zip(row, vectors, strict=True) if w)
            )
            for row in matrix
        ]

    written, read = matrix.shape
    rows = [
        times([builder.load(source(row * read + column), align=4) for column in range(read)])
        for row in range(read)
    ]
    for column, vectors in enumerate(zip(*rows, strict=True)):
        for row, vector in enumerate(times(vectors)):
            builder.store(vector, target(row * written + column), align=4)
