"""The sparse engine's loops. Numba caches them on disk; they release the interpreter's lock."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from dre_jax.cpu.compiling import compiled
from dre_jax.cpu.llvm import INDEX, add_to, inlined, pointers, spread
from dre_jax.cpu.planes import GATHER, LANES, LINEAR, MAX_POOL

_compiled = compiled(fastmath={"contract", "reassoc"})


@inlined
def _tile(_: Any, vectors: Any, arrays: Any, places: Any, bias: Any, floor: Any) -> Any:
    """One tile of one output channel: bias, kept weights, residual and ReLU, all in registers.

    It is written in LLVM's vector instructions, since the vectoriser would keep the sums in memory.
    """
    if not isinstance(vectors, types.IntegerLiteral):
        return None
    # In pairs, which are one register with AVX-512 and two without it.
    size = LANES * vectors.literal_value
    starts = range(0, size, 2 * LANES)
    kinds = [ir.VectorType(ir.FloatType(), min(2 * LANES, size - start)) for start in starts]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        work, offsets, weights, masks = pointers(context, builder, arrays, arguments[1])
        first, last, source, target, residual, mask = cgutils.unpack_tuple(builder, arguments[2])

        def addresses(array: Any, start: Any) -> list[Any]:
            base = builder.gep(array, [start])
            return [
                builder.bitcast(builder.gep(base, [INDEX(at)]), kind.as_pointer())
                for at, kind in zip(starts, kinds, strict=True)
            ]

        def add(start: Any, factor: Any = None) -> None:
            for total, address in zip(totals, addresses(work, start), strict=True):
                term = builder.load(address, align=4)
                add_to(builder, total, term, factor and spread(builder, factor, term.type))

        totals = [
            cgutils.alloca_once_value(builder, spread(builder, arguments[3], kind))
            for kind in kinds
        ]
        with cgutils.for_range(builder, last, start=first) as loop:
            offset = builder.sext(builder.load(builder.gep(offsets, [loop.index])), INDEX)
            add(builder.add(source, offset), builder.load(builder.gep(weights, [loop.index])))
        with builder.if_then(builder.icmp_signed(">=", residual, INDEX(0))):
            add(residual)
        for total, kept, out in zip(
            totals, addresses(masks, mask), addresses(work, target), strict=True
        ):
            value = builder.load(total)
            lowest = spread(builder, arguments[4], value.type)
            value = builder.select(builder.fcmp_ordered("<", value, lowest), lowest, value)
            builder.store(builder.fmul(value, builder.load(kept, align=4)), out, align=4)

    return types.void(vectors, arrays, places, bias, floor), generate


@_compiled
def _linear(row: Any, targets: Any, ends: Any, biases: Any, arrays: Any) -> None:
    source = row[1]
    target = row[6]
    channels = row[7]
    size = row[10]
    first_row, vectors, tiles, mask, relu, residual = row[11:17]
    floor = np.float32(0 if relu else -np.inf)
    # All channels of one tile come first, so that the inputs under it stay in the cache.
    for at in range(0, tiles * vectors * LANES, vectors * LANES):
        for index in range(np.uint64(first_row), np.uint64(first_row + channels)):
            target_at = targets[index] * size + at
            first = ends[index]
            last = ends[index + np.uint64(1)]
            added = residual + target_at if residual >= 0 else -1
            places = (first, last, source + at, target + target_at, added, mask + at)
            if vectors == 12:
                _tile(12, arrays, places, biases[index], floor)
            elif vectors == 9:
                _tile(9, arrays, places, biases[index], floor)
            elif vectors == 6:
                _tile(6, arrays, places, biases[index], floor)
            elif vectors == 3:
                _tile(3, arrays, places, biases[index], floor)
            else:
                _tile(1, arrays, places, biases[index], floor)


@_compiled
def _gather(row: Any, work: Any) -> None:
    source, channels, height, width, size = row[1:6]
    target, _, out_height, out_width, out_size = row[6:11]
    stride_y, stride_x, phase_y, phase_x = row[11:15]
    # The outputs from `left` to `right` lie over the input's columns.
    left = min(max(-(phase_x // stride_x), 0), out_width)
    right = max(min(-((phase_x - width) // stride_x), out_width), left)
    for channel in range(channels):
        for y in range(out_height):
            from_y = stride_y * y + phase_y
            read = source + channel * size + from_y * (width + 1) + phase_x
            write = target + channel * out_size + y * (out_width + 1)
            end = right if 0 <= from_y < height else left
            for x in range(left):
                work[np.uint64(write + x)] = 0
            for x in range(left, end):
                work[np.uint64(write + x)] = work[np.uint64(read + stride_x * x)]
            for x in range(end, out_width):
                work[np.uint64(write + x)] = 0


@_compiled
def _max_pool(row: Any, work: Any) -> None:
    source, channels, height, width, size = row[1:6]
    target, _, out_height, out_width, out_size = row[6:11]
    stride_y, stride_x, first_y, first_x, window_y, window_x = row[11:17]
    for channel in range(channels):
        for y in range(out_height):
            for x in range(out_width):
                top = stride_y * y + first_y
                left = stride_x * x + first_x
                best = np.float32(-np.inf)
                for from_y in range(max(top, 0), min(top + window_y, height)):
                    read = source + channel * size + from_y * (width + 1)
                    for from_x in range(max(left, 0), min(left + window_x, width)):
                        best = max(best, work[np.uint64(read + from_x)])
                work[target + channel * out_size + y * (out_width + 1) + x] = best


@_compiled
def _mean(row: Any, work: Any) -> None:
    source, channels, height, width, size = row[1:6]
    for channel in range(channels):
        total = np.float32(0)
        for at in range(source + channel * size, source + channel * size + height * (width + 1)):
            total += work[np.uint64(at)]
        work[row[6] + channel * row[10]] = total / (height * width)


@_compiled
def _copy_results(results: Any, work: Any, row: Any) -> None:
    at = 0
    for start, channels, height, width, size in results:
        for y in range(height):
            for x in range(width):
                for channel in range(channels):
                    row[at] = work[start + channel * size + y * (width + 1) + x]
                    at += 1


@_compiled
def run(program: Any, work: Any, inputs: Any, outputs: Any) -> None:
    """Fill a row of ``outputs`` with the flattened results of each of ``inputs`` (N, H, W, C)."""
    start, channels, height, width, size = program.source
    arrays = (work, program.offsets, program.weights, program.masks)
    for image in range(len(inputs)):
        for channel in range(channels):
            for y in range(height):
                for x in range(width):
                    work[start + channel * size + y * (width + 1) + x] = inputs[
                        image, y, x, channel
                    ]
        for row in program.instructions:
            if row[0] == LINEAR:
                _linear(row, program.channels, program.ends, program.biases, arrays)
            elif row[0] == GATHER:
                _gather(row, work)
            elif row[0] == MAX_POOL:
                _max_pool(row, work)
            else:
                _mean(row, work)
        _copy_results(program.results, work, outputs[image])
