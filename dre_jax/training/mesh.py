"""One mesh over all devices, and the training state as it lives on them."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dre_jax import hosts
from dre_jax.core.algorithm import Member, State
from dre_jax.core.leaves import take
from dre_jax.methods.interface import group, with_group

TOTAL_NAMES = ("examples", "loss", "cross_entropy", "correct")

TOTALS = "totals"  # The group of a member's extras that holds these sums over the epoch:

MEMBER = "member"
DATA = "data"


@dataclass(frozen=True, eq=False)
class DeviceMesh:
    devices: np.ndarray  # (member axis, data axis)

    @classmethod
    def of(cls, members: int, devices: Sequence[Any]) -> "DeviceMesh":
        """Members exchange nothing, so they get the longest axis that divides their number."""
        return cls(np.array(devices).reshape(math.gcd(len(devices), members), -1))

    @property
    def is_cpu(self) -> bool:
        return self.devices.flat[0].platform == "cpu"

    @property
    def member_devices(self) -> int:
        return self.devices.shape[0]

    @property
    def data_devices(self) -> int:
        return self.devices.shape[1]

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(self.devices, (MEMBER, DATA))

    def replicate(self, tree: Any) -> Any:
        return self._place(tree, PartitionSpec())

    def spread_members(self, tree: Any) -> Any:
        return self._place(tree, PartitionSpec(MEMBER))

    def spread_rows(self, rows: np.ndarray, read: Callable[[np.ndarray], np.ndarray]) -> Array:
        """``read(rows)`` for rows (members, ..., batch). A process reads only its devices' part."""
        if self.devices.size == 1:
            return jax.device_put(read(rows))
        by_data = DATA if rows.shape[-1] % self.data_devices == 0 else None
        spec = PartitionSpec(MEMBER, *[None] * (rows.ndim - 2), by_data)
        shape = (*rows.shape, *read(rows.ravel()[:1]).shape[1:])

        def read_part(part: Any) -> np.ndarray:
            return read(rows[part[: rows.ndim]])

        return jax.make_array_from_callback(shape, NamedSharding(self.mesh, spec), read_part)

    def fetch(self, tree: Any) -> Any:
        """Whole NumPy arrays, in every process."""
        return jax.device_get(self.localise(self._gathered(tree)) if hosts.are_several() else tree)

    def localise(self, replicated: Any) -> Any:
        """This process's first copy of arrays that every device has whole."""
        if self.devices.size == 1:
            return replicated
        return jax.tree.map(lambda array: array.addressable_data(0), replicated)

    def over_members(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Give each part of the mesh its own members of ``step(frozen, chunk, batch, clock)``.

        The data axis is left to the compiler, so the step is written as if it held the whole
        batch, and BatchNorm's statistics and the robust weights are those of the whole batch.
        """
        if self.devices.size == 1:
            return step
        whole = PartitionSpec()
        by_member = PartitionSpec(MEMBER)
        return jax.shard_map(
            step,
            mesh=self.mesh,
            in_specs=(whole, by_member, by_member, whole),
            out_specs=by_member,
            axis_names={MEMBER} if self.data_devices > 1 else {MEMBER, DATA},
            check_vma=False,
        )

    def over_data(self, examples: Array) -> Array:
        """Within a step: split the leading axis over the data axis, evenly or not."""
        if self.data_devices == 1:
            return examples
        return jax.lax.with_sharding_constraint(examples, PartitionSpec(DATA))

    @property
    def member_sharding(self) -> NamedSharding | None:
        return NamedSharding(self.mesh, PartitionSpec(MEMBER)) if self.devices.size > 1 else None

    @property
    def whole_sharding(self) -> NamedSharding | None:
        return NamedSharding(self.mesh, PartitionSpec()) if self.devices.size > 1 else None

    def _place(self, tree: Any, spec: PartitionSpec) -> Any:
        if self.devices.size == 1:
            return jax.device_put(tree)
        sharding = NamedSharding(self.mesh, spec)
        return jax.tree.map(
            lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__), tree
        )

    @functools.cached_property
    def _gathered(self) -> Callable[[Any], Any]:
        return jax.jit(lambda tree: tree, out_shardings=self.whole_sharding)


class Chunks:
    def __init__(self, state: State, mesh: DeviceMesh, size: int) -> None:
        self.mesh = mesh
        self.ids = np.asarray(state.members.id)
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
