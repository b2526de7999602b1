"""What is drawn at random: keys, frozen weights and first scores."""

import enum
import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dre_jax.core.leaves import Arrays, named_leaves
from dre_jax.core.masks import Shapes

DISTRIBUTIONS = ("signed_constant", "kaiming_normal")


FanIns = Mapping[str, int]
_TO_HEADS = re.compile(r"(.*/)?(query|key|value)/kernel(/.*)?")


class Stream(enum.IntEnum):
    """Independent uses of one key. Changing a number changes every run's result."""

    FROZEN = 0
    MEMBER = 1
    STEP = 2
    MASK = 3


def fold_in(key: Array, *indices: ArrayLike) -> Array:
    for index in indices:
        key = jax.random.fold_in(key, index)
    return key


def fan_ins_of(tree: Any, output_axis: int | None) -> FanIns:
    """By default as each library lays out its layers: Equinox's ``weight`` has its outputs first,
    Flax's ``kernel`` last, and in attention on two axes."""

    def fan_in(keys: Any, path: str, shape: tuple[int, ...]) -> int:
        if output_axis is None and len(shape) == 3 and _TO_HEADS.fullmatch(path):
            return shape[0]
        usual = 0 if keys[-1:] == (jax.tree_util.GetAttrKey("weight"),) else -1
        return (
            math.prod(shape) // ((*shape,) or (1,))[usual if output_axis is None else output_axis]
        )

    leaves = zip(jax.tree.leaves_with_path(tree), named_leaves(tree), strict=True)
    return {path: fan_in(keys, path, leaf.shape) for (keys, leaf), path in leaves}


def frozen_weights(key: Array, shapes: Shapes, distribution: str, fan_ins: FanIns) -> Arrays:
    """Kernels of deviation sqrt(2 / fan_in): "kaiming_normal", or only their sign's worth."""
    draws = jax.random.normal(key, (_total_size(shapes),), jnp.float32)
    if distribution == "signed_constant":
        draws = jnp.where(draws < 0, -1, 1).astype(draws.dtype)
    return _deal(draws, shapes, math.sqrt(2), fan_ins)


def initial_scores(key: Array, shapes: Shapes, scale: float, fan_ins: FanIns) -> Arrays:
    """Scores from U(±scale / sqrt(fan_in))."""
    draws = jax.random.uniform(key, (_total_size(shapes),), jnp.float32, -1.0, 1.0)
    return _deal(draws, shapes, scale, fan_ins)


def positive_scores(key: Array, shapes: Shapes, scale: float) -> Arrays:
    """Scores from U(0.1, 1.1) times ``scale``, so that members drop weights at different times."""
    return {
        path: scale * jax.random.uniform(fold_in(key, index), shapes[path], jnp.float32, 0.1, 1.1)
        for index, path in enumerate(sorted(shapes))
    }


def _total_size(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values())


def _deal(draws: Array, shapes: Shapes, gain: float, fan_ins: FanIns) -> Arrays:
    # One draw cut into pieces compiles far faster than a draw for each layer.
    draws = jax.lax.optimization_barrier(draws)
    arrays = {}
    start = 0
    for path in sorted(shapes):
        shape = shapes[path]
        size = math.prod(shape)
        arrays[path] = draws[start : start + size].reshape(shape) * (
            gain / math.sqrt(fan_ins[path])
        )
        start += size
    return arrays
