"""Building blocks in LLVM's vector instructions. Its vectoriser would keep sums in memory."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from dre_jax.cpu.llvm import FEATURES, INDEX, LANE, add_to, inlined, pointers, prefetch, spread

LANES = 16
WIDTHS = (16, 32, 64)  # That a tile may have.
HAS_PAIRS = "+avx512bf16" in FEATURES  # A lane can multiply and add two bfloat16 terms at once.
_WORDS = ir.VectorType(LANE, LANES)


@inlined
def accumulate(_: Any, rows: Any, width: Any, paired: Any, arrays: Any, places: Any) -> Any:
    """Add a sum of outer products to a tile of ``rows`` x ``width``, which stays in registers.

    With the flat ``arrays`` (a, a_offsets, b, b_offsets, out) and the ``places`` (first, last,
    a_start, a_pitch, b_start, out_start, out_pitch, keep), for each k from first to last:

        out[out_start + row * out_pitch + column] +=
            a[a_start + a_offsets[k] + row * a_pitch] * b[b_start + b_offsets[k] + column]

    The tile starts at 0 unless ``keep`` is set. If ``paired``, a and b are as `pack` pairs them.
    """
    if not isinstance(rows, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def for_each_width(add: Any) -> None:
            for size in WIDTHS:
                with builder.if_then(builder.icmp_signed("==", arguments[1], INDEX(size))):
                    vector = ir.VectorType(ir.FloatType(), size)
                    generate_for(context, builder, arguments, vector, add)

        if not HAS_PAIRS:
            for_each_width(add_to)
            return
        with builder.if_else(arguments[2]) as branches:
            for branch, add in zip(branches, (_add_pairs, add_to), strict=True):
                with branch:
                    for_each_width(add)

    def generate_for(context: Any, builder: Any, arguments: Any, vector: Any, add: Any) -> None:
        a, a_offsets, b, b_offsets, out = pointers(context, builder, arrays, arguments[3])
        first, last, a_start, a_pitch, b_start, out_start, pitch, keep = cgutils.unpack_tuple(
            builder, arguments[4]
        )
        targets = _rows(builder, out, out_start, pitch, rows.literal_value, vector)
        totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in targets]
        for target in targets:
            prefetch(builder, target, 4 * vector.count)
        a = builder.gep(a, [a_start])
        b = builder.gep(b, [b_start])
        with cgutils.for_range(builder, last, start=first) as loop:
            a_at, b_at = (
                builder.gep(array, [builder.load(builder.gep(offsets, [loop.index]))])
                for array, offsets in ((a, a_offsets), (b, b_offsets))
            )
            run = builder.load(builder.bitcast(b_at, vector.as_pointer()), align=4)
            for row, total in enumerate(totals):
                scalar = builder.load(builder.gep(a_at, [builder.mul(a_pitch, INDEX(row))]))
                add(builder, total, spread(builder, scalar, vector), run)
        with builder.if_then(builder.icmp_signed("!=", keep, INDEX(0))):
            for target, total in zip(targets, totals, strict=True):
                add_to(builder, total, builder.load(target, align=4))
        for target, total in zip(targets, totals, strict=True):
            builder.store(builder.load(total), target, align=4)

    return types.void(rows, width, paired, arrays, places), generate


@inlined
def transpose(_: Any, paired: Any, arrays: Any, places: Any) -> Any:
    """Transpose a block of `LANES` x `LANES`.

    With the flat ``arrays`` (source, rows, target) and the ``places`` (first, source_pitch, shift,
    target_start, target_pitch), row r is read at source[rows[first + r] * source_pitch + shift].
    A negative entry of ``rows`` gives zeros. Unless ``paired`` is 0, each row shares its lanes with
    the one so many entries later, as in `pack`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, starts, target = pointers(context, builder, arrays, arguments[1])
        first, source_pitch, shift, target_start, pitch = cgutils.unpack_tuple(
            builder, arguments[2]
        )
        rows = [cgutils.alloca_once(builder, _WORDS) for _ in range(LANES)]

        def read(row: int, later: Any) -> Any:
            entry = builder.add(builder.add(first, later), INDEX(row))
            start = builder.load(builder.gep(starts, [entry]))
            at = builder.mul(builder.sext(start, INDEX), source_pitch)
            return _read(builder, source, builder.add(at, shift))

        with builder.if_else(builder.icmp_signed("!=", arguments[0], INDEX(0))) as (both, one):
            with both:
                for row, row_sums in enumerate(rows):
                    halves = read(row, INDEX(0)), read(row, arguments[0])
                    builder.store(_paired(builder, *halves), row_sums)
            with one:
                for row, row_sums in enumerate(rows):
                    builder.store(read(row, INDEX(0)), row_sums)
        block = [builder.load(row_sums) for row_sums in rows]
        # Interleaving the two halves, once for each bit of an index, swaps rows and columns.
        half = LANES // 2
        weaves = [
            ir.VectorType(LANE, LANES)([low + at // 2 + at % 2 * LANES for at in range(LANES)])
            for low in (0, half)
        ]
        for _ in range(half.bit_length()):
            pairs = zip(block[:half], block[half:], strict=True)
            block = [builder.shuffle_vector(*pair, weave) for pair in pairs for weave in weaves]
        targets = _rows(builder, target, target_start, pitch, LANES, _WORDS)
        for column, at in zip(block, targets, strict=True):
            builder.store(column, at, align=4)

    return types.void(paired, arrays, places), generate


@inlined
def pack(_: Any, paired: Any, arrays: Any, places: Any) -> Any:
    """Copy `LANES` numbers between the flat ``arrays`` (source, target).

    The ``places`` are (first, second, target), and a negative one reads as zeros. If ``paired``,
    each lane takes the numbers from both, rounded to bfloat16. If not, the second is left out.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, target = pointers(context, builder, arrays, arguments[1])
        first, second, place = cgutils.unpack_tuple(builder, arguments[2])
        target = builder.bitcast(builder.gep(target, [place]), _WORDS.as_pointer())
        words = _read(builder, source, first)
        with builder.if_else(arguments[0]) as (both, one):
            with both:
                pairs = _paired(builder, words, _read(builder, source, second))
                builder.store(pairs, target, align=4)
            with one:
                builder.store(words, target, align=4)

    return types.void(paired, arrays, places), generate


@inlined
def fetch(_: Any, arrays: Any, at: Any) -> Any:
    """Ask for the line at this place of one flat array, in the second cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (array,) = pointers(context, builder, arrays, arguments[0])
        prefetch(builder, builder.gep(array, [arguments[1]]), 1, level=2)

    return types.void(arrays, at), generate


def _read(builder: Any, array: Any, at: Any) -> Any:
    """Zeros, if ``at`` is negative."""
    known = builder.module.globals.get("zero_words")
    zeros = known or cgutils.global_constant(builder, "zero_words", _WORDS(None))
    inside = builder.bitcast(builder.gep(array, [at]), _WORDS.as_pointer())
    is_outside = builder.icmp_signed("<", at, INDEX(0))
    return builder.load(builder.select(is_outside, zeros, inside), align=4)


def _paired(builder: Any, low: Any, high: Any) -> Any:
    """A bfloat16 is the upper half of a float32."""
    low, high = (builder.add(words, _WORDS(1 << 15)) for words in (low, high))
    return builder.or_(builder.lshr(low, _WORDS(16)), builder.and_(high, _WORDS(-1 << 16)))


def _add_pairs(builder: Any, total: Any, term: Any, factor: Any) -> None:
    """As `add_to`, for lanes that hold two terms each."""
    register = ir.VectorType(ir.FloatType(), LANES)
    halves = ir.VectorType(_Bfloat(), 2 * LANES)
    kind = ir.FunctionType(register, [register, halves, halves])
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    instruction = cgutils.get_or_insert_function(builder.module, kind, name)
    for start in range(0, term.type.count, LANES):
        lanes = ir.VectorType(LANE, LANES)(list(range(start, start + LANES)))
        parts = (builder.shuffle_vector(whole, whole, lanes) for whole in (term, factor))
        address = builder.gep(
            builder.bitcast(total, register.as_pointer()), [INDEX(start // LANES)]
        )
        terms = [builder.load(address), *(builder.bitcast(part, halves) for part in parts)]
        builder.store(builder.call(instruction, terms), address)


class _Bfloat(ir.Type):
    """LLVM's type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


def _rows(builder: Any, array: Any, start: Any, pitch: Any, count: int, vector: Any) -> list[Any]:
    starts = (builder.add(start, builder.mul(pitch, INDEX(row))) for row in range(count))
    return [builder.bitcast(builder.gep(array, [at]), vector.as_pointer()) for at in starts]
