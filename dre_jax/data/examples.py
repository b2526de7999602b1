"""The table of examples: who each one is, and with which others it belongs."""

from collections.abc import Sequence

import numpy as np

# The numbers are shared by all splits of a data set, and are 0 until `groups.grouped` sets them.
COLUMNS = np.dtype(
    [
        ("input", object),  # Its path, or its place in an array.
        ("subject", object),  # The group that the user named, such as a patient, or None.
        ("slice", object),  # The part of the population, such as a camera or a site, or None.
        ("is_picked", bool),  # Chosen for being hard, or labelled by a guess. It only trains.
        ("digest", "<u8"),  # Its identity, from its pixels. Caches and records of runs go by it.
        ("picture", np.int64),  # Equal for copies and near-copies.
        ("group", np.int64),  # Equal for all that a chain of look-alikes and subjects joins.
    ]
)


def new_table(inputs: Sequence[str], **named: Sequence[object] | None) -> np.ndarray:
    table = np.zeros(len(inputs), COLUMNS)
    for name, column in ({"input": inputs, "subject": None, "slice": None} | named).items():
        table[name] = column
    return table


def array_table(name: str, count: int, **named: Sequence[object]) -> np.ndarray:
    return new_table([f"{name}[{row}]" for row in range(count)], **named)
