"""Generated corruptions for any images. They are our own, and not the CIFAR-C benchmark."""

import io
from collections.abc import Callable, Mapping

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage

SEVERITIES = (1, 2, 3, 4, 5)


def corrupt(images: np.ndarray, kind: str, severity: int, random: Generator) -> np.ndarray:
    """uint8 images (N, H, W, C) with one kind of damage. Lengths scale with the image."""
    function, strengths = CORRUPTIONS[kind]
    pixels = function(images.astype(np.float32) / 255, strengths[severity - 1], random)
    return _to_bytes(pixels)


def _gaussian_noise(pixels: np.ndarray, deviation: float, random: Generator) -> np.ndarray:
    return pixels + deviation * random.standard_normal(pixels.shape, np.float32)


def _shot_noise(pixels: np.ndarray, photons: float, random: Generator) -> np.ndarray:
    return random.poisson(pixels * photons) / photons


def _salt_and_pepper(pixels: np.ndarray, share: float, random: Generator) -> np.ndarray:
    draws = random.random((*pixels.shape[:3], 1), np.float32)
    return np.where(draws < share, draws < share / 2, pixels)


def _blur(pixels: np.ndarray, share: float, random: Generator) -> np.ndarray:
    # Below a third of a pixel a Gaussian changes nothing.
    sigma = 0.3 + share * min(pixels.shape[1:3])
    return ndimage.gaussian_filter(pixels, (0, sigma, sigma, 0))


def _motion_blur(pixels: np.ndarray, share: float, random: Generator) -> np.ndarray:
    half = 0.5 + share * pixels.shape[2] / 2
    offsets = np.arange(-np.ceil(half), np.ceil(half) + 1)
    weights = np.clip(half + 0.5 - abs(offsets), 0, 1)
    return ndimage.convolve1d(pixels, weights / weights.sum(), axis=2)


def _brightness(pixels: np.ndarray, added: float, random: Generator) -> np.ndarray:
    return pixels + added


def _low_contrast(pixels: np.ndarray, kept: float, random: Generator) -> np.ndarray:
    mean = pixels.mean(axis=(1, 2), keepdims=True)
    return mean + kept * (pixels - mean)


def _occlusion(pixels: np.ndarray, share: float, random: Generator) -> np.ndarray:
    sides = np.array(pixels.shape[1:3])
    box = np.ceil(share * sides).astype(int)
    corners = random.integers(sides - box + 1, size=(len(pixels), 2))
    for image, (top, left) in zip(pixels, corners, strict=True):
        image[top : top + box[0], left : left + box[1]] = 0.5
    return pixels


def _pixelate(pixels: np.ndarray, kept: float, random: Generator) -> np.ndarray:
    def change(image: Image.Image) -> Image.Image:
        small = (max(1, int(image.width * kept)), max(1, int(image.height * kept)))
        return image.resize(small, Image.Resampling.BOX).resize(
            image.size, Image.Resampling.NEAREST
        )

    return _with_pillow(pixels, change)


def _jpeg(pixels: np.ndarray, quality: float, random: Generator) -> np.ndarray:
    def change(image: Image.Image) -> Image.Image:
        content = io.BytesIO()
        image.save(content, "JPEG", quality=int(quality))
        return Image.open(content)

    return _with_pillow(pixels, change)


def _with_pillow(pixels: np.ndarray, change: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    images = _to_bytes(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    changed = [np.asarray(change(Image.fromarray(image))) for image in images]
    return np.reshape(changed, pixels.shape) / np.float32(255)


def _to_bytes(pixels: np.ndarray) -> np.ndarray:
    return np.round(255 * np.clip(pixels, 0, 1)).astype(np.uint8)


Corruption = Callable[[np.ndarray, float, Generator], np.ndarray]

# Each kind's function, and its strength at each severity.
CORRUPTIONS: Mapping[str, tuple[Corruption, tuple[float, ...]]] = {
    "gaussian_noise": (_gaussian_noise, (0.03, 0.05, 0.08, 0.12, 0.18)),
    "shot_noise": (_shot_noise, (400, 150, 60, 25, 12)),
    "salt_and_pepper": (_salt_and_pepper, (0.01, 0.025, 0.05, 0.09, 0.15)),
    "blur": (_blur, (0.006, 0.012, 0.02, 0.03, 0.045)),
    "motion_blur": (_motion_blur, (0.04, 0.08, 0.13, 0.19, 0.26)),
    "brightness": (_brightness, (0.08, 0.16, 0.24, 0.34, 0.45)),
    "low_contrast": (_low_contrast, (0.75, 0.55, 0.4, 0.27, 0.16)),
    "occlusion": (_occlusion, (0.125, 0.25, 0.375, 0.5, 0.625)),
    "pixelate": (_pixelate, (0.75, 0.63, 0.5, 0.38, 0.25)),
    "jpeg": (_jpeg, (60, 35, 20, 12, 6)),
}
