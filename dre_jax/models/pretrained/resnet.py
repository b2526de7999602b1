"""The standard ResNets (He et al. 2016) as timm saves them, with BatchNorm frozen."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import numpy as np
from jax import Array

from dre_jax.models.pretrained.family import Family, Pixels, Span, Tensors, channels_last

_STAGES = {
    "18": (2, 2, 2, 2),
    "34": (3, 4, 6, 3),
    "50": (3, 4, 6, 3),
    "101": (3, 4, 23, 3),
    "152": (3, 8, 36, 3),
}
_BATCH_NORM_EPSILON = 1e-5


class Layer(nn.Module):
    """A convolution, and the scale and bias that its BatchNorm comes to."""

    width: int
    size: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        window = (self.size, self.size)
        padding = self.size // 2
        x = nn.Conv(self.width, window, self.stride, padding, use_bias=False, name="conv")(x)
        scale = self.param("scale", nn.initializers.ones, (self.width,))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return x * scale.reshape(1, 1, 1, -1) + bias.reshape(1, 1, 1, -1)


class ResNet(Span):
    """Its features are the last block's means over the image."""

    stages: Sequence[int]
    bottleneck: bool
    side_step = 1

    @property
    def blocks(self) -> int:
        return sum(self.stages)

    @property
    def places(self) -> list[tuple[int, int]]:
        """Each block's stage, and its number in that."""
        return [(stage, n) for stage, count in enumerate(self.stages) for n in range(count)]

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        for part in self.parts:
            if part == 0:
                x = nn.relu(Layer(64, 7, 2, name="stem")(x))
                x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
            elif part <= self.blocks:
                x = self._block(x, f"block{part}", *self.places[part - 1])
            else:
                x = x.mean(axis=(1, 2))
        return self.headed(x)

    def _block(self, x: Array, name: str, stage: int, number: int) -> Array:
        width = 64 << stage
        stride = 2 if stage and not number else 1
        basic = [(width, 3, stride), (width, 3, 1)]
        layers = [(width, 1, 1), basic[0], (4 * width, 1, 1)] if self.bottleneck else basic
        y = x
        for index, layer in enumerate(layers, 1):
            y = Layer(*layer, name=f"{name}_{index}")(y if index == 1 else nn.relu(y))
        if stride > 1 or x.shape[-1] != y.shape[-1]:
            x = Layer(y.shape[-1], 1, stride, name=f"{name}_shortcut")(x)
        return nn.relu(x + y)


def _layout(config: Mapping[str, Any]) -> dict[str, Any] | None:
    match = re.fullmatch(f"resnet({'|'.join(_STAGES)})", str(config.get("architecture")))
    if match is None or config.get("model_args"):
        return None
    return {"stages": _STAGES[match[1]], "bottleneck": int(match[1]) >= 50}


def _pixels(read: Callable[[str], Any]) -> Pixels:
    settings = read("config.json")["pretrained_cfg"]
    mean = tuple(settings["mean"])
    std = tuple(settings["std"])
    return Pixels(settings["input_size"][-1], mean, std, settings["interpolation"])


def _parameters(tensors: Tensors, module: ResNet) -> dict[str, np.ndarray]:
    layers = {"stem": ("conv1", "bn1")}
    for block, (stage, number) in enumerate(module.places, 1):
        theirs = f"layer{stage + 1}.{number}"
        for index in range(1, 4 if module.bottleneck else 3):
            layers[f"block{block}_{index}"] = f"{theirs}.conv{index}", f"{theirs}.bn{index}"
        if f"{theirs}.downsample.0.weight" in tensors:
            layers[f"block{block}_shortcut"] = f"{theirs}.downsample.0", f"{theirs}.downsample.1"
    arrays = {}
    for ours, (conv, norm) in layers.items():
        deviation = np.sqrt(tensors[f"{norm}.running_var"] + _BATCH_NORM_EPSILON)
        arrays[f"{ours}/scale"] = scale = tensors[f"{norm}.weight"] / deviation
        arrays[f"{ours}/bias"] = tensors[f"{norm}.bias"] - tensors[f"{norm}.running_mean"] * scale
        arrays[f"{ours}/conv/kernel"] = channels_last(tensors[f"{conv}.weight"])
    return arrays


RESNET = Family(ResNet, _layout, _pixels, _parameters)
