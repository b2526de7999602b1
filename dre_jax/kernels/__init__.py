"""Compiled loops for training and predicting on a CPU. They skip masked weights."""

import importlib.util


def has_numba() -> bool:
    return importlib.util.find_spec("numba") is not None
