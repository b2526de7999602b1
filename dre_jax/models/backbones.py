"""The table of backbones."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn

from dre_jax.models.convolutional import (
    FastResNet,
    MnistNet,
    ResNet,
    ResNet9,
    RetinopathyNet,
    WhitenedNet,
    WideResNet,
)
from dre_jax.models.layers import pytorch_default
from dre_jax.models.vit import ViT

BACKBONES: Mapping[str, partial[Any]] = {
    "resnet8": partial(ResNet, blocks=(1, 1, 1), width=32),
    "resnet18": partial(ResNet, blocks=(2, 2, 2, 2)),
    "resnet34": partial(ResNet, blocks=(3, 4, 6, 3)),
    "resnet50": partial(ResNet, blocks=(3, 4, 6, 3), bottleneck=True),
    "resnet101": partial(ResNet, blocks=(3, 4, 23, 3), bottleneck=True),
    "resnet152": partial(ResNet, blocks=(3, 8, 36, 3), bottleneck=True),
    "wide_resnet50_2": partial(ResNet, blocks=(3, 4, 6, 3), bottleneck=True, widening=2),
    "wide_resnet101_2": partial(ResNet, blocks=(3, 4, 23, 3), bottleneck=True, widening=2),
    "wrn28_10": partial(WideResNet),
    "whitened_net": partial(WhitenedNet),
    "resnet9": partial(ResNet9),
    "fast_resnet": partial(FastResNet),
    "mnist_net": partial(MnistNet),
    "lenet": partial(MnistNet, kernel_init=pytorch_default),
    "retinopathy_net": partial(RetinopathyNet),
    "vit": partial(ViT),
}


def has_stem(name: str) -> bool:
    """Whether ``model.stem`` means anything to the backbone."""
    return name in BACKBONES and BACKBONES[name].func in (ResNet, WhitenedNet)


def learns_affine(name: str) -> bool:
    """Whether frozen kernels can have learned scales and biases beside them.

    With biases, ``mnist_net`` is the paper's network, which lacks the BatchNorm that masks need.
    """
    return name not in BACKBONES or BACKBONES[name].func is not MnistNet


class Backbone(NamedTuple):
    """One of our backbones as plain data. Options left at None are the backbone's own."""

    name: str
    classes: int
    affine: bool = False
    width: int | None = None
    stem: str | None = None

    def build(self) -> nn.Module:
        options = {key: value for key, value in self._asdict().items() if value is not None}
        return BACKBONES[options.pop("name")](**options)
