"""Matrix products in x86's 16-bit integer instructions, from AVX2 on.

The right factor is packed in panels of `COLUMNS` columns. Each 32-bit word of a panel holds the two
or four successive terms of a column that one lane multiplies and adds at once.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from dre_jax.cpu.compiling import compiled
from dre_jax.cpu.llvm import (
    FEATURES,
    INDEX,
    LANE,
    inlined,
    pointers,
    prefetch,
    row_start,
    spread,
    widest_vectors,
)

HAS_AVX2 = "+avx2" in FEATURES
HAS_VNNI = bool(FEATURES & {"+avx512vnni", "+avxvnni"})
# A tile's sums must fit in the registers: 32 wide ones, or 16 narrow ones.
_IS_WIDE = "+avx512vnni" in FEATURES or ("+avx512bw" in FEATURES and not HAS_VNNI)
_LANES, _VECTORS = (16, 4) if _IS_WIDE else (8, 2)
ROWS = 6
COLUMNS = _LANES * _VECTORS
# By Cauchy and Schwarz, the product of two vectors this long fits in 32 bits, rounding and all.
LONGEST = np.float32(46_200)
LARGEST = np.float32(32_767)
TINY = np.float32(1e-30)
# For calls from compiled code alone. Sums may be reordered, which vectorises them, and references
# are not counted, which would cost more than the work on a row.
vectorised = compiled(
    fastmath={"reassoc", "contract", "nsz", "arcp"},
    error_model="numpy",
    no_cfunc_wrapper=True,
    no_cpython_wrapper=True,
    _nrt=False,
)


@vectorised
def multiply(
    levels: Any, by_row: Any, panels: Any, by_column: Any, out: Any, at: int, keep: int
) -> None:
    """Into the columns of ``out`` from ``at`` on, adding to what is there if ``keep`` is 1."""
    rows = len(out)
    groups = panels.shape[1]
    width = out.shape[1]
    pitch = levels.shape[1] // 2
    for panel in range(len(panels)):
        arrays = (levels, by_row, panels[panel], by_column[panel], out[0, at + panel * COLUMNS :])
        for row in range(0, rows, ROWS):
            # Each tile asks memory for a part of the next panel.
            ahead = groups * (COLUMNS + 16 * (row // ROWS % (COLUMNS // 16)))
            _tile(arrays, (row, rows - 1, groups, pitch, width, ahead, keep))


@vectorised
def round_row(values: Any, levels: Any, by_row: Any) -> None:
    """So that ``values`` is near ``by_row[0] * levels + by_row[1]``."""
    widest_vectors()
    low, high = bounds(values)
    squares = np.float32(0)
    for at in range(len(values)):
        squares += values[at] * values[at]
    step = max(np.sqrt(squares) / LONGEST, max(high, -low) / LARGEST) + TINY
    inverse = np.float32(1) / step
    for at in range(len(values)):
        levels[at] = np.int32(np.rint(values[at] * inverse))
    # Which passes a NaN on.
    by_row[0] = step
    by_row[1] = squares * np.float32(0)


@vectorised
def bounds(values: Any) -> tuple[Any, Any]:
    """Of the values and 0. Floats of one sign are ordered as their bits, whose maxima vectorise."""
    widest_vectors()
    positive = np.int32(0)
    negative = np.uint32(1 << 31)
    for at in range(len(values)):
        value = np.float32(values[at])
        positive = max(positive, value.view(np.int32))
        negative = max(negative, value.view(np.uint32))
    return np.uint32(negative).view(np.float32), np.int32(positive).view(np.float32)


def store_scaled(builder: Any, total: Any, pair: Any, by_column: Any, out: Any, keep: Any) -> None:
    """A vector of one row's sums as floats, by the row's ``pair`` and the columns' scales."""
    real = ir.VectorType(ir.FloatType(), total.type.count)
    step, low = (
        spread(builder, builder.load(builder.gep(pair, [INDEX(at)])), real) for at in (0, 1)
    )
    places = [builder.gep(by_column, [INDEX(at * COLUMNS)]) for at in range(3)] + [out]
    places = [builder.bitcast(place, real.as_pointer()) for place in places]
    scale, summed, bias, before = (builder.load(place, align=4) for place in places)
    product = builder.fadd(
        builder.fmul(builder.sitofp(total, real), step), builder.fmul(low, summed)
    )
    product = builder.fadd(builder.fmul(product, scale), bias)
    is_kept = builder.icmp_signed("!=", keep, INDEX(0))
    builder.store(
        builder.select(is_kept, builder.fadd(product, before), product), places[-1], align=4
    )


def _add_products(builder: Any, total: Any, a: Any, b: Any) -> Any:
    def call(name: str, *terms: Any) -> Any:
        kind = ir.FunctionType(total.type, [term.type for term in terms])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), terms)

    if HAS_VNNI:
        return call(f"llvm.x86.avx512.vpdpwssd.{32 * _LANES}", total, a, b)
    name = "llvm.x86.avx512.pmaddw.d.512" if _IS_WIDE else "llvm.x86.avx2.pmadd.wd"
    halves = ir.VectorType(ir.IntType(16), 2 * _LANES)
    return builder.add(total, call(name, builder.bitcast(a, halves), builder.bitcast(b, halves)))


@inlined
def _tile(_: Any, arrays: Any, places: Any) -> Any:
    """`ROWS` x `COLUMNS` outputs. Rows past the last one repeat it, and are not stored."""
    whole = ir.VectorType(LANE, _LANES)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        levels, by_row, panel, by_column, out = pointers(context, builder, arrays, arguments[0])
        first, last, groups, pitch, width, ahead, keep = cgutils.unpack_tuple(builder, arguments[1])
        levels = builder.bitcast(levels, LANE.as_pointer())

        def store(row: Any, totals: list[Any]) -> None:
            pair = row_start(builder, by_row, row, INDEX(2))
            first = row_start(builder, out, row, width)
            for at, total in zip(range(0, COLUMNS, _LANES), totals, strict=True):
                scales, target = (builder.gep(each, [INDEX(at)]) for each in (by_column, first))
                store_scaled(builder, builder.load(total), pair, scales, target, keep)

        rows = [builder.add(first, INDEX(row)) for row in range(ROWS)]
        are_inside = [builder.icmp_signed("<=", row, last) for row in rows]
        read = [builder.select(a, row, last) for a, row in zip(are_inside, rows, strict=True)]
        totals = [
            [cgutils.alloca_once_value(builder, whole(None)) for _ in range(_VECTORS)] for _ in rows
        ]
        with cgutils.for_range(builder, groups) as loop:
            prefetch(
                builder,
                row_start(builder, builder.gep(panel, [ahead]), loop.index, INDEX(16)),
                1,
                level=2,
            )
            words = builder.bitcast(
                row_start(builder, panel, loop.index, INDEX(COLUMNS)), whole.as_pointer()
            )
            weights = [
                builder.load(builder.gep(words, [INDEX(at)]), align=4) for at in range(_VECTORS)
            ]
            for row, row_totals in zip(read, totals, strict=True):
                group = builder.load(
                    builder.gep(row_start(builder, levels, row, pitch), [loop.index])
                )
                for total, factor in zip(row_totals, weights, strict=True):
                    terms = builder.load(total), spread(builder, group, whole), factor
                    builder.store(_add_products(builder, *terms), total)
        for row, is_inside, row_totals in zip(rows, are_inside, totals, strict=True):
            with builder.if_then(is_inside, likely=True):
                store(row, row_totals)

    return types.void(arrays, places), generate
