"""Ways to bring a model of one's own: a function of any pytree, or a trunk with a top."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from dre_jax.config.own_code import import_named, imported, users_file
from dre_jax.core.leaves import Arrays, Structure, named_arrays


class SharedTrunk(NamedTuple):
    """A frozen ``trunk`` that runs once an image, and the ``top`` of which each member has its own.

    Both are called as ``module(inputs, train=...)``, the trunk always with ``train=False``. Its
    weights are those that its ``init`` gives: to bring trained ones, use `as_module`.
    """

    trunk: nn.Module
    top: nn.Module


# Or what makes one from the number of classes, or the name of either, as in "mine.py:Net".
OwnModule: TypeAlias = nn.Module | SharedTrunk | Callable[[int], Any] | str


def built_module(module: OwnModule, classes: int) -> Any:
    found: Any = imported(import_named(module)) if isinstance(module, str) else module
    if isinstance(found, nn.Module) or not (inspect.isclass(found) or inspect.isfunction(found)):
        return found
    with users_file(Path(inspect.unwrap(found).__name__)):
        return cast(Callable[[int], Any], found)(classes)


class Function(nn.Module):
    function: Callable[[Any, Array], Array]
    structure: Structure
    start: Callable[[str], Array]

    @nn.compact
    def __call__(self, inputs: Array, train: bool) -> Array:
        constants = dict(self.structure.constants)
        arrays = {}
        for path in self.structure.paths:
            if path not in constants:
                arrays[path] = start = self.start(path)
                if jnp.issubdtype(start.dtype, jnp.floating):
                    layer, _, name = _parameter_path(path, start).partition("/")
                    arrays[path] = self.scope.push(layer).param(name, lambda _, value=start: value)  # type: ignore[union-attr]
        return self.function(self.structure.whole(arrays), inputs)

    @nn.nowrap
    def parameters(self, tree: Any) -> Arrays:
        """A tree like the one that the module was made from, as the module's flat parameters."""
        arrays = named_arrays(tree).items()
        floats = ((p, a) for p, a in arrays if jnp.issubdtype(a.dtype, jnp.floating))
        return {_parameter_path(path, self.start(path)): array for path, array in floats}


def as_module(apply: Callable[[Any, Array], Array], params: Any) -> nn.Module:
    """``apply(params, inputs)`` as a module for `fit`, `load` and `Ensemble.from_members`.

    ``params`` is any pytree of one network, and gives the module's initial weights. Its
    floating-point leaves with two or more axes count as kernels.

    >>> import jax
    >>> module = as_module(lambda params, x: x @ params["w"], {"w": jnp.eye(2)})
    >>> module.init_with_output(jax.random.key(0), jnp.ones(2), False)[0].tolist()
    [1.0, 1.0]
    """
    arrays = {path: jnp.asarray(array) for path, array in named_arrays(params).items()}
    return Function(apply, Structure.of(params), arrays.__getitem__)


def _parameter_path(path: str, array: Array) -> str:
    return f"{path.replace('/', '.') or 'weights'}/{'kernel' if array.ndim >= 2 else 'value'}"
