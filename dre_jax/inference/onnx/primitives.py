"""ONNX nodes for the nodes of a fused graph."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from dre_jax.inference.graph import BATCH, Node, Unsupported, pool_window
from dre_jax.inference.tensor_file import in_8_bits

INPUT = "images"
_TO_CHANNELS_FIRST = (0, 3, 1, 2)
_TO_CHANNELS_LAST = (0, 2, 3, 1)
_SMALL = 4096
# Each byte's bits. Not every runtime can shift them.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32)


class Writer:
    """Collects an ONNX graph. A value is the name of a node's output, or an array."""

    def __init__(self, common: Sequence[np.ndarray] = ()) -> None:
        """Of the ``common`` arrays, members have masked copies."""
        self._common = common
        self._unpacked = dict[str, str]()
        self.nodes: list[Any] = []
        self.constants: dict[str, Any] = {}  # By content, so that each is stored once.

    def __call__(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> str:
        """Add a node, and return its first output."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        results = [f"{op}_{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, **attributes))
        return results[0]

    def _constant(self, value: Any) -> str:
        array = np.array(value, np.int64) if isinstance(value, list | tuple) else np.asarray(value)
        content = ascii((array.dtype, array.shape)).encode() + array.tobytes()
        name = f"constant_{hashlib.sha256(content).hexdigest()[:16]}"
        if name not in self._unpacked:
            self._unpacked[name] = compact(self, array, self._common) or name
        if self._unpacked[name] == name:
            self.constants[name] = numpy_helper.from_array(array, name)
        return self._unpacked[name]


def translate(write: Writer, nodes: Sequence[Node], source: str) -> str:
    """Write the nodes, reading from ``source``, and return the name of their result."""
    names = {nodes[0]: source}
    for node in nodes[1:]:
        inputs = [names[value] if isinstance(value, Node) else value for value in node.inputs]
        if node.op in _SAME:
            names[node] = write(_SAME[node.op], *inputs)
        elif node.op in _REDUCTIONS:
            names[node] = write(_REDUCTIONS[node.op], *inputs, node.params["axes"], keepdims=0)
        elif node.op in _RULES:
            names[node] = _RULES[node.op](write, node, *inputs)
        else:
            raise Unsupported(node.op)
    return names[nodes[-1]]


def _channels_first(write: Writer, x: str, op: str, *inputs: Any, **attributes: Any) -> str:
    # Runtimes cancel these transposes between neighbouring layers.
    x = write(op, write("Transpose", x, perm=_TO_CHANNELS_FIRST), *inputs, **attributes)
    return write("Transpose", x, perm=_TO_CHANNELS_LAST)


def _pads(padding: Sequence[Sequence[int]]) -> list[int]:
    return np.transpose(padding).ravel().tolist()


def _linear(write: Writer, node: Node, x: str, residual: str | None = None) -> str:
    kernel = node.params["kernel"]
    bias = node.params["bias"]
    if len(node.shape) == 2:
        x = write("Gemm", x, kernel[0, 0], bias)
    else:
        options = {"strides": node.params["strides"], "pads": _pads(node.params["padding"])}
        x = _channels_first(write, x, "Conv", kernel.transpose(3, 2, 0, 1), bias, **options)
    if residual is not None:
        x = write("Add", x, residual)
    return write("Relu", x) if node.params["relu"] else x


def _convolution(write: Writer, node: Node, x: str, kernel: Any) -> str:
    params = node.params
    numbers = node.params["dimension_numbers"]
    if set(params["lhs_dilation"]) != {1}:
        raise Unsupported("a transposed convolution")
    x = write(
        "Conv",
        write("Transpose", x, perm=numbers.lhs_spec),
        write("Transpose", kernel, perm=numbers.rhs_spec),
        strides=params["window_strides"],
        pads=_pads(params["padding"]),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return write("Transpose", x, perm=np.argsort(numbers.out_spec).tolist())


def _pool(write: Writer, node: Node, x: str) -> str:
    window = pool_window(node)
    if window is None:
        raise Unsupported("pooling over other axes than rows and columns")
    sizes, strides, padding = window
    options = {"kernel_shape": sizes, "strides": strides, "pads": _pads(padding)}
    if node.op == "reduce_window_max":
        return _channels_first(write, x, "MaxPool", **options)
    mean = _channels_first(write, x, "AveragePool", count_include_pad=1, **options)
    return write("Mul", mean, np.array(math.prod(sizes), node.dtype))


def _product(write: Writer, node: Node, left: Any, right: Any) -> str:
    """As MatMul, since runtimes' Einsum fails on some batch sizes."""
    summed, batched = node.params["dimension_numbers"]

    def matrices(value: Any, side: int) -> str:
        shape = node.inputs[side].shape
        outer = list(batched[side])
        free = [axis for axis in range(len(shape)) if axis not in (*summed[side], *outer)]
        rows, columns = (summed[side], free) if side else (free, summed[side])
        order = [*outer, *rows, *columns]
        if order != sorted(order):
            value = write("Transpose", value, perm=order)
        lengths = [math.prod(shape[a] for a in axes) for axes in (*zip(outer), rows, columns)]
        return value if len(rows) == len(columns) == 1 else _reshaped(write, value, lengths)

    return _reshaped(write, write("MatMul", matrices(left, 0), matrices(right, 1)), node.shape)


def _sorted(write: Writer, node: Node, x: str) -> str:
    axis = node.params["dimension"]
    if node.shape[axis] % BATCH == 0:
        raise Unsupported("a sort over the batch")
    return write("TopK", x, [node.shape[axis]], outputs=2, axis=axis, largest=0)


def _either(write: Writer, node: Node, *flags: str) -> str:
    """OpenCV has no Or, and miscomputes with arrays of one axis."""
    columns = (write("Cast", write("Reshape", x, [-1, 1]), to=TensorProto.FLOAT) for x in flags)
    either = write("Greater", write("Add", *columns), np.float32(0.5))
    return _reshaped(write, either, node.shape)


def _first_least(write: Writer, node: Node, x: str) -> str:
    """Of each row. OpenCV's ArgMin gives other values inside a larger graph."""
    if node.params["axes"] != (1,) or len(shape := node.inputs[0].shape) != 2:
        raise Unsupported("argmin over other axes than a matrix's second")
    is_more = write("Cast", write("Greater", x, write("ReduceMin", x, [1])), to=TensorProto.FLOAT)
    places = np.arange(shape[1], dtype=np.float32)[None]
    marked = write("Add", write("Mul", is_more, np.float32(shape[1])), places)
    least = _reshaped(write, write("ReduceMin", marked, [1]), node.shape)
    return write("Cast", least, to=helper.np_dtype_to_tensor_dtype(node.dtype))


def _reshaped(write: Writer, x: Any, shape: Sequence[int]) -> str:
    return write("Reshape", x, [-1 if length % BATCH == 0 else length for length in shape])


def _reshape(write: Writer, node: Node, x: str) -> str:
    if node.op == "reshape" and node.params["dimensions"]:
        x = write("Transpose", x, perm=node.params["dimensions"])
    return _reshaped(write, x, node.shape)


def _broadcast(write: Writer, node: Node, x: Any) -> str:
    lengths = dict(zip(node.params["broadcast_dimensions"], node.inputs[0].shape, strict=True))
    shape = tuple(lengths.get(axis, 1) for axis in range(len(node.shape)))
    x = _reshaped(write, x, shape)
    if shape == node.shape:
        return x
    per_image, rest = np.divmod(node.shape, BATCH)
    batch = write("Shape", INPUT, end=1)
    fixed = np.where(rest, node.shape, 0)
    return write(
        "Expand", x, write("Add", write("Mul", batch, np.where(rest, 0, per_image)), fixed)
    )


def _slice(write: Writer, node: Node, x: str) -> str:
    ends = [2**62 if end and end % BATCH == 0 else end for end in node.params["limit_indices"]]
    strides = node.params["strides"] or [1] * len(ends)
    return write("Slice", x, node.params["start_indices"], ends, list(range(len(ends))), strides)


def _reversed(write: Writer, node: Node, x: str) -> str:
    for axis in node.params["dimensions"]:
        x = write("Gather", x, list(range(node.shape[axis]))[::-1], axis=axis)
    return x


def _pad(write: Writer, node: Node, x: str, value: Any) -> str:
    if any(between for _, _, between in node.params["padding_config"]):
        raise Unsupported("padding between elements")
    return write("Pad", x, _pads([ends[:2] for ends in node.params["padding_config"]]), value)


_SAME = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "max", "min", "neg", "abs")},
    **{name: name.title() for name in ("exp", "log", "tanh", "sqrt", "erf", "pow", "sign")},
    **{"logistic": "Sigmoid", "stop_gradient": "Identity", "copy": "Identity", "eq": "Equal"},
    **{"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
}
_REDUCTIONS = {
    "reduce_sum": "ReduceSum",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "mean": "ReduceMean",
}
_RULES: Mapping[str, Callable[..., str]] = {
    "linear": _linear,
    "conv_general_dilated": _convolution,
    "reduce_window_max": _pool,
    "reduce_window_sum": _pool,
    "dot_general": _product,
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "rev": _reversed,
    "sort": _sorted,
    "or": _either,
    "argmin": _first_least,
    "stack": lambda write, node, *xs: write(
        "Concat",
        *(write("Unsqueeze", x, [node.params["axis"]]) for x in xs),
        axis=node.params["axis"],
    ),
    "transpose": lambda write, node, x: write("Transpose", x, perm=node.params["permutation"]),
    "concatenate": lambda write, node, *xs: write("Concat", *xs, axis=node.params["dimension"]),
    "convert_element_type": lambda write, node, x: write(
        "Cast", x, to=helper.np_dtype_to_tensor_dtype(node.dtype)
    ),
    "select_n": lambda write, node, which, no, yes: write("Where", which, yes, no),
    "rsqrt": lambda write, node, x: write("Reciprocal", write("Sqrt", x)),
    "square": lambda write, node, x: write("Mul", x, x),
    "integer_pow": lambda write, node, x: write("Pow", x, np.array(node.params["y"], node.dtype)),
    "erfc": lambda write, node, x: write("Sub", np.ones((), node.dtype), write("Erf", x)),
    "expm1": lambda write, node, x: write("Sub", write("Exp", x), np.ones((), node.dtype)),
}


def compact(write: Callable[..., str], array: np.ndarray, common: Iterable[np.ndarray]) -> Any:
    """Nodes that give the array, if it is a masked copy of a ``common`` one or has few bits."""
    if array.dtype != np.float32 or array.size < _SMALL:
        return None
    for whole in (each.reshape(array.shape) for each in common if each.size == array.size):
        is_kept = array == whole
        if not (is_kept.all() or array[~is_kept].any() or array.size % 8):
            packed = np.packbits(is_kept).view(np.int8)[None]  # OpenCV misreads unsigned bytes.
            mask = write("Gather", _BITS, write("Cast", packed, to=TensorProto.INT32))
            return write("Mul", whole, write("Reshape", mask, list(array.shape)))
    steps, scales = in_8_bits(array)
    if array.ndim > 1 and np.allclose(steps * scales, array, rtol=1e-6, atol=0):
        return write("Mul", write("Cast", steps, to=TensorProto.FLOAT), scales)
    with np.errstate(over="ignore"):
        halved = array.astype(np.float16)
        is_half = np.array_equal(halved, array)
    return write("Cast", halved, to=TensorProto.FLOAT) if is_half else None
