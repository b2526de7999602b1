"""The compiled loop of `integers`: a matrix product in x86's VNNI instructions."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from dre_jax.kernels import compiled
from dre_jax.kernels.llvm import FEATURES, INDEX, LANE, inlined, pointers, spread

HAS_VNNI = bool(FEATURES & {"+avx512vnni", "+avxvnni"})
# A tile's sums must fit in the registers: 32 wide ones, or 16 narrow ones.
_LANES, _VECTORS = (16, 4) if "+avx512vnni" in FEATURES else (8, 2)
ROWS, COLUMNS = 6, _LANES * _VECTORS
GROUP = 4  # Terms that one lane multiplies and adds at once.


@compiled()
def multiply(x: Any, packed: Any, by_column: Any, out: Any) -> None:
    """Round each row of ``x`` to 256 levels, and multiply."""
    levels, by_row = np.empty(x.shape, np.uint8), np.empty((len(x), 2), np.float32)
    for row in range(len(x)):
        values, rounded = x[row], levels[row]
        low, high = _bounds(values)
        step = max((high - low) / np.float32(255), np.float32(1e-30))
        by_row[row, 0], by_row[row, 1], inverse = step, low, np.float32(1) / step
        for at in range(len(values)):
            rounded[at] = np.int32((values[at] - low) * inverse + np.float32(0.5))
    groups, width = x.shape[1] // GROUP, out.shape[1]
    for panel in range(len(packed)):
        arrays = (levels, by_row, packed[panel], by_column[panel], out[0, panel * COLUMNS :])
        for row in range(0, len(x), ROWS):
            _tile(arrays, (row, len(x) - 1, groups, width))


@compiled()
def _bounds(values: Any) -> tuple[Any, Any]:
    """Of the values and 0. Floats of one sign are ordered as their bits, whose maxima vectorise."""
    signed, unsigned = values.view(np.int32), values.view(np.uint32)
    positive, negative = np.int32(0), np.uint32(1 << 31)
    for at in range(len(values)):
        positive, negative = max(positive, signed[at]), max(negative, unsigned[at])
    return np.uint32(negative).view(np.float32), np.int32(positive).view(np.float32)


@inlined
def _tile(_: Any, arrays: Any, places: Any) -> Any:
    """`ROWS` x `COLUMNS` outputs. Rows past the last one repeat it."""
    whole, real = ir.VectorType(LANE, _LANES), ir.VectorType(ir.FloatType(), _LANES)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        levels, by_row, panel, by_column, out = pointers(context, builder, arrays, arguments[0])
        first, last, groups, width = cgutils.unpack_tuple(builder, arguments[1])
        levels = builder.bitcast(levels, LANE.as_pointer())
        add_products = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(whole, [whole] * 3),
            f"llvm.x86.avx512.vpdpbusd.{32 * _LANES}",
        )

        def start(array: Any, row: Any, pitch: Any) -> Any:
            return builder.gep(array, [builder.mul(row, pitch)])

        def vectors(address: Any, kind: Any) -> list[Any]:
            base = builder.bitcast(address, kind.as_pointer())
            return [builder.gep(base, [INDEX(at)]) for at in range(_VECTORS)]

        def loaded(array: Any, row: Any, kind: Any) -> list[Any]:
            addresses = vectors(start(array, row, INDEX(COLUMNS)), kind)
            return [builder.load(address, align=4) for address in addresses]

        rows = [builder.add(first, INDEX(row)) for row in range(ROWS)]
        rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
        totals = [
            [cgutils.alloca_once_value(builder, whole(None)) for _ in range(_VECTORS)] for _ in rows
        ]
        with cgutils.for_range(builder, groups) as loop:
            weights = loaded(panel, loop.index, whole)
            for row, row_totals in zip(rows, totals, strict=True):
                group = builder.load(builder.gep(start(levels, row, groups), [loop.index]))
                for total, factor in zip(row_totals, weights, strict=True):
                    terms = [builder.load(total), spread(builder, group, whole), factor]
                    builder.store(builder.call(add_products, terms), total)
        for row, row_totals in zip(rows, totals, strict=True):
            pair = start(by_row, row, INDEX(2))
            step, low = (
                spread(builder, builder.load(builder.gep(pair, [INDEX(at)])), real) for at in (0, 1)
            )
            columns = (loaded(by_column, INDEX(at), real) for at in range(3))
            targets = vectors(start(out, row, width), real)
            for total, scale, summed, bias, target in zip(
                row_totals, *columns, targets, strict=True
            ):
                product = builder.fmul(builder.sitofp(builder.load(total), real), step)
                product = builder.fadd(product, builder.fmul(low, summed))
                builder.store(builder.fadd(builder.fmul(product, scale), bias), target, align=4)

    return types.void(arrays, places), generate
