"""Shifted test sets: synthetic corruptions, and stored ones such as CIFAR-10-C."""

import io
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage

from dre_jax.data.dataset import Split
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.named import tfds
from dre_jax.data.named.download import Remote, damaged, find, unpacked
from dre_jax.errors import UserError

SEVERITIES = (1, 2, 3, 4, 5)
SYNTHETIC = "synthetic"
BENCHMARKS = {
    "cifar10_c": Remote(
        "https://zenodo.org/record/2535967/files/CIFAR-10-C.tar",
        "sha256:c72763e101c723b7c507b96205f7e938912a5d587376173b825850cf3cb876a7",
    ),
    "cifar100_c": Remote(
        "https://zenodo.org/record/3555552/files/CIFAR-100-C.tar",
        "md5:11f0ed0f1191edbf9fa23466ae6021d3",
    ),
}
_CLASSES = {"cifar10_c": 10, "cifar100_c": 100}
_BENCHMARK_KINDS = 15
# The benchmark ships these for tuning, and leaves them out of its mean.
_EXTRAS = frozenset({"gaussian_blur", "saturate", "spatter", "speckle_noise"})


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


class Shifted(NamedTuple):
    kind: str
    severity: int
    in_mean: bool
    load: Callable[[], Split]


class Shift(NamedTuple):
    title: str
    sets: list[Shifted]


def synthetic_shift(clean: Split, seed: int) -> Shift:
    def load(number: int, kind: str, severity: int) -> Split:
        random = np.random.default_rng([seed, number, severity])
        blocks = [corrupt(block, kind, severity, random) for block in clean.blocks()]
        return Split.of(np.concatenate(blocks), clean.labels)

    sets = [
        Shifted(kind, severity, True, partial(load, number, kind, severity))
        for number, kind in enumerate(CORRUPTIONS)
        for severity in SEVERITIES
    ]
    return Shift("synthetic corruptions, generated by dre_jax", sets)


def mixed_corruptions(clean: Split, seed: int) -> Split:
    """Each image under one kind and a severity, which are all equally common."""
    random = np.random.default_rng(seed)
    images = clean.images()
    settings = list(itertools.product(CORRUPTIONS, SEVERITIES))
    groups = np.array_split(random.permutation(len(clean)), len(settings))
    for (kind, severity), rows in zip(settings, groups, strict=True):
        if rows.size:
            images[rows] = corrupt(images[rows], kind, severity, random)
    return Split.of(images, clean.labels)


def stored_shift(source: str, reading: ReadOptions, classes: int) -> Shift:
    """A benchmark by name, or a folder in its layout. Labels are the model's class numbers."""
    if source not in BENCHMARKS:
        return Shift(f"the corruptions in {source}", _read_folder(Path(source), classes))
    remote = BENCHMARKS[source]
    title = remote.name.removesuffix(".tar")
    if classes != _CLASSES[source]:
        raise UserError(
            f"{title} has {_CLASSES[source]} classes and the model {classes}. For other data, use "
            f"--shift {SYNTHETIC}."
        )
    sets = [] if find(reading.root, [title, remote.name]) else _read_tfds(source, reading)
    sets = sets or _read_folder(unpacked(reading.root, {title: remote}), classes)
    counted = sum(each.in_mean for each in sets)
    if counted < _BENCHMARK_KINDS * len(SEVERITIES):
        title += f" (only {counted} of its {_BENCHMARK_KINDS * len(SEVERITIES)} sets)"
    return Shift(title, sets)


def _read_folder(folder: Path, classes: int) -> list[Shifted]:
    paths = [p for p in sorted(folder.glob("*.npy")) if p.stem != "labels" and p.name[0] != "."]
    if not paths or not (folder / "labels.npy").exists():
        raise UserError(
            f"{folder} is not laid out like CIFAR-10-C: it needs labels.npy, and an .npy of images "
            "for each corruption. For one labelled set, use --data."
        )
    labels = _mapped(folder / "labels.npy")
    if labels.ndim != 1 or labels.size == 0 or labels.size % len(SEVERITIES):
        raise damaged(folder / "labels.npy", "it needs the labels once for each of 5 severities")
    if not np.isin(labels, range(classes)).all():
        raise UserError(
            f"{folder / 'labels.npy'} has labels outside the model's {classes} classes."
        )
    sets = []
    for path in paths:
        images = _mapped(path)
        if images.dtype != np.uint8 or images.ndim != 4 or len(images) != len(labels):
            raise damaged(path, f"it needs {len(labels):,} uint8 images, and has {images.shape}")
        whole = Split.of(images, labels)
        parts = np.split(np.arange(len(labels)), len(SEVERITIES))
        sets += [
            Shifted(path.stem, severity, path.stem not in _EXTRAS, partial(whole.take, rows))
            for severity, rows in zip(SEVERITIES, parts, strict=True)
        ]
    return sets


def _read_tfds(source: str, reading: ReadOptions) -> list[Shifted]:
    def load(folder: Path) -> Split:
        return tfds.read_prepared(folder, reading).splits()["test"]

    name = source.replace("_c", "_corrupted")
    sets = []
    for config in sorted((reading.root / name).glob("*_[1-5]")):
        kind, _, severity = config.name.rpartition("_")
        folder = tfds.prepared_folder(reading.root, f"{name}/{config.name}")
        if folder:
            sets.append(Shifted(kind, int(severity), kind not in _EXTRAS, partial(load, folder)))
    return sets


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (ValueError, OSError, EOFError) as error:
        raise damaged(path, str(error)) from None
