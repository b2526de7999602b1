"""The two small networks of the pool-then-calibrate paper."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from dre_jax.models.layers import batch_norm, conv, dense, kaiming_normal


def _halved(x: Array, train: bool) -> Array:
    count, height, width, channels = x.shape
    if train and height % 2 == width % 2 == 0:  # The gradient of max_pool is a slow scatter.
        x = x.reshape(count, height // 2, 2, width // 2, 2, channels)
        rows = jnp.maximum(x[:, :, 0], x[:, :, 1])
        return jnp.maximum(rows[:, :, :, 0], rows[:, :, :, 1])
    return nn.max_pool(x, (2, 2), strides=(2, 2), padding="SAME")


class ResNet9(nn.Module):
    """The nine-layer ResNet of David Page."""

    classes: int
    width: int = 64
    affine: bool = False

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        def unit(x: Array, features: int, name: str) -> Array:
            x = conv(features, 3, name=f"{name}_conv")(x)
            return nn.relu(batch_norm(train, self.affine, name=f"{name}_norm")(x))

        x = unit(images, self.width, "stem")
        for stage in (1, 2, 3):
            features = self.width * 2**stage
            x = _halved(unit(x, features, f"stage{stage}"), train)
            if stage != 2:
                x = x + unit(unit(x, features, f"stage{stage}_a"), features, f"stage{stage}_b")
        x = nn.max_pool(x, x.shape[1:3]).reshape(len(x), -1)
        # Maxima are large, so the original scales its logits down.
        return dense(self.classes, self.affine, name="classifier")(x) * 0.125


class MnistNet(nn.Module):
    """Two unpadded convolutions, pooling and one hidden dense layer."""

    classes: int
    width: int = 32
    affine: bool = False

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        def activated(x: Array, name: str) -> Array:
            # Frozen weights cannot make up for the signal that a mask takes away.
            return nn.relu(x if self.affine else batch_norm(train, False, name=name)(x))

        x = images
        for number in (1, 2):
            x = nn.Conv(
                number * self.width,
                (3, 3),
                padding="VALID" if min(x.shape[1:3]) > 2 else "SAME",
                use_bias=self.affine,
                kernel_init=kaiming_normal,
                name=f"conv{number}",
            )(x)
            x = activated(x, f"norm{number}")
        x = dense(4 * self.width, self.affine, name="hidden")(_halved(x, train).reshape(len(x), -1))
        return dense(self.classes, self.affine, name="classifier")(activated(x, "norm3"))
