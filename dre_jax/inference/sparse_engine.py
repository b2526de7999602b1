"""Running an ensemble's programs on all cores."""

import functools
import itertools
import math
import threading
from collections.abc import Sequence

import jax
import numpy as np

from dre_jax import xla
from dre_jax.inference.fusion import fuse
from dre_jax.inference.graph import Unsupported, trace
from dre_jax.inference.sparse_program import Program, make_program
from dre_jax.kernels.threads import pool
from dre_jax.models.network import Network, Variables

_JOBS_PER_CORE = 4
_ALIGNMENT = 64


class SparseEngine:
    """Maps uint8 images (N, H, W, C) to logits (members, N, classes)."""

    def __init__(self, network: Network, members: Sequence[Variables]) -> None:
        if network.trunk:
            raise Unsupported("a shared trunk")
        self._network = network
        self._programs = [_plan(network, member) for member in members]
        self._local = threading.local()

        from dre_jax.kernels import sparse_loops

        self._run = sparse_loops.run

    def __call__(self, images: np.ndarray) -> np.ndarray:
        count = len(images)
        inputs = np.array(self._network.encode(images))[:count]
        logits = np.empty((len(self._programs), count, self._network.classes), np.float32)
        # A job is one member on a few images; several a core even out their ends.
        size = math.ceil(count / math.ceil(_JOBS_PER_CORE * xla.cores() / len(self._programs)))

        def work(job: tuple[int, int]) -> None:
            member, rows = job[0], slice(job[1], job[1] + size)
            self._run(self._programs[member], self._workspace(), inputs[rows], logits[member, rows])

        list(pool().map(work, itertools.product(range(len(logits)), range(0, count, size))))
        return logits

    def _workspace(self) -> np.ndarray:
        # The members have the same layers, and so the same layout.
        if not hasattr(self._local, "workspace"):
            memory = np.zeros(self._programs[0].workspace_size + _ALIGNMENT, np.float32)
            self._local.workspace = memory[-memory.ctypes.data % _ALIGNMENT // memory.itemsize :]
        return self._local.workspace


def _plan(network: Network, member: Variables) -> Program:
    logits = functools.partial(network.logits, jax.device_get(member))
    return make_program(fuse(trace(logits, network.input_shape, np.float32), all_linear=True))
