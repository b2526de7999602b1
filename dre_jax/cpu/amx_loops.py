"""The 16-bit products of `integer_loops`, bit for bit, in the matrix unit of Intel's servers.

AMX multiplies bytes. So each factor is split into its low and high bytes, and four products are
added: that is still faster than one product in the vector units.
"""

import ctypes
import functools
import sys
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types

from dre_jax.cpu.integer_loops import COLUMNS, store_scaled, vectorised
from dre_jax.cpu.llvm import FEATURES, INDEX, LANE, inlined, pointers, prefetch, row_start

SIDE = 16  # A tile is this many rows of this many words.
_HAS_AMX = "+amx-int8" in FEATURES and COLUMNS == 4 * SIDE
_ROW = ir.VectorType(LANE, SIDE)
_LAYOUT = np.array([1] + [0] * 15 + [4 * SIDE, 0] * 8 + [0] * 16 + [SIDE] * 8 + [0] * 8, np.uint8)
# Tiles 0 to 2 hold the sums by their power of 256; 4 and 5 the left bytes; 6 and 7 the right.
_STEP = """tileloadd ($0,$4), %tmm4; tileloaddt1 ($2,$4), %tmm6; tdpbuud %tmm6, %tmm4, %tmm0
tileloaddt1 ($3,$4), %tmm7; tdpbusd %tmm7, %tmm4, %tmm1
tileloadd ($1,$4), %tmm5; tdpbsud %tmm6, %tmm5, %tmm1; tdpbssd %tmm7, %tmm5, %tmm2"""


binding.initialize_native_asmparser()


@functools.cache
def is_granted() -> bool:
    """Linux lets a process use the tiles only after it has asked."""
    arch_prctl = 158
    request = 0x1023
    tile_data = 18
    if not (_HAS_AMX and sys.platform == "linux"):
        return False
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request, tile_data) == 0)


def room(rows: int, terms: int) -> list[tuple[int, ...]]:
    """The shapes, in words, of each factor's tiles (low and high bytes in turn) and of the sums."""
    tiles = (terms // (4 * SIDE), 2, SIDE, SIDE)
    return [(-(-rows // SIDE), *tiles), (COLUMNS // SIDE, *tiles), (3, SIDE, SIDE)]


@vectorised
def multiply(
    levels: Any, by_row: Any, panels: Any, by_column: Any, out: Any, keep: int, room: Any
) -> None:
    left, right, sums = room
    rows, width = out.shape
    steps = left.shape[1]
    half = panels.shape[1] // 2
    for row in range(rows):
        words = levels[row].view(np.int32)
        for step in range(steps):
            at = step * SIDE
            _split((words[at:], words[half + at :], left[row // SIDE, step, 0, row % SIDE]))
    _configure(_LAYOUT)
    for panel in range(len(panels)):
        for row in range(half):
            for part in range(len(right)):
                first = panels[panel, row]
                second = panels[panel, half + row]
                at = part * SIDE
                _split((first[at:], second[at:], right[part, row // SIDE, 0, row % SIDE]))
        following = panels[min(panel + 1, len(panels) - 1)]
        for row in range(0, rows, SIDE):
            for part in range(len(right)):
                # Each tile asks memory for a part of the next panel.
                ahead = following[(row // SIDE * len(right) + part) * steps // 2 % len(following)]
                at = part * SIDE
                count = min(SIDE, rows - row)
                scales = by_row[row], by_column[panel, 0, at:], out[row, panel * COLUMNS + at :]
                arrays = (left[row // SIDE], right[part], sums, ahead, *scales)
                _tile(arrays, (count, steps, width, keep))
    _release()


@inlined
def _split(_: Any, arrays: Any) -> Any:
    """Two rows of words into a tile's row of low bytes, and the next tile's row of high ones."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *words, out = (
            builder.bitcast(start, _ROW.as_pointer())
            for start in pointers(context, builder, arrays, arguments[0])
        )
        octets = ir.VectorType(ir.IntType(8), 4 * SIDE)
        both = [builder.bitcast(builder.load(each, align=4), octets) for each in words]
        for byte in range(2):
            # Within each word, so that both factors have their terms in the same order.
            order = [4 * word + byte + at for word in range(SIDE) for at in (0, 64, 2, 66)]
            chosen = builder.shuffle_vector(*both, ir.VectorType(LANE, len(order))(order))
            builder.store(builder.bitcast(chosen, _ROW), builder.gep(out, [INDEX(byte * SIDE)]))

    return types.void(arrays), generate


def _assemble(builder: Any, text: str, *operands: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    constraints = ",".join(["r"] * len(operands) + ["~{memory}"])
    builder.asm(kind, text if _HAS_AMX else "", constraints, operands, side_effect=True)


@inlined
def _configure(_: Any, layout: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(layout)(context, builder, arguments[0]).data
        _assemble(builder, "ldtilecfg ($0)", data)

    return types.void(layout), generate


@inlined
def _release(_: Any) -> Any:
    return types.void(), lambda context, builder, *_: _assemble(builder, "tilerelease")


@inlined
def _tile(_: Any, arrays: Any, sizes: Any) -> Any:
    """Up to `SIDE` x `SIDE` outputs."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        addresses = pointers(context, builder, arrays, arguments[0])
        left, right, sums, ahead, by_row, by_column, out = addresses
        rows, steps, width, keep = cgutils.unpack_tuple(builder, arguments[1])

        def tile(tiles: Any, at: int) -> Any:
            return builder.gep(tiles, [INDEX(at * SIDE * SIDE)])

        pitch = INDEX(4 * SIDE)
        _assemble(builder, "tilezero %tmm0; tilezero %tmm1; tilezero %tmm2")
        with cgutils.for_range(builder, steps) as loop:
            pairs = (
                row_start(builder, each, loop.index, INDEX(2 * SIDE * SIDE))
                for each in (left, right)
            )
            _assemble(builder, _STEP, *(tile(pair, at) for pair in pairs for at in (0, 1)), pitch)
            prefetch(builder, row_start(builder, ahead, loop.index, INDEX(2 * SIDE)), 128, level=2)
        for power in range(3):
            _assemble(builder, f"tilestored %tmm{power}, ($0,$1)", tile(sums, power), pitch)
        with cgutils.for_range(builder, rows) as loop:
            total = _ROW(None)
            first = row_start(builder, sums, loop.index, INDEX(SIDE))
            for power in range(3):
                term = builder.load(builder.bitcast(tile(first, power), _ROW.as_pointer()))
                total = builder.add(total, builder.shl(term, _ROW([8 * power] * SIDE)))
            pair = row_start(builder, by_row, loop.index, INDEX(2))
            target = row_start(builder, out, loop.index, width)
            store_scaled(builder, total, pair, by_column, target, keep)

    return types.void(arrays, sizes), generate
