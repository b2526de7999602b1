"""Small networks: those of the pool-then-calibrate paper's code, and their relatives."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from dre_jax.models.layers import batch_norm, conv, dense, halved, kaiming_normal, pytorch_default


def _convolved(
    x: Array, features: int, size: int = 3, stride: int = 1, *, is_padded: bool = True, name: str
) -> Array:
    options = {"padding": size // 2 * is_padded, "use_bias": False, "kernel_init": pytorch_default}
    return nn.Conv(features, (size, size), stride, name=name, **options)(x)  # type: ignore[arg-type]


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
            x = halved(unit(x, features, f"stage{stage}"), train)
            if stage != 2:
                x = x + unit(unit(x, features, f"stage{stage}_a"), features, f"stage{stage}_b")
        x = nn.max_pool(x, x.shape[1:3]).reshape(len(x), -1)
        # Maxima are large, so the original scales its logits down.
        return dense(self.classes, self.affine, name="classifier")(x) * 0.125


class FastResNet(nn.Module):
    """A lighter relative of `ResNet9`, which strides first and narrows at its end."""

    classes: int
    width: int = 64
    affine: bool = False

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        def unit(x: Array, name: str, widening: int, *shape: int, is_padded: bool = True) -> Array:
            features = widening * self.width
            x = _convolved(x, features, *shape, is_padded=is_padded, name=f"{name}_conv")
            return nn.relu(batch_norm(train, self.affine, name=f"{name}_norm")(x))

        x = unit(unit(images, "stem", 1), "stage1", 2, 5, 2)
        x = x + unit(unit(x, "stage1_a", 2), "stage1_b", 2)
        x = halved(unit(x, "stage2", 4), train)
        x = x + unit(unit(x, "stage2_a", 4), "stage2_b", 4)
        x = unit(x, "last", 2, is_padded=min(x.shape[1:3]) < 3)
        x = nn.max_pool(x, x.shape[1:3]).reshape(len(x), -1)
        return nn.Dense(self.classes, False, kernel_init=pytorch_default, name="classifier")(x)


class MnistNet(nn.Module):
    """Two unpadded convolutions, pooling and one hidden dense layer."""

    classes: int
    width: int = 32
    affine: bool = False
    kernel_init: nn.initializers.Initializer = kaiming_normal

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
                kernel_init=self.kernel_init,
                name=f"conv{number}",
            )(x)
            x = activated(x, f"norm{number}")
        linear = partial(nn.Dense, use_bias=self.affine, kernel_init=self.kernel_init)
        x = linear(4 * self.width, name="hidden")(halved(x, train).reshape(len(x), -1))
        return linear(self.classes, name="classifier")(activated(x, "norm3"))


class RetinopathyNet(nn.Module):
    """Thirteen convolutions after Jeffrey De Fauw's, which take 512 pixels down to one."""

    classes: int
    width: int = 32
    affine: bool = False

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        x = images
        for stage, (layers, widening) in enumerate(((1, 1), (2, 1), (2, 2), (4, 4), (4, 8))):
            for layer in range(layers):
                name, shape = f"stage{stage}_{layer}", (3, 1) if stage else (7, 2)
                x = _convolved(x, widening * self.width, *shape, name=f"{name}_conv")
                x = batch_norm(train, self.affine, name=f"{name}_norm")(x)
                x = jnp.maximum(x, x / 2)
            if min(x.shape[1:3]) >= 3:
                x = nn.max_pool(x, (3, 3), strides=(3, 3))
        linear = partial(nn.Dense, use_bias=self.affine, kernel_init=pytorch_default)
        x = nn.relu(linear(4 * self.width, name="hidden")(x.reshape(len(x), -1)))
        return linear(self.classes, name="classifier")(x)
