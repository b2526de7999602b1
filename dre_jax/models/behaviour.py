"""Knowing a user's module again by what it computes. Its code cannot be stored."""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np

from dre_jax.models.network import Network, Variables

OTHER_OUTPUTS = "It has the same arrays, but gives other outputs, as another activation would."
_IMAGES = 4
_KEPT = 32
_TOLERANCE = 0.02  # Of the largest output. It lets a bfloat16 module move to another device.


def module_outputs(network: Network) -> list[float]:
    return _made_up_logits(network).ravel()[:_KEPT].tolist()


def ends_in_softmax(network: Network) -> bool:
    logits = _made_up_logits(network).astype(float)
    return bool(logits.min() >= 0 and np.allclose(logits.sum(axis=-1), 1, atol=_TOLERANCE))


@functools.lru_cache(maxsize=8)
def _made_up_logits(network: Network) -> np.ndarray:
    """For made-up weights and images, which are the same everywhere."""
    random = np.random.RandomState(0)

    def made_up(like: Variables) -> Variables:
        return jax.tree.map_with_path(
            lambda path, leaf: _array(random, str(path[-1].key), leaf.shape), like
        )

    top = made_up(network.shapes)
    trunk = network.trunk and made_up(network.trunk.variables)
    images = random.randint(256, size=(_IMAGES, *network.preprocess.image_shape)).astype(np.uint8)

    def logits(top: Variables, trunk: Variables | None, images: jax.Array) -> jax.Array:
        return network.logits(top, network.inputs(images, trunk))

    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(logits)(top, trunk, images))


def behaves_alike(stored: Sequence[float | str | None] | None, network: Network) -> bool:
    """True too if nothing was stored."""
    if stored is None:
        return True
    old = np.array(stored, float)
    new = np.array(module_outputs(network))
    scale = np.abs(old[np.isfinite(old)]).max(initial=0)
    return old.shape == new.shape and np.allclose(old, new, 0, _TOLERANCE * scale, equal_nan=True)


def _array(random: np.random.RandomState, path: str, shape: tuple[int, ...]) -> np.ndarray:
    draws = random.standard_normal(shape)
    if path.endswith(("scale", "var")):
        return np.asarray(np.exp(0.1 * draws), np.float32)
    return np.asarray(
        draws / math.sqrt(math.prod(shape[:-1]) if len(shape) > 1 else 100), np.float32
    )
