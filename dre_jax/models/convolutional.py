"""The convolutional backbones: residual networks (He et al. 2016), and the papers' small ones."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.models.layers import batch_norm, conv, dense, halved, kaiming_normal, pytorch_default

# Kernel size, stride, and whether max-pooling follows.
STEMS = {"cifar": (3, 1, False), "strided": (3, 2, False), "imagenet": (7, 2, True)}
_BLOCKS_PER_STAGE = 4
_WIDENING = 10
_STRIDES = {"cifar": 1, "strided": 2, "imagenet": 4}
_CHROMA_FREQUENCY = 2.1  # Colour counts as much as brightness at this many half waves a patch.
_WHITENING_EPSILON = 1e-3  # Fainter components are noise, and are not raised to the others' level.
_LOGIT_SCALE = 0.125  # Maxima are large.


class Block(nn.Module):
    """A basic or bottleneck block, with a projection shortcut where the shape changes."""

    features: int
    stride: int
    bottleneck: bool
    widening: int
    affine: bool

    @nn.compact
    def __call__(self, inputs: Array, train: bool) -> Array:
        def unit(x: Array, features: int, size: int, stride: int, name: str) -> Array:
            x = conv(features, size, stride, name=f"conv_{name}")(x)
            return batch_norm(train, self.affine, name=f"norm_{name}")(x)

        if self.bottleneck:
            x = nn.relu(unit(inputs, self.widening * self.features, 1, 1, "a"))
            x = nn.relu(unit(x, self.widening * self.features, 3, self.stride, "b"))
            x = unit(x, 4 * self.features, 1, 1, "c")
        else:
            x = nn.relu(unit(inputs, self.features, 3, self.stride, "a"))
            x = unit(x, self.features, 3, 1, "b")
        if self.stride != 1 or inputs.shape[-1] != x.shape[-1]:
            inputs = unit(inputs, x.shape[-1], 1, self.stride, "shortcut")
        return nn.relu(x + inputs)


class ResNet(nn.Module):
    """Maps images (N, H, W, C) to logits. Each stage doubles the channels and halves the size."""

    classes: int
    blocks: tuple[int, ...]
    bottleneck: bool = False
    widening: int = 1  # Of the inside of each bottleneck.
    width: int = 64
    stem: str = "cifar"
    affine: bool = False

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        size, stride, pooled = STEMS[self.stem]
        x = conv(self.width, size, stride, name="stem")(images)
        x = nn.relu(batch_norm(train, self.affine, name="stem_norm")(x))
        if pooled:
            x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for stage, count in enumerate(self.blocks):
            for index in range(count):
                x = Block(
                    features=self.width * 2**stage,
                    stride=2 if stage > 0 and index == 0 else 1,
                    bottleneck=self.bottleneck,
                    widening=self.widening,
                    affine=self.affine,
                    name=f"stage{stage + 1}_block{index + 1}",
                )(x, train)
        return dense(self.classes, self.affine, name="classifier")(x.mean(axis=(1, 2)))


class WideResNet(nn.Module):
    """``width`` is the first stage's channels. BatchNorm and ReLU come before each convolution."""

    classes: int
    width: int = 160
    affine: bool = False

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        def activated(x: Array, name: str) -> Array:
            return nn.relu(batch_norm(train, self.affine, name=name)(x))

        x = conv(max(1, self.width // _WIDENING), 3, name="stem")(images)
        for stage in range(3):
            for index in range(_BLOCKS_PER_STAGE):
                name = f"stage{stage + 1}_block{index + 1}"
                features = self.width * 2**stage
                stride = 2 if stage > 0 and index == 0 else 1
                inputs = activated(x, f"{name}_norm_a")
                if index == 0:
                    x = conv(features, 1, stride, name=f"{name}_shortcut")(inputs)
                y = conv(features, 3, stride, name=f"{name}_conv_a")(inputs)
                x = conv(features, 3, name=f"{name}_conv_b")(activated(y, f"{name}_norm_b")) + x
        features = activated(x, "final_norm").mean(axis=(1, 2))
        return dense(self.classes, self.affine, name="classifier")(features)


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
            name = f"stage{stage}"
            features = self.width * 2 ** (stage - 1)
            x = conv(features, 3, name=f"{name}_a")(x)
            # A stride has done the first stage's pooling.
            x = activated(halved(x, train) if stage > 1 or self.stem == "cifar" else x, f"{name}_a")
            if stage > 1:
                x = activated(conv(features, 3, name=f"{name}_b")(x), f"{name}_b")
        x = x.max(axis=(1, 2)) if train else nn.max_pool(x, x.shape[1:3]).reshape(len(x), -1)
        return dense(self.classes, self.affine, name="classifier")(x) * _LOGIT_SCALE

    def _whitened(self, images: Array, train: bool) -> Array:
        """The filters decorrelate a patch, and BatchNorm levels them. Both signs pass the ReLU."""
        stride = _STRIDES[self.stem]
        channels = images.shape[-1]
        count = (8 if channels == 1 else 16) * min(stride, 2)
        filters = cosine_filters(stride + 2, channels, count)
        both = jnp.asarray(np.concatenate([filters, -filters], axis=-1), images.dtype)
        x = jax.lax.conv_general_dilated(
            images, both, (stride,) * 2, ((1, 1),) * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        norm = batch_norm(train, False, epsilon=_WHITENING_EPSILON, name="whitening")
        return nn.relu(norm(x))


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
        return dense(self.classes, self.affine, name="classifier")(x) * _LOGIT_SCALE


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
                name = f"stage{stage}_{layer}"
                shape = (3, 1) if stage else (7, 2)
                x = _convolved(x, widening * self.width, *shape, name=f"{name}_conv")
                x = batch_norm(train, self.affine, name=f"{name}_norm")(x)
                x = jnp.maximum(x, x / 2)
            if min(x.shape[1:3]) >= 3:
                x = nn.max_pool(x, (3, 3), strides=(3, 3))
        linear = partial(nn.Dense, use_bias=self.affine, kernel_init=pytorch_default)
        x = nn.relu(linear(4 * self.width, name="hidden")(x.reshape(len(x), -1)))
        return linear(self.classes, name="classifier")(x)
