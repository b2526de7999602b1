"""A network's kernels, and how many multiply-adds each takes part in."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal


def is_kernel(path: str) -> bool:
    return path.rpartition("/")[2] == "kernel"


def kernel_shapes(params: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {path: tuple(leaf.shape) for path, leaf in params.items() if is_kernel(path)}


def multiply_adds(
    forward: Callable[..., Any], params: Mapping[str, Any], *arguments: Any
) -> dict[str, int]:
    """Each kernel's dense multiply-adds in ``forward(params, *arguments)``, in order of use."""
    jaxpr = jax.make_jaxpr(forward)(dict(params), *arguments).jaxpr
    paths = sorted(params)  # The order in which JAX flattens a dictionary.
    origins = {var: path for var, path in zip(jaxpr.invars, paths, strict=False) if is_kernel(path)}
    totals: collections.Counter[str] = collections.Counter()
    _count(jaxpr, origins, totals)
    return dict(totals) | {path: 0 for path in paths if is_kernel(path) and path not in totals}


def _count(jaxpr: Jaxpr, origins: dict[Any, str], totals: collections.Counter[str]) -> None:
    for equation in jaxpr.eqns:
        paths = [None if isinstance(v, Literal) else origins.get(v) for v in equation.invars]
        path = next(filter(None, paths), None)
        if path is None:
            continue
        inner = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            totals[path] += _size(equation.outvars[0]) * _terms_per_output(equation)
        elif inner is not None:
            inner = getattr(inner, "jaxpr", inner)
            _count(inner, {v: p for v, p in zip(inner.invars, paths, strict=False) if p}, totals)
        elif len(paths) == 1:  # A cast, slice or reshape of the kernel.
            origins[equation.outvars[0]] = path


def _terms_per_output(equation: JaxprEqn) -> int:
    right = equation.invars[1]
    shape = _shape(right)
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        return math.prod(shape[axis] for axis in numbers[0][1])
    return _size(right) // shape[numbers.rhs_spec[0]]


def _shape(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape


def _size(variable: Any) -> int:
    return math.prod(_shape(variable))
