"""Joining a convolution or dense layer with the BatchNorm, residual add and ReLU that follow it.

The result is a node "linear". Its inputs are the images or features and maybe a residual. Its
params are ``kernel`` (H, W, in, out), ``bias``, ``strides``, ``padding`` and ``relu``.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dre_jax.inference.graph import Node, Value, needed_for

_ABSORBED = ("add", "sub", "mul", "max")
_CHANNELS_LAST = ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


def fuse(nodes: Sequence[Node], all_linear: bool = False) -> list[Node]:
    """With ``all_linear``, flattening and steps that follow no layer become "linear" nodes too."""
    uses = collections.Counter(v for node in nodes for v in node.inputs if isinstance(v, Node))
    fused: dict[Node, Node] = {}
    for old in nodes:
        inputs = [fused[value] if isinstance(value, Node) else value for value in old.inputs]
        node = dataclasses.replace(old, inputs=inputs)
        # A layer whose result is used elsewhere too must stay as it is.
        open_layers = [
            index
            for index, value in enumerate(old.inputs)
            if isinstance(value, Node) and uses[value] == 1 and _is_open(fused[value], old)
        ]
        absorbed = _absorbed(node, open_layers[0]) if open_layers else None
        if all_linear and absorbed is None:
            absorbed = _absorbed_by_identity(node)
        fused[old] = _as_linear(node, all_linear) or _as_mean(node) or absorbed or node
    return needed_for(fused[nodes[-1]], list(fused.values()))


def _is_open(node: Node, user: Node) -> bool:
    return node.op == "linear" and not node.params["relu"] and node.shape == user.shape


def _as_linear(node: Node, through_flattening: bool) -> Node | None:
    if node.op not in ("conv_general_dilated", "dot_general"):
        return None
    source, kernel = node.inputs
    params = node.params
    if not isinstance(source, Node) or isinstance(kernel, Node) or node.dtype != np.float32:
        return None
    rank = len(source.shape)
    numbers = params["dimension_numbers"]
    if node.op == "dot_general":
        if rank not in (2, 4) or kernel.ndim != 2 or numbers != (((rank - 1,), (0,)), ((), ())):
            return None
        skipping = _subsampling(source)
        kernel = kernel[None, None]
        strides = skipping or (1, 1)
        padding = ((0, 0), (0, 0))
        if skipping:
            source = source.inputs[0]
        elif through_flattening and is_flattening(source):
            source = source.inputs[0]
            kernel = kernel.reshape(*source.shape[1:], -1)
    else:
        plain = (*params["lhs_dilation"], *params["rhs_dilation"], params["feature_group_count"])
        strides = params["window_strides"]
        padding = params["padding"]
        if tuple(numbers) != _CHANNELS_LAST or set(plain) != {1} or np.min(padding) < 0:
            return None
    return _linear(source, node.shape, kernel, strides, padding)


def _linear(
    source: Value, shape: tuple[int, ...], kernel: np.ndarray, strides: Any, padding: Any
) -> Node:
    layer = {"kernel": kernel, "bias": np.zeros(kernel.shape[-1], np.float32), "relu": False}
    layer |= {"strides": tuple(strides), "padding": tuple(padding)}
    return Node("linear", [source], layer, shape, np.dtype(np.float32))


def is_flattening(node: Node) -> bool:
    is_plain = node.op == "reshape" and not node.params["dimensions"]
    return is_plain and (len(node.inputs[0].shape), len(node.shape)) == (4, 2)


def _absorbed_by_identity(node: Node) -> Node | None:
    index = next((i for i, value in enumerate(node.inputs) if isinstance(value, Node)), None)
    if node.op not in _ABSORBED or index is None or node.inputs[index].shape != node.shape:
        return None
    inputs = list(node.inputs)
    kernel = np.eye(node.shape[-1], dtype=np.float32)[None, None]
    inputs[index] = _linear(inputs[index], node.shape, kernel, (1, 1), ((0, 0), (0, 0)))
    return _absorbed(dataclasses.replace(node, inputs=inputs), index)


def _as_mean(node: Node) -> Node | None:
    """A sum divided by its number of terms, as a node "mean"."""
    if node.op != "div":
        return None
    total, count = node.inputs
    if isinstance(count, Node) or not isinstance(total, Node) or total.op != "reduce_sum":
        return None
    terms = np.prod([total.inputs[0].shape[axis] for axis in total.params["axes"]])
    return dataclasses.replace(total, op="mean") if count.ndim == 0 and count == terms else None


def _subsampling(node: Node) -> tuple[int, ...] | None:
    """The strides of a slice that only skips rows and columns."""
    if node.op != "slice" or len(node.shape) != 4 or any(node.params["start_indices"]):
        return None
    strides = tuple(node.params["strides"] or (1,) * 4)
    is_whole = tuple(node.params["limit_indices"]) == node.inputs[0].shape
    return strides[1:3] if is_whole and strides[::3] == (1, 1) else None


def _absorbed(node: Node, index: int) -> Node | None:
    """The layer ``node.inputs[index]`` with ``node`` done as part of it, if that can be."""
    if node.op not in _ABSORBED:
        return None
    layer = node.inputs[index]
    other = node.inputs[1 - index]
    assert isinstance(layer, Node)

    def changed(inputs: list[Value] = layer.inputs, **params: object) -> Node:
        return dataclasses.replace(layer, inputs=inputs, params=layer.params | params)

    if node.op == "max":
        return changed(relu=True) if isinstance(other, np.ndarray) and not other.any() else None
    if len(layer.inputs) > 1:
        return None
    if isinstance(other, Node):
        is_residual = node.op == "add" and other.shape == layer.shape
        return changed([*layer.inputs, other]) if is_residual else None
    if other.size != (other.shape[-1] if other.ndim else 1):  # Not one value a channel.
        return None
    values = other.ravel()
    kernel = layer.params["kernel"]
    bias = layer.params["bias"]
    if node.op == "mul":
        return changed(kernel=kernel * values, bias=bias * values)
    if node.op == "add":
        return changed(bias=bias + values)
    return changed(bias=bias - values) if index == 0 else None
