"""One mesh over all devices, with a member axis and a data axis."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dre_jax import hosts

MEMBER, DATA = "member", "data"


@dataclass(frozen=True, eq=False)
class DeviceMesh:
    devices: np.ndarray  # (member axis, data axis)

    @classmethod
    def of(cls, member_counts: Iterable[int], devices: Sequence[Any]) -> "DeviceMesh":
        """Members exchange nothing, so they get the longest axis that divides every count."""
        return cls(np.array(devices).reshape(math.gcd(len(devices), *member_counts), -1))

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
        whole, by_member = PartitionSpec(), PartitionSpec(MEMBER)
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
