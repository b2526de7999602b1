"""A vision transformer for small images (after Dosovitskiy et al. 2021)."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.models.layers import attention, dense, kaiming_normal

_PATCHES_PER_SIDE = 8
_HEAD_WIDTH = 64


class ViT(nn.Module):
    """Positions are fixed sines and tokens are averaged, so every weight is in a kernel."""

    classes: int
    width: int = 256
    depth: int = 6
    affine: bool = False

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        def norm(x: Array, name: str) -> Array:
            return nn.LayerNorm(use_scale=self.affine, use_bias=self.affine, name=name)(x)

        patch = (max(2, min(images.shape[1:3]) // _PATCHES_PER_SIDE),) * 2
        x = nn.Conv(
            self.width, patch, patch, use_bias=self.affine, kernel_init=kaiming_normal, name="stem"
        )(images)
        positions = _positions(*x.shape[1:])
        x = norm(x.reshape(len(x), -1, self.width), "stem_norm") + positions.astype(x.dtype)
        for index in range(self.depth):
            name = f"block{index + 1}"
            x = x + self._attention(norm(x, f"{name}_norm_a"), name)
            y = dense(2 * self.width, self.affine, name=f"{name}_up")(norm(x, f"{name}_norm_b"))
            x = x + dense(self.width, self.affine, name=f"{name}_down")(nn.gelu(y))
        features = norm(x.mean(axis=1), "final_norm")
        return dense(self.classes, self.affine, name="classifier")(features)

    def _attention(self, x: Array, name: str) -> Array:
        # Flax's own attention has kernels whose fan-in is not all axes but the last.
        heads = math.gcd(self.width, max(1, self.width // _HEAD_WIDTH))
        query, key, value = (
            dense(self.width, self.affine, name=f"{name}_{part}")(x).reshape(
                *x.shape[:2], heads, -1
            )
            for part in ("query", "key", "value")
        )
        mixed = attention(query, key, value).reshape(x.shape)
        return dense(self.width, self.affine, name=f"{name}_out")(mixed)


def _positions(rows: int, columns: int, width: int) -> Array:
    """Shape (1, rows * columns, width): waves along each axis, from short to long."""
    places = np.indices((rows, columns)).reshape(2, -1, 1)
    angles = places * np.geomspace(1, 0.05, math.ceil(width / 4))
    return jnp.asarray(np.concatenate([*np.sin(angles), *np.cos(angles)], -1)[None, :, :width])
