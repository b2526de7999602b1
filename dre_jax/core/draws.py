"""Frozen weights, scores and masks for the kernels of a flat parameter tree."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from dre_jax.core.allocation import Shapes
from dre_jax.core.masks import keep_cut, keep_largest
from dre_jax.core.search import Search, joint_search

# Arrays by path, such as "stage1_block1/conv_a/kernel".
Arrays = dict[str, Array]


def is_kernel(path: str) -> bool:
    return path.rpartition("/")[2] == "kernel"


def kernel_shapes(params: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {path: tuple(leaf.shape) for path, leaf in params.items() if is_kernel(path)}


def frozen_weights(key: Array, shapes: Shapes, distribution: str) -> Arrays:
    """Kernels of deviation sqrt(2 / fan_in): "kaiming_normal", or only their sign's worth."""
    draws = jax.random.normal(key, (_total_size(shapes),))
    if distribution == "signed_constant":
        draws = jnp.where(draws < 0, -1.0, 1.0)
    return _deal(draws, shapes, math.sqrt(2))


def initial_scores(key: Array, shapes: Shapes, scale: float) -> Arrays:
    """Scores from U(±scale / sqrt(fan_in))."""
    draws = jax.random.uniform(key, (_total_size(shapes),), minval=-1.0, maxval=1.0)
    return _deal(draws, shapes, scale)


def masked_params(
    params: Arrays, scores: Arrays, counts: Mapping[str, int], search: Search = joint_search
) -> Arrays:
    """``params`` with each kernel cut to its top ``counts[path]`` entries by |score|."""
    cuts = search(jax.lax.stop_gradient([scores[p] for p in counts]), list(counts.values()))
    pairs = zip(counts, cuts, strict=True)
    return params | {path: params[path] * keep_cut(scores[path], cut) for path, cut in pairs}


def random_masks(key: Array, shapes: Shapes, counts: Mapping[str, int]) -> Arrays:
    scores = initial_scores(key, shapes, 1.0)
    return {path: keep_largest(scores[path], count) > 0 for path, count in counts.items()}


def largest_among(values: Array, candidates: Array, count: int | Array) -> Array:
    """Booleans: the ``count`` largest ``|values|`` where ``candidates`` is true."""
    # A candidate of 0 must still beat those that are none.
    sizes = jnp.where(candidates, jnp.maximum(abs(values), jnp.finfo(values.dtype).tiny), 0)
    return keep_largest(sizes, count) > 0


def largest_overall(values: Arrays, candidates: Arrays, count: int) -> Arrays:
    """`largest_among` for the arrays of ``candidates`` as one."""
    flat, unravel = ravel_pytree(candidates)
    return unravel(largest_among(ravel_pytree({p: values[p] for p in candidates})[0], flat, count))


def _total_size(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values())


def _deal(draws: Array, shapes: Shapes, gain: float) -> Arrays:
    # One draw cut into pieces compiles far faster than a draw for each layer.
    draws = jax.lax.optimization_barrier(draws)
    arrays, start = {}, 0
    for path in sorted(shapes):
        shape = shapes[path]
        end = start + math.prod(shape)
        fan_in = math.prod(shape[:-1])
        arrays[path] = draws[start:end].reshape(shape) * (gain / math.sqrt(fan_in))
        start = end
    return arrays
