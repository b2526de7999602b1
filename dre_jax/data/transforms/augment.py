"""Random changes to a training batch, made on the device."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dre_jax.config.schema import AugmentConfig
from dre_jax.data.transforms.preprocess import Preprocessing, crop, to_unit_range

_CROP_AREAS = (0.08, 1.0)
_CROP_LOG_RATIO = math.log(4 / 3)
_CROP_TRIES = 10


def augment(key: Array, images: Array, config: AugmentConfig, preprocess: Preprocessing) -> Array:
    """The network's inputs for uint8 training images (N, H, W, C)."""
    shift_key, crop_key, flip_key, jitter_key, cutout_key = jax.random.split(key, 5)
    if config.pad:
        images = pad_and_crop(shift_key, images, config.pad, config.pad_fill)
    pixels = to_unit_range(images)
    if config.resized_crop:
        pixels = resized_crop(crop_key, pixels, config.resized_crop)
    if config.flip:
        pixels = flip(flip_key, pixels)
    if config.color_jitter:
        pixels = color_jitter(jitter_key, pixels, config.color_jitter)
    if config.cutout:
        pixels = cutout(cutout_key, pixels, config.cutout)
    if config.tone_jitter:
        pixels = tone_jitter(jax.random.fold_in(key, 5), pixels)
    return preprocess.normalise(pixels)


def pad_and_crop(key: Array, images: Array, pad: int, fill: str = "black") -> Array:
    """Shift each image by up to ``pad`` pixels each way, filling with black or the edge."""
    padded = jnp.pad(
        images, ((0, 0), (pad, pad), (pad, pad), (0, 0)), "edge" if fill == "edge" else "constant"
    )
    corners = jax.random.randint(key, (len(images), 3), 0, 2 * pad + 1).at[:, 2].set(0)
    return jax.vmap(lambda image, at: jax.lax.dynamic_slice(image, at, images.shape[1:]))(
        padded, corners
    )


def flip(key: Array, images: Array) -> Array:
    flipped = jax.random.bernoulli(key, shape=(len(images), 1, 1, 1))
    return jnp.where(flipped, images[:, :, ::-1], images)


def resized_crop(key: Array, pixels: Array, size: int) -> Array:
    """A crop of 8-100% of the area and a side ratio of 3/4 to 4/3, scaled to ``size``."""
    sides = jnp.array(pixels.shape[1:3], jnp.float32)

    def one(key: Array, image: Array) -> Array:
        area_key, ratio_key, corner_key = jax.random.split(key, 3)
        area = sides.prod() * jax.random.uniform(area_key, (_CROP_TRIES, 1), float, *_CROP_AREAS)
        ratio = jax.random.uniform(ratio_key, (_CROP_TRIES, 1), float, -1, 1) * _CROP_LOG_RATIO
        boxes = jnp.sqrt(area * jnp.exp(jnp.concatenate([-ratio, ratio], axis=1)))
        fits = jnp.all(boxes <= sides[None], axis=1)
        box = jnp.where(fits.any(), boxes[jnp.argmax(fits)], sides.min())
        return crop(image, jax.random.uniform(corner_key, (2,)) * (sides - box), box, size)

    return jax.vmap(one)(jax.random.split(key, len(pixels)), pixels)


def color_jitter(key: Array, pixels: Array, strength: float) -> Array:
    """Scale brightness, contrast and saturation, each by a factor in 1 ± ``strength``."""
    brightness, contrast, saturation = jax.random.uniform(
        key, (3, len(pixels), 1, 1, 1), minval=1 - strength, maxval=1 + strength
    )
    pixels = pixels * brightness
    level = pixels.mean(axis=(1, 2, 3), keepdims=True)
    pixels = level + contrast * (pixels - level)
    grey = pixels.mean(axis=3, keepdims=True)
    return jnp.clip(grey + saturation * (pixels - grey), 0, 1)


def tone_jitter(key: Array, pixels: Array) -> Array:
    """Raise each image to a power of 0.4 to 1.4; scale each channel by 1 ± 0.2, and add ± 0.1."""
    power_key, channel_key = jax.random.split(key)
    power = jax.random.uniform(power_key, (len(pixels), 1, 1, 1), minval=0.4, maxval=1.4)
    shape = (2, len(pixels), 1, 1, pixels.shape[-1])
    gain, offset = jax.random.uniform(channel_key, shape, minval=-1, maxval=1)
    return jnp.clip(jnp.maximum(pixels, 0) ** power * (1 + 0.2 * gain) + 0.1 * offset, 0, 1)


def cutout(key: Array, pixels: Array, size: int) -> Array:
    """Set a random square inside each image to its own mean colour."""

    def covered(key: Array, length: int) -> Array:
        start = jax.random.randint(key, (len(pixels), 1), 0, max(1, length - size + 1))
        offsets = jnp.arange(length)[None] - start
        return (offsets >= 0) & (offsets < size)

    rows, columns = map(covered, jax.random.split(key), pixels.shape[1:3])
    square = rows[:, :, None, None] & columns[:, None, :, None]
    return jnp.where(square, pixels.mean(axis=(1, 2), keepdims=True, where=square), pixels)


def mixup(key: Array, inputs: Array, targets: Any, alpha: float) -> tuple[Array, Any]:
    """Blend each example and its targets with a partner's, by one Beta(α, α) draw a batch."""
    share_key, partner_key = jax.random.split(key)
    share = jax.random.beta(share_key, alpha, alpha)
    # Batches arrive shuffled, so a rotation is a random permutation that needs no sort.
    shift = jax.random.randint(partner_key, (), 1, max(2, len(inputs)))

    def blend(array: Array) -> Array:
        return share * array + (1 - share) * jnp.roll(array, shift, axis=0)

    return blend(inputs), jax.tree.map(blend, targets)


def some_patches(key: Array, tokens: Array, share: float) -> Array:
    """Of (images, tokens, width): the class token, and a random one from each run of patches."""
    patches = tokens.shape[1] - 1
    count = max(1, round(share * patches))
    places = jnp.arange(count)[None] + jax.random.uniform(key, (len(tokens), count))
    chosen = jnp.minimum(1 + (places * patches / count).astype(jnp.int32), patches)
    return jnp.take_along_axis(tokens, jnp.pad(chosen, ((0, 0), (1, 0)))[..., None], axis=1)
