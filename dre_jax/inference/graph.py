"""A traced JAX function as a flat list of nodes, for the sparse engine and for ONNX.

Whatever does not depend on the input is computed here, so weights appear as plain arrays.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

# Tracing uses this prime as the batch size, so a length that it divides grows with the batch.
BATCH = 10007
_CALLS = ("jit", "pjit", "custom_jvp_call", "custom_vjp_call", "checkpoint", "closed_call")


class Unsupported(Exception):
    """The model uses an operation that a backend lacks. The message names it."""


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    op: str  # "input", "linear" or "mean" (see `fusion`), or the name of a JAX primitive.
    inputs: list["Node | np.ndarray"]
    params: dict[str, Any]
    shape: tuple[int, ...]
    dtype: Any


Value = Node | np.ndarray


def trace(function: Callable[[Any], Any], example_shape: Sequence[int], dtype: Any) -> list[Node]:
    """The nodes of ``function`` on a batch, in order: the input first and the result last."""
    source = Node("input", [], {}, (BATCH, *example_shape), np.dtype(dtype))
    nodes = [source]
    closed = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(source.shape, dtype))
    (result,) = _inline(closed, [source], nodes)
    if not isinstance(result, Node):
        raise Unsupported("a result that does not depend on the images")
    return needed_for(result, nodes)


def needed_for(result: Node, nodes: Sequence[Node]) -> list[Node]:
    needed = {result}
    for node in reversed(nodes):
        if node in needed:
            needed.update(value for value in node.inputs if isinstance(value, Node))
    return [node for node in nodes if node in needed]


def pool_window(node: Node) -> tuple[Any, Any, Any] | None:
    """The sizes, strides and padding of a reduce_window, if it is over rows and columns alone."""
    sizes, strides, padding = (
        node.params[key] for key in ("window_dimensions", "window_strides", "padding")
    )
    plain = (
        *sizes[::3],
        *strides[::3],
        *node.params["base_dilation"],
        *node.params["window_dilation"],
    )
    if len(sizes) != 4 or set(plain) != {1} or np.any(padding[::3]):
        return None
    return sizes[1:3], strides[1:3], padding[1:3]


def _inline(closed: Any, arguments: Sequence[Value], nodes: list[Node]) -> list[Value]:
    jaxpr, constants = (
        (closed.jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else (closed, [])
    )
    values: dict[Any, Value] = dict(zip(jaxpr.constvars, map(np.asarray, constants), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(variable: Any) -> Value:
        if isinstance(variable, Literal):
            return np.asarray(variable.val, variable.aval.dtype)  # type: ignore[attr-defined]
        return values[variable]

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        params = equation.params
        inputs = [read(variable) for variable in equation.invars]
        aval = equation.outvars[0].aval
        is_batched = any(length % BATCH == 0 for length in aval.shape)
        outputs: Sequence[Value]
        if name in _CALLS:
            outputs = _inline(params.get("jaxpr") or params["call_jaxpr"], inputs, nodes)
        elif not is_batched and not any(isinstance(value, Node) for value in inputs):
            outputs = _fold(equation, inputs)
        elif len(equation.outvars) == 1:
            nodes.append(Node(name, inputs, dict(params), aval.shape, aval.dtype))
            outputs = nodes[-1:]
        else:
            raise Unsupported(name)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _fold(equation: Any, inputs: Sequence[Any]) -> list[np.ndarray]:
    primitive = equation.primitive
    shape = equation.outvars[0].aval.shape
    # JAX would compile these anew for each kernel's shape.
    if primitive.name in ("squeeze", "slice", "broadcast_in_dim") and inputs[0].size == math.prod(
        shape
    ):
        return [inputs[0].reshape(shape)]
    outputs = primitive.bind(*inputs, **equation.params)
    return [np.asarray(each) for each in (outputs if primitive.multiple_results else [outputs])]
