"""The training state as it lives on the devices: in chunks of members that the step donates."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.core.algorithm import Member, State
from dre_jax.core.leaves import take
from dre_jax.methods.extras import group, with_group
from dre_jax.training.mesh import DeviceMesh
from dre_jax.training.step import TOTALS


class Chunks:
    def __init__(self, state: State, mesh: DeviceMesh, size: int) -> None:
        self.mesh, self.ids = mesh, np.asarray(state.members.id)
        self.slots = np.split(np.arange(len(self.ids)), range(size, len(self.ids), size))
        self.frozen = mesh.replicate(state.frozen)
        self.local_frozen = mesh.localise(self.frozen)
        self.members = [mesh.spread_members(take(state.members, slots)) for slots in self.slots]
        # The frozen weights never change, so the host's copy serves every checkpoint.
        self._rest = state._replace(members=None)  # type: ignore[arg-type]

    def snapshot(self, step: int) -> State:
        """A copy on this process's first device, which later steps leave alone."""
        joined = self.mesh.localise(_joined(self.mesh.whole_sharding)(self.members))
        return self._rest._replace(step=np.int32(step), members=joined)  # type: ignore[arg-type]

    def non_finite_losses(self) -> list[int]:
        losses = np.concatenate(self.mesh.fetch([group(c, TOTALS)["loss"] for c in self.members]))
        return self.ids[~np.isfinite(losses)].tolist()

    def reset_totals(self) -> None:
        for index, chunk in enumerate(self.members):
            zeros = {
                name: np.zeros(total.shape, total.dtype)
                for name, total in group(chunk, TOTALS).items()
            }
            self.members[index] = with_group(chunk, TOTALS, self.mesh.spread_members(zeros))


def non_finite_members(members: Member) -> list[int]:
    """The ids of members with a NaN or infinity. Scores can have one while the loss has none."""
    is_finite = _are_finite((group(members, TOTALS), members.trained, members.model_state))
    return np.asarray(members.id)[~np.asarray(is_finite)].tolist()


@jax.jit
def _are_finite(tree: Any) -> Array:
    rows = [jnp.isfinite(leaf).reshape(len(leaf), -1).all(axis=1) for leaf in jax.tree.leaves(tree)]
    return jnp.stack(rows).all(axis=0)


@functools.cache
def _joined(sharding: Any) -> Any:
    def join(chunks: list[Member]) -> Member:
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves).copy(), *chunks)

    return jax.jit(join, out_shardings=sharding)
