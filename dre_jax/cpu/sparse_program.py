"""From a member's fused graph to the arrays that the kernels run."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dre_jax.cpu.planes import GATHER, LANES, LINEAR, MAX_POOL, MEAN, Plane, Tensor
from dre_jax.inference.fusion import is_flattening
from dre_jax.inference.graph import Node, Unsupported, needed_for, pool_window

_FIELDS = 17


class Program(NamedTuple):
    instructions: np.ndarray  # int64 (count, _FIELDS)
    # Row r sums the weights from ends[r] to ends[r + 1] into one output channel of its layer.
    channels: np.ndarray
    ends: np.ndarray
    biases: np.ndarray
    offsets: np.ndarray  # Where each weight reads, from the output's position.
    weights: np.ndarray
    masks: np.ndarray  # 1 on a plane's pixels and 0 on its padding.
    source: Tensor
    results: tuple[Tensor, ...]
    workspace_size: int


def make_program(nodes: Sequence[Node]) -> Program:
    """The last node joins the results, each flattened."""
    joined: list[Any] = nodes[-1].inputs
    results = [node.inputs[0] if is_flattening(node) else node for node in joined]
    last = dataclasses.replace(nodes[-1], inputs=results)
    nodes = needed_for(last, [*nodes, last])[:-1]
    builder = _Builder()
    tensors: dict[Node, Tensor] = {}
    uses = collections.Counter(v for node in nodes for v in node.inputs if isinstance(v, Node))
    uses.update(results)
    for node in nodes:
        sources = [value for value in node.inputs if isinstance(value, Node)]
        uses.subtract(sources)
        spent = [tensors[source] for source in dict.fromkeys(sources) if not uses[source]]
        tensors[node] = builder.add(node, [tensors[source] for source in sources], spent)
        for tensor in spent:
            if tensor != tensors[node]:
                builder.release(tensor)
    return builder.finish(tensors[nodes[0]], tuple(tensors[node] for node in results))


class _Builder:
    def __init__(self) -> None:
        self.instructions: list[list[int]] = []
        self.layers: list[tuple[np.ndarray, ...]] = []  # channels, counts, biases, offsets, weights
        self.mask_starts: dict[Plane, int] = {}
        self.masks: list[np.ndarray] = []
        self.free: dict[tuple[int, ...], list[Tensor]] = collections.defaultdict(list)
        self.size = 0

    def add(self, node: Node, sources: list[Tensor], spent: list[Tensor]) -> Tensor:
        """No later node reads the ``spent`` sources."""
        if len(node.shape) not in (2, 4):
            raise Unsupported(node.op)
        plane = Plane(*node.shape[1:3]) if len(node.shape) == 4 else Plane(1, 1)
        if node.op == "input":
            return self._allocate(node.shape[-1], plane)
        if node.op == "linear":
            return self._linear(node, plane, spent, *sources)
        if node.op == "mean" and node.params["axes"] == (1, 2):
            return self._emit(MEAN, sources[0], self._allocate(node.shape[-1], plane))
        if node.op == "reduce_window_max" and (window := pool_window(node)):
            sizes, strides, padding = window
            fields = (*strides, *(-before for before, _ in padding), *sizes)
            return self._emit(MAX_POOL, sources[0], self._allocate(node.shape[-1], plane), *fields)
        raise Unsupported(node.op)

    def release(self, tensor: Tensor) -> None:
        # Only a tensor of the same shape may follow, since it relies on the padding being 0.
        self.free[tensor[1:]].append(tensor)

    def finish(self, source: Tensor, results: tuple[Tensor, ...]) -> Program:
        parts = zip(*self.layers, strict=True)
        channels, counts, biases, offsets, weights = map(np.concatenate, parts)
        return Program(
            np.array([row + [0] * (_FIELDS - len(row)) for row in self.instructions], np.int64),
            channels.astype(np.int32),
            np.concatenate([[0], counts.cumsum()]).astype(np.int64),
            biases.astype(np.float32),
            offsets.astype(np.int32),
            weights.astype(np.float32),
            np.concatenate(self.masks),
            source,
            results,
            self.size,
        )

    def _allocate(self, channels: int, plane: Plane) -> Tensor:
        shape = (channels, *plane, plane.size)
        if self.free[shape]:
            return self.free[shape].pop()
        # A plane of zeros on each side takes the reads that reach past the ends.
        self.size += (channels + 2) * plane.size
        return Tensor(self.size - (channels + 1) * plane.size, *shape)

    def _emit(self, kind: int, source: Tensor, target: Tensor, *fields: int) -> Tensor:
        self.instructions.append([kind, *source, *target, *fields])
        return target

    def _linear(
        self,
        node: Node,
        plane: Plane,
        spent: list[Tensor],
        source: Tensor,
        residual: Tensor | None = None,
    ) -> Tensor:
        kernel, strides, padding = (node.params[key] for key in ("kernel", "strides", "padding"))
        rows, columns = (
            _taps(
                kernel.shape[axis], strides[axis], padding[axis][0], source.plane[axis], plane[axis]
            )
            for axis in (0, 1)
        )
        phases = sorted({(row, column) for row, _ in rows for column, _ in columns})
        gathered = None
        if phases != [(0, 0)] or source.plane != plane or strides != (1, 1):
            gathered = self._allocate(len(phases) * source.channels, plane)
            for index, phase in enumerate(phases):
                start = gathered.start + index * source.channels * plane.size
                self._emit(GATHER, source, gathered._replace(start=start), *strides, *phase)
        tap_offsets = np.array(
            [
                phases.index((row, column)) * source.channels * plane.size + dy * plane.pitch + dx
                for row, dy in rows
                for column, dx in columns
            ]
        )
        flat = kernel.reshape(-1, kernel.shape[-1])
        inputs, outputs = np.divmod(np.flatnonzero(flat != 0), flat.shape[1])
        taps, channels = np.divmod(inputs, source.channels)
        offsets = tap_offsets[taps] + channels * plane.size
        counts = np.bincount(outputs, minlength=flat.shape[1])
        # Channels with equally many weights follow each other, so the CPU foresees each loop's end.
        ranked = counts.argsort(kind="stable")
        order = np.lexsort((offsets, outputs, counts[outputs]))
        first_row = sum(len(layer[0]) for layer in self.layers)
        by_row = (ranked, counts[ranked], node.params["bias"][ranked])
        self.layers.append((*by_row, offsets[order], flat[inputs, outputs][order]))

        # Adding to the residual in its place leaves more room in the cache.
        is_free = residual in spent and residual != source
        target = residual if residual and is_free else self._allocate(flat.shape[1], plane)
        fields = (first_row, plane.vectors, plane.tiles, self._mask(plane), node.params["relu"])
        self._emit(LINEAR, gathered or source, target, *fields, residual.start if residual else -1)
        if gathered:
            self.release(gathered)
        return target

    def _mask(self, plane: Plane) -> int:
        if plane not in self.mask_starts:
            positions = np.arange(plane.tiles * plane.vectors * LANES)
            rows, columns = np.divmod(positions, plane.pitch)
            self.mask_starts[plane] = sum(map(len, self.masks))
            self.masks.append(((rows < plane.height) & (columns < plane.width)).astype(np.float32))
        return self.mask_starts[plane]


def _taps(size: int, stride: int, pad: int, length: int, out_length: int) -> list[tuple[int, int]]:
    """For each kernel position along one axis, its phase and its shift of -1, 0 or 1.

    Phase p is the input sampled at ``stride * i + p``, and has the output's length.
    """
    taps = []
    for reach in range(-pad, size - pad):
        shift = min(max(reach // stride, -1), 1)
        # A shift reads a 0 past the phase's end, which is right only if the input ends there too.
        if shift == 1 and stride * (out_length - 1) + reach < length:
            shift = 0
        taps.append((reach - stride * shift, shift))
    return taps
