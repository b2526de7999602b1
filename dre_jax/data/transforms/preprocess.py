"""From stored uint8 images to a network's inputs, the same in training and prediction."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.data.dataset import Split
from dre_jax.data.decoding.images import ImageForm

# The ImageNet convention: scale to 256 and test on the middle 224.
CENTRE_SHARE = 224 / 256
_STATISTICS_IMAGES = 4096


@dataclass(frozen=True)
class Preprocessing:
    image_shape: tuple[int, ...]  # (H, W, C) of the uint8 images.
    mean: tuple[float, ...]  # A value a channel, for pixels in [0, 1].
    std: tuple[float, ...]
    crop_size: int = 0  # If set, the network sees a crop scaled to this side.
    # How other images become such uint8 ones. See `ImageForm`.
    resample: str = "bilinear"
    pixel_range: tuple[float, ...] | None = None
    stretch: bool = False
    srgb: bool = True
    mirror: bool = False  # Whether a prediction is the mean of those for both mirror images.

    @property
    def form(self) -> ImageForm:
        return ImageForm(self.image_shape, self.resample, self.pixel_range, self.stretch, self.srgb)

    def __call__(self, images: Array) -> Array:
        pixels = to_unit_range(images)
        if self.crop_size:
            sides = np.array(self.image_shape[:2], np.float32)
            box = np.full(2, sides.min() * CENTRE_SHARE, np.float32)
            pixels = jax.vmap(lambda image: crop(image, (sides - box) / 2, box, self.crop_size))(
                pixels
            )
        return self.normalise(pixels)

    def normalise(self, pixels: Array) -> Array:
        mean, std = (np.array(v, np.float32, ndmin=4) for v in (self.mean, self.std))
        return (pixels - mean) / std


def to_unit_range(images: Array) -> Array:
    return images.astype(jnp.float32) / 255


def crop(image: Array, corner: Array | np.ndarray, box: Array | np.ndarray, size: int) -> Array:
    """The (height, width) ``box`` at ``corner`` of one image, scaled bilinearly to a square."""
    scale = size / jnp.asarray(box)
    shape = (size, size, image.shape[-1])
    return jax.image.scale_and_translate(image, shape, (0, 1), scale, -scale * corner, "linear")


def channel_statistics(split: Split) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and deviation, from evenly spaced examples."""
    sample = split.take(slice(None, None, max(1, len(split) // _STATISTICS_IMAGES)))
    counts = np.zeros((split.image_shape[-1], 256))
    for block in sample.blocks():
        for channel, row in enumerate(counts):
            row += np.bincount(block[..., channel].ravel(), minlength=256)
    shares = counts / counts.sum(axis=1, keepdims=True)
    levels = np.arange(256) / 255
    mean = shares @ levels
    std = np.sqrt(np.maximum(shares @ levels**2 - mean**2, 1e-4))
    return tuple(mean.round(4).tolist()), tuple(std.round(4).tolist())
