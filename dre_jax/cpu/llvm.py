"""What all hand-vectorised loops need of LLVM."""

from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic

FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))


if binding.llvm_version_info[0] < 16:  # Its bfloat16 instructions take other types.
    FEATURES.discard("+avx512bf16")
INDEX = ir.IntType(64)
LANE = ir.IntType(32)
inlined: Any = intrinsic(prefer_literal=True)


def pointers(context: Any, builder: Any, kinds: Any, arrays: Any) -> list[Any]:
    """To the data of each of a tuple of arrays."""
    pairs = zip(kinds, cgutils.unpack_tuple(builder, arrays), strict=True)
    return [context.make_array(kind)(context, builder, array).data for kind, array in pairs]


def row_start(builder: Any, address: Any, row: Any, pitch: Any) -> Any:
    return builder.gep(address, [builder.mul(row, pitch)])


def spread(builder: Any, scalar: Any, vector: Any) -> Any:
    one = builder.insert_element(vector(None), scalar, LANE(0))
    return builder.shuffle_vector(one, one, ir.VectorType(LANE, vector.count)(None))


def add_to(builder: Any, total: Any, term: Any, factor: Any = None) -> None:
    """``*total += term * factor``, fused where the CPU can."""
    if factor is not None:
        term = builder.fmul(term, factor, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)


def prefetch(builder: Any, address: Any, size: int, level: int = 1) -> None:
    """Ask for ``size`` bytes in the cache of this level."""
    start = builder.bitcast(address, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [start.type, LANE, LANE, LANE])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for line in range(0, size, 64):
        builder.call(
            function, [builder.gep(start, [INDEX(line)]), LANE(0), LANE(4 - level), LANE(1)]
        )


@inlined
def widest_vectors(_: Any) -> Any:
    """For the calling function's loops. On Intel's CPUs, LLVM would stop at 256 bits."""

    def generate(context: Any, builder: Any, *_: Any) -> None:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # Past llvmlite's list.

    return types.void(), generate
