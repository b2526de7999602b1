"""Choosing what computes the members' logits: XLA, or the sparse CPU engine."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from dre_jax import xla
from dre_jax.errors import UserError, unknown_name
from dre_jax.inference.graph import Unsupported
from dre_jax.models.network import Network, Outputs, Variables
from dre_jax.optional import cpu_kernels

ENGINES = ("auto", "xla", "sparse")
# The sparse engine wins below this share of kept multiply-adds. See docs/performance.md.
_BREAK_EVEN = 0.4
_REMEMBERED_BYTES = 5e8


class Engine(NamedTuple):
    name: str
    outputs: Callable[[np.ndarray], Outputs]  # Of uint8 images (N, H, W, C).


def check_engine(name: str) -> None:
    if name not in ENGINES:
        raise unknown_name("engine", name, ENGINES)


def make_engine(name: str, network: Network, members: Sequence[Variables]) -> Engine:
    check_engine(name)
    if name == "sparse" or (name == "auto" and _sparse_would_win(network, members)):
        cpu = cpu_kernels()
        cause = "needs Numba: pip install numba"
        try:
            if cpu and (sparse := cpu.skipping_engine(network, members)):
                return Engine("sparse", sparse)
        except Unsupported as error:
            cause = f"does not cover this model, which uses {error}"
        if name == "sparse":
            raise UserError(f"The sparse engine {cause}. Use the engine xla or auto.")
    return Engine("xla", functools.partial(network.member_outputs, jax.device_put(list(members))))


def kept_multiply_adds(network: Network, member: Variables) -> int:
    return sum(
        dense // member.params[path].size * int(np.count_nonzero(member.params[path]))
        for path, dense in network.multiply_adds.items()
    )


def _sparse_would_win(network: Network, members: Sequence[Variables]) -> bool:
    if not xla.on_cpu():
        return False
    kept = sum(kept_multiply_adds(network, member) for member in members)
    return kept < _BREAK_EVEN * len(members) * sum(network.multiply_adds.values())


def remembering(engine: Engine) -> Engine:
    """It computes an image's outputs once, for work that is done for each target in turn."""
    known: dict[bytes, tuple[np.ndarray, ...]] = {}

    def outputs(batch: np.ndarray) -> Outputs:
        keys = [hashlib.sha256(image.tobytes()).digest() for image in batch]
        if all(key in known for key in keys):
            return Outputs(
                *(np.stack(p, axis=1) for p in zip(*map(known.__getitem__, keys), strict=True))
            )
        made = engine.outputs(batch)
        if len(known) * made.features[:, 0].nbytes < _REMEMBERED_BYTES:
            known.update((key, (made[0][:, at], made[1][:, at])) for at, key in enumerate(keys))
        return made

    return Engine(engine.name, outputs)
