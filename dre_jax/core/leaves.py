"""Any pytree as a flat dictionary of its arrays, and back."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array

# Arrays by path, such as "stage1_block1/conv_a/kernel".
Arrays = dict[str, Array]
# A function of a leaf's path and array, or a prefix of the tree whose leaves are booleans.
Filter: TypeAlias = Callable[[str, Array], bool] | Any


def named_leaves(tree: Any) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(tree)
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in pairs}
    if len(named) < len(pairs):
        raise ValueError("Two leaves have the same path when their keys are joined by '/'.")
    return named


def named_arrays(tree: Any) -> Arrays:
    return {path: leaf for path, leaf in named_leaves(tree).items() if _is_array(leaf)}


@jax.tree_util.register_static
@dataclass(frozen=True)
class Structure:
    """All of a pytree but its arrays. Equinox, for one, keeps functions among its leaves."""

    treedef: Any
    paths: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, tree: Any) -> "Structure":
        leaves = named_leaves(tree)
        constants = tuple((path, leaf) for path, leaf in leaves.items() if not _is_array(leaf))
        return cls(jax.tree.structure(tree), tuple(leaves), constants)

    def whole(self, arrays: Arrays) -> Any:
        return self.part(dict(self.constants) | arrays)

    def part(self, arrays: Arrays) -> Any:
        """The tree with None at every other leaf."""
        return self.treedef.unflatten([arrays.get(path) for path in self.paths])

    def for_optimizer(self, arrays: Arrays) -> Any:
        """`part`; or the flat dictionary, if a rule trains arrays that the tree lacks."""
        return self.part(arrays) if arrays.keys() <= set(self.paths) else arrays

    def chosen(self, choice: Filter, arrays: Arrays) -> Arrays:
        # An Equinox module of booleans is callable too, but is no leaf.
        if callable(choice) and jax.tree_util.all_leaves([choice]):
            return {path: array for path, array in arrays.items() if choice(path, array)}
        flags = named_leaves(jax.tree.broadcast(choice, self.whole(arrays)))
        return {path: array for path, array in arrays.items() if flags[path]}

    def __repr__(self) -> str:
        return f"Structure({len(self.paths)} leaves)"


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def take(members: Any, slots: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[slots], members)


def own_mesh(array: Array) -> contextlib.AbstractContextManager[Any]:
    """Arrays that are made beside one with explicit axes need its mesh, which may not be set."""
    mesh = jax.typeof(array).sharding.mesh
    return jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext()
