"""Making the training state, and moving members between the host and device chunks.

Between epochs the state is NumPy arrays with a leading member axis, whatever the chunk size.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.config.schema import Config
from dre_jax.methods.interface import Member, Method, State, Stream, key_for
from dre_jax.models.network import Network
from dre_jax.training.step import TOTALS


def initial_state(config: Config, network: Network, method: Method) -> State:
    @jax.jit
    def init_member(slot: Array) -> Member:
        member_id = config.method.first_member + slot
        trained, extras = method.init_member(member_id, slot)
        return Member(
            id=member_id,
            trained=trained,
            velocity=jax.tree.map(jnp.zeros_like, trained),
            batch_stats=network.init(key_for(config.seed, Stream.MEMBER, member_id)).batch_stats,
            extras=extras,
            totals=dict.fromkeys(TOTALS, jnp.float32(0)),
        )

    members = [jax.device_get(init_member(np.int32(slot))) for slot in range(method.members)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *members)
    return State(jax.device_get(jax.jit(method.init_shared)()), stacked)


def chunk_slots(slots: Sequence[int], size: int) -> list[np.ndarray]:
    return [np.array(slots[start : start + size]) for start in range(0, len(slots), size)]


def take(members: Any, slots: np.ndarray | int) -> Any:
    return jax.tree.map(lambda leaf: leaf[slots], members)


def put(members: Member, slots: Sequence[np.ndarray], chunks: Sequence[Member]) -> Member:
    """``members`` with the chunks, brought back from the device, in their slots."""

    def merge(leaf: np.ndarray, *parts: Array) -> np.ndarray:
        merged = np.array(leaf)
        for where, part in zip(slots, parts, strict=True):
            merged[where] = part
        return merged

    return jax.tree.map(merge, members, *chunks)


def non_finite_members(members: Member) -> list[int]:
    """The ids of members with a NaN or infinity. Scores can have one while the loss has none."""
    leaves = jax.tree.leaves((members.totals, members.trained, members.batch_stats))
    finite = [np.isfinite(leaf).reshape(len(leaf), -1).all(axis=1) for leaf in leaves]
    return np.asarray(members.id)[~np.all(finite, axis=0)].tolist()
