"""What a family of published networks provides."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np

HEAD = "classifier"
Tensors = Mapping[str, np.ndarray]


class Pixels(NamedTuple):
    """How the makers prepare an image."""

    side: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resample: str


class Span(nn.Module):
    """A stretch of a network's parts. Part 0 is the stem, and the last one pools into features."""

    size: tuple[int, ...]  # The images' height and width.
    parts: range
    classes: int | None  # If given, a linear head follows.

    def headed(self, x: Any) -> Any:
        if self.classes is None:
            return x
        return nn.Dense(self.classes, kernel_init=nn.initializers.zeros, name=HEAD)(x)


class Family(NamedTuple):
    # A `Span`, whose further fields are the layout. It has the attributes blocks and side_step.
    module: Any
    # Of config.json: the layout, or None if the network is not of this family.
    layout: Callable[[Mapping[str, Any]], dict[str, Any] | None]
    # Of a function that reads one of the network's JSON files.
    pixels: Callable[[Callable[[str], Any]], Pixels]
    # (the file's tensors, the module) -> parameters by our paths
    parameters: Callable[[Tensors, Any], dict[str, np.ndarray]]


def channels_last(kernel: np.ndarray) -> np.ndarray:
    """PyTorch's (out, in, *window) as Flax's (*window, in, out)."""
    return kernel.transpose(*range(2, kernel.ndim), 1, 0)
