"""Counting a compiled GPU program's kernels, and the bytes that they read and write.

The bytes are every kernel's operands and results. They ignore the card's cache, and a kernel that
reads only a part of an operand counts it whole. So they are an estimate, and no measurement.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([\w-]+)\((.*?)\)(,.*)?$")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
# These name or regroup buffers, and launch nothing.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "copy-done"}


class Kernel(NamedTuple):
    text: str
    bytes: int


def kernels(program: str) -> list[Kernel]:
    """Each launch of the optimised HLO ``program``. A loop's body counts once a trip, if known."""
    bodies = {
        match[2]: match[3].splitlines()
        for match in re.finditer(r"^(ENTRY )?(%\S+) [^\n]*{\n(.*?)^}", program, re.M | re.S)
    }
    return list(_launches(re.search(r"^ENTRY (%\S+)", program, re.M)[1], bodies))


def _launches(name: str, bodies: dict[str, list[str]]) -> Iterator[Kernel]:
    sizes = {}
    for line in bodies[name]:
        result, shape, operation, operands, attributes = _INSTRUCTION.match(line).groups("")
        sizes[result] = _bytes(shape)
        if operation == "while":
            known = re.search(r'"known_trip_count":{"n":"(\d+)"', attributes)
            trips = int(known[1]) if known else 1
            yield from list(_launches(re.search(r"body=(%[^,\s]+)", attributes)[1], bodies)) * trips
        elif operation == "call":
            yield from _launches(re.search(r"to_apply=(%[^,\s]+)", attributes)[1], bodies)
        elif operation not in _FREE:
            read = sum(sizes[operand] for operand in set(re.findall(r"%[^,\s]+", operands)))
            yield Kernel(line, read + sizes[result])


def _bytes(shape: str) -> int:
    return sum(
        int(bits or 8) * math.prod(int(side) for side in sides.split(",") if side) // 8
        for bits, sides in _ARRAY.findall(shape)
    )
