"""Running an ensemble's programs on all cores."""

import itertools
import math
import threading
from collections.abc import Sequence

import jax
import numpy as np

from dre_jax import xla
from dre_jax.cpu.sparse_program import Program, make_program
from dre_jax.inference.fusion import fuse
from dre_jax.inference.graph import Unsupported, trace
from dre_jax.models.network import Network, Outputs, Variables
from dre_jax.threads import pool

_JOBS_PER_CORE = 4
_ALIGNMENT = 64


class SparseEngine:
    """Maps uint8 images (N, H, W, C) to the members' logits and features."""

    def __init__(self, network: Network, members: Sequence[Variables]) -> None:
        if network.trunk:
            raise Unsupported("a shared trunk")
        self._network = network
        self._programs = [_plan(network, member) for member in members]
        self._local = threading.local()

    def __call__(self, images: np.ndarray) -> Outputs:
        inputs = np.asarray(self._network.encode(images))[: len(images)]
        return self._network.over_views(lambda view: self._outputs(view.copy()), inputs)

    def warm_up(self) -> None:
        """Compile the loops."""
        self._outputs(np.zeros((1, *self._network.input_shape), np.float32))

    def _outputs(self, inputs: np.ndarray) -> Outputs:
        from dre_jax.cpu.sparse_loops import run

        count = len(inputs)
        width = sum(each.channels * each.height * each.width for each in self._programs[0].results)
        joined = np.empty((len(self._programs), count, width), np.float32)
        # A job is one member on a few images; several a core even out their ends.
        size = math.ceil(count / math.ceil(_JOBS_PER_CORE * xla.cores() / len(self._programs)))

        def work(job: tuple[int, int]) -> None:
            member = job[0]
            rows = slice(job[1], job[1] + size)
            run(self._programs[member], self._workspace(), inputs[rows], joined[member, rows])

        list(pool().map(work, itertools.product(range(len(joined)), range(0, count, size))))
        return Outputs(*np.split(joined, [self._network.classes], axis=-1))

    def _workspace(self) -> np.ndarray:
        # The members have the same layers, and so the same layout.
        if not hasattr(self._local, "workspace"):
            memory = np.zeros(self._programs[0].workspace_size + _ALIGNMENT, np.float32)
            self._local.workspace = memory[-memory.ctypes.data % _ALIGNMENT // memory.itemsize :]
        return self._local.workspace


def _plan(network: Network, member: Variables) -> Program:
    def joined(inputs: jax.Array) -> jax.Array:
        return jax.lax.concatenate(network.view_outputs(jax.device_get(member), inputs), 1)

    return make_program(fuse(trace(joined, network.input_shape, np.float32), all_linear=True))
