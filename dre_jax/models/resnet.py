"""Residual networks (He et al. 2016), with the stride on the 3 x 3 convolution."""

import flax.linen as nn
from jax import Array

from dre_jax.models.layers import batch_norm, conv, dense

# Kernel size, stride, and whether max-pooling follows.
STEMS = {"cifar": (3, 1, False), "strided": (3, 2, False), "imagenet": (7, 2, True)}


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
