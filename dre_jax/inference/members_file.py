"""The members of any pytree on disk: shared arrays once, and each mask as bits."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.core.algorithm import Algorithm, State
from dre_jax.core.leaves import Arrays, Structure, named_arrays
from dre_jax.errors import UserError, abbreviated
from dre_jax.files import PathLike, atomic_write, check_output
from dre_jax.inference.tensor_file import TensorFormat

FORMAT = TensorFormat("members file", "dre_jax_members", version=1)


class Members(NamedTuple):
    """Trained members. Every array has a leading member axis."""

    params: Any  # As from ``algorithm.params(state)``.
    masks: Any  # As from ``algorithm.masks(state)``.
    model_state: Any


def save_members(path: PathLike, algorithm: Algorithm, state: State) -> None:
    """Write what the members need to predict. Scores and the optimiser's state are left out.

    An array that all members share is stored once, and a masked one adds a bit an entry for each
    member. Random keys are not stored. A file of another kind is never replaced.
    """
    check_output(Path(path), is_replaceable=FORMAT.describes(Path(path)))
    params = _without_keys(algorithm.params(state))
    masks = _without_keys(algorithm.masks(state))
    model_state = state.members.model_state
    tensors = {f"state/{name}": array for name, array in _without_keys(model_state).items()}
    for name, stacked in params.items():
        shared = state.frozen.get(name)
        mask = masks.get(name)
        # A rule may make more of a frozen array than a masked copy.
        if shared is None or not (stacked == _spread(shared, mask, len(stacked))).all():
            tensors[f"member/{name}"] = stacked
        else:
            tensors[f"shared/{name}"] = shared
        if mask is not None:
            tensors[f"mask/{name}"] = jnp.packbits(mask)
    header = {"members": len(state.members.id)}
    content = FORMAT.serialise(header, {k: np.asarray(v, order="C") for k, v in tensors.items()})
    with atomic_write(Path(path)) as file:
        file.write(content)


def load_members(path: PathLike, params: Any, model_state: Any = None) -> Members:
    """Read what `save_members` wrote.

    Args:
        path: The file.
        params: A tree like the one that ``init`` was given. The file holds no code, so this gives
            the structure, the leaves that are not arrays, and any random keys.
        model_state: Likewise, if the members have one.
    """
    if not Path(path).is_file():
        raise UserError(f"There is no file {path}.")
    header, tensors = FORMAT.read(Path(path))
    count = header["members"]
    shared, separate, bits, states = (
        {k.removeprefix(group): jnp.asarray(v) for k, v in tensors.items() if k.startswith(group)}
        for group in ("shared/", "member/", "mask/", "state/")
    )
    shapes = {name: array.shape for name, array in shared.items()} | _member_shapes(separate)
    _check_like(path, "params", params, shapes)
    _check_like(path, "model_state", model_state, _member_shapes(states))
    masks = {name: _unpacked(packed, (count, *shapes[name])) for name, packed in bits.items()}
    arrays = {name: _spread(array, masks.get(name), count) for name, array in shared.items()}
    return Members(
        _filled(params, arrays | separate, count),
        Structure.of(params).part(masks),
        _filled(model_state, states, count),
    )


def _without_keys(tree: Any) -> Arrays:
    arrays = named_arrays(tree).items()
    return {name: a for name, a in arrays if not jnp.issubdtype(a.dtype, jax.dtypes.prng_key)}


def _spread(shared: Array, mask: Array | None, count: int) -> Array:
    stacked = jnp.broadcast_to(shared, (count, *shared.shape))
    return stacked if mask is None else stacked * mask.astype(stacked.dtype)


def _unpacked(bits: Array, shape: tuple[int, ...]) -> Array:
    return jnp.unpackbits(bits, count=math.prod(shape)).astype(bool).reshape(shape)


def _member_shapes(stacked: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape[1:] for name, array in stacked.items()}


def _check_like(path: PathLike, argument: str, tree: Any, stored: dict[str, Any]) -> None:
    given = {name: array.shape for name, array in _without_keys(tree).items()}
    differing = [
        f"{name} ({given.get(name, 'missing')} here, {stored.get(name, 'missing')} in the file)"
        for name in sorted(given.keys() | stored.keys())
        if given.get(name) != stored.get(name)
    ]
    if differing:
        raise UserError(f"{argument} is not like that of {path}: {abbreviated(differing, 3)}.")


def _filled(like: Any, stacked: Arrays, count: int) -> Any:
    keys = {n: _spread(a, None, count) for n, a in named_arrays(like).items() if n not in stacked}
    return Structure.of(like).whole(keys | stacked)
