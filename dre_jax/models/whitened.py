"""A shallow network for time to accuracy, in the manner of cifar10-airbench (Jordan 2024)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.models.layers import batch_norm, conv, dense, halved

_STRIDES = {"cifar": 1, "strided": 2, "imagenet": 4}
_CHROMA_FREQUENCY = 2.1  # Colour counts as much as brightness at this many half waves a patch.
_WHITENING_EPSILON = 1e-3  # Fainter components are noise, and are not raised to the others' level.
_LOGIT_SCALE = 0.125  # Maxima are large.


def cosine_filters(side: int, channels: int, count: int) -> np.ndarray:
    """The smoothest orthonormal cosine waves over a patch and its colours, (side, side, in, out).

    They are close to the principal components of the patches of any natural pictures.
    """

    def waves(length: int) -> np.ndarray:
        basis = np.cos(np.pi / length * np.outer(np.arange(length) + 0.5, np.arange(length)))
        return basis / np.linalg.norm(basis, axis=0)

    filters = np.einsum("cw,yu,xv->yxcwuv", waves(channels), waves(side), waves(side))
    colour, down, across = np.indices((channels, side, side))
    frequencies = np.hypot(down, across) + _CHROMA_FREQUENCY * (colour > 0)
    smoothest = np.argsort(frequencies, axis=None, kind="stable")[:count]
    return filters.reshape(side, side, channels, -1)[..., smoothest].astype(np.float32)


class WhitenedNet(nn.Module):
    """A fixed whitening layer, then three stages that each pool after their first convolution."""

    classes: int
    width: int = 64
    stem: str = "cifar"
    affine: bool = False

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        def activated(x: Array, name: str) -> Array:
            return nn.relu(batch_norm(train, self.affine, name=f"{name}_norm")(x))

        x = self._whitened(images, train)
        for stage in (1, 2, 3):
            name, features = f"stage{stage}", self.width * 2 ** (stage - 1)
            x = conv(features, 3, name=f"{name}_a")(x)
            # A stride has done the first stage's pooling.
            x = activated(halved(x, train) if stage > 1 or self.stem == "cifar" else x, f"{name}_a")
            if stage > 1:
                x = activated(conv(features, 3, name=f"{name}_b")(x), f"{name}_b")
        x = x.max(axis=(1, 2)) if train else nn.max_pool(x, x.shape[1:3]).reshape(len(x), -1)
        return dense(self.classes, self.affine, name="classifier")(x) * _LOGIT_SCALE

    def _whitened(self, images: Array, train: bool) -> Array:
        """The filters decorrelate a patch, and BatchNorm levels them. Both signs pass the ReLU."""
        stride, channels = _STRIDES[self.stem], images.shape[-1]
        count = (8 if channels == 1 else 16) * min(stride, 2)
        filters = cosine_filters(stride + 2, channels, count)
        both = jnp.asarray(np.concatenate([filters, -filters], axis=-1), images.dtype)
        x = jax.lax.conv_general_dilated(
            images, both, (stride,) * 2, ((1, 1),) * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        norm = batch_norm(train, False, epsilon=_WHITENING_EPSILON, name="whitening")
        return nn.relu(norm(x))
