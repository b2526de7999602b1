"""Finding pictures that were saved again, scaled or slightly cropped, from their pixels alone.

Coarse sketches name each image's few likeliest twins. Each such pair is aligned by scale and shift,
and its detail compared: first in thumbnails, and then at full size, region by region.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import scipy
from PIL import Image

SMALLEST_SIDE = 32  # Below it, different pictures are too often alike.
_SIDE = 32
_SKETCH_SIDE = 8
_CANDIDATES = 3
_LEAST_SKETCH_LIKENESS = 0.6
_MOST_COLOUR_GAP = 16.0  # Between the mean colours, of 255.
_LEAST_DETAIL_LIKENESS = 0.975
_FAINTEST_DETAIL = 0.25  # In grey levels. Rounding alone makes about this much.
_MARGIN = 1 / 8  # Of the side, which a crop may lack.
_ALIGNING_BLURS = (2.0, 2.0, 1.0, 1.0, 0.7)
_BLOCK_VALUES = 1 << 24
_BLOCK_PAIRS = 1024
_LARGEST_COMPARED = 224
_REGION_BLUR = 1 / 90  # Of the side. Scaling and JPEG change what is finer than this.
# In grey levels, where a picture is even. docs/data.md says how these were chosen.
_MOST_REGION_GAP = 1.7
_GAP_FOR_LOST_DETAIL = 2.0
_GAP_FOR_EDGES = 0.15


class Thumbnails(NamedTuple):
    greys: np.ndarray  # uint8 (N, side, side)
    colours: np.ndarray  # Each image's mean.

    @classmethod
    def of(cls, blocks: Iterable[np.ndarray], side: int = _SIDE) -> "Thumbnails":
        """Of uint8 images (N, H, W, C) that come in blocks."""
        greys = []
        colours = []
        for block in blocks:
            small = np.array([_scaled(image, side) for image in block])
            greys.append(_grey(small).astype(np.uint8))
            colours.append(small.mean(axis=(1, 2), dtype=np.float32))
        return cls(np.concatenate(greys), np.concatenate(colours))


def look_alikes(thumbnails: Thumbnails, known: int = 0) -> np.ndarray:
    """Pairs of places, shape (pairs, 2), whose thumbnails show one picture.

    With ``known``, only the pairs of one of so many first images and one of the rest.
    """
    greys, colours = thumbnails
    pairs = np.unique(np.sort(np.concatenate(list(_candidates(greys, known))), axis=1), axis=0)
    gaps = np.abs(colours[pairs[:, 0]] - colours[pairs[:, 1]]).max(axis=1)
    pairs = pairs[gaps < _MOST_COLOUR_GAP]
    parts = (pairs[start : start + _BLOCK_PAIRS] for start in range(0, len(pairs), _BLOCK_PAIRS))
    likeness = [_detail_likeness(*greys[part.T].astype(np.float32)) for part in parts]
    return pairs[np.concatenate([[], *likeness]) >= _LEAST_DETAIL_LIKENESS]


def is_one_picture(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether no region of two look-alikes differs by more than scaling and JPEG explain."""
    side = min(*first.shape[:2], *second.shape[:2], _LARGEST_COMPARED)
    pair = _overlaid(*(_grey(_scaled(image, side)).astype(np.float32) for image in (first, second)))
    blur = max(1.0, _REGION_BLUR * side)
    fixed, moved = (scipy.ndimage.gaussian_filter(image, blur) for image in pair)
    # Exposure, the last of the misalignment and a difference in sharpness are fitted away.
    down, right = np.gradient(moved)
    y, x = np.indices(moved.shape) / side
    terms = [
        np.ones_like(moved),
        moved,
        down,
        right,
        down * y,
        right * x,
        scipy.ndimage.laplace(moved),
    ]
    basis = np.stack(terms, axis=-1)
    gaps = fixed - basis @ np.linalg.lstsq(basis.reshape(-1, len(terms)), fixed.ravel())[0]
    reach = int(2 * blur) + 1
    slopes = np.minimum(np.hypot(down, right), np.hypot(*np.gradient(fixed)))
    edges = blur * scipy.ndimage.maximum_filter(slopes, 2 * reach + 1)
    worst = (abs(gaps) / (1 + _GAP_FOR_EDGES * edges))[reach:-reach, reach:-reach].max()
    lost = abs(np.log(sharpness(first, side) / sharpness(second, side)))
    most = _MOST_REGION_GAP * np.clip(side / 96, 0.7, 1)  # Small images hide differences.
    return bool(worst <= most + _GAP_FOR_LOST_DETAIL * lost)


def sharpness(image: np.ndarray, side: int) -> float:
    return float(np.abs(scipy.ndimage.laplace(_grey(_scaled(image, side)))).mean() + 0.1)


def _grey(images: np.ndarray) -> np.ndarray:
    # JPEG keeps the luma best.
    return (images @ np.array([0.299, 0.587, 0.114] if images.shape[-1] == 3 else [1.0])).round()


def _overlaid(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The part that both show, with the second zoomed and shifted onto the first."""
    side = len(first)
    centre = (len(first) - 1) / 2
    blurs = np.maximum(side / _SIDE * np.array([*_ALIGNING_BLURS, 0.4, 0.25]), 0.5)
    zoom, *shifts = _aligned(first[None], second[None], blurs.tolist())[0]
    places = [(1 + zoom) * (np.arange(side) - centre) + centre + shift for shift in shifts]
    rows, columns = (abs(along - centre) <= centre - 1 for along in places)
    grid = np.meshgrid(places[0][rows], places[1][columns], indexing="ij")
    return first[rows][:, columns], scipy.ndimage.map_coordinates(second, grid, order=1)


def _scaled(image: np.ndarray, side: int) -> np.ndarray:
    picture = Image.fromarray(image if image.shape[-1] > 1 else image[..., 0])
    return np.atleast_3d(np.asarray(picture.resize((side, side), Image.Resampling.BILINEAR)))


def _candidates(greys: np.ndarray, known: int) -> Iterator[np.ndarray]:
    cell = _SIDE // _SKETCH_SIDE
    cells = greys.reshape(-1, _SKETCH_SIDE, cell, _SKETCH_SIDE, cell)
    coarse = cells.mean(axis=(2, 4), dtype=np.float32)
    # Lighting that a whole set shares would otherwise make all its sketches alike.
    sketches = _unit(
        (coarse - scipy.ndimage.gaussian_filter(coarse, (0, 2, 2))).reshape(len(greys), -1)
    )
    size = max(1, _BLOCK_VALUES // len(greys))
    for start in range(known, len(greys), size):
        # Each image looks among the earlier ones, and groups form through chains.
        likeness = sketches[start : start + size] @ sketches[: known or start + size].T
        rows = np.arange(len(likeness))
        if not known:
            likeness[:, start:][np.triu_indices(len(rows))] = -1
        for _ in range(_CANDIDATES):
            best = likeness.argmax(axis=1)
            yield np.c_[start + rows, best][likeness[rows, best] >= _LEAST_SKETCH_LIKENESS]
            likeness[rows, best] = -1


def _detail_likeness(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The correlation of each pair's fine detail, once the second is laid over the first."""
    warp = _aligned(first, second, _ALIGNING_BLURS)
    details = [
        (_view(each, shift, 0.7) - _view(each, shift, 1.4)).reshape(len(first), -1)
        for each, shift in ((first, 0 * warp[:1]), (second, warp))
    ]
    is_plain = np.minimum(*(each.std(axis=1) for each in details)) < _FAINTEST_DETAIL
    return np.where(is_plain, 0, np.einsum("np,np->n", *map(_unit, details)))


def _aligned(first: np.ndarray, second: np.ndarray, blurs: Iterable[float]) -> np.ndarray:
    """The zoom, and the shifts down and right. Gauss-Newton steps, as in Lucas and Kanade 1981."""
    places = _middle(first.shape[1])
    warp = np.zeros((len(first), 3), np.float32)
    limits = np.array([0.25, *[5 * first.shape[1] / _SIDE] * 2])
    for blur in blurs:
        target = _view(first, 0 * warp[:1], blur)
        down, right = np.gradient(target, axis=(1, 2))
        slopes = np.stack([down * places[:, None] + right * places, down, right], axis=1)
        slopes = slopes.reshape(len(first), 3, -1)
        gap = (target - _view(second, warp, blur)).reshape(len(first), -1, 1)
        step = np.linalg.solve(slopes @ slopes.transpose(0, 2, 1) + np.eye(3), slopes @ gap)
        warp = np.clip(warp + step[..., 0], -limits, limits).astype(np.float32)
    return warp


def _view(images: np.ndarray, warp: np.ndarray, blur: float) -> np.ndarray:
    """The images' middles, zoomed, shifted and blurred."""
    zoom = 1 + warp[:, :1, None]
    side = images.shape[1]

    def weights(shift: np.ndarray) -> np.ndarray:
        pixels = np.arange(side, dtype=np.float32) - (side - 1) / 2
        far = (zoom * _middle(side)[:, None] + shift[:, None, None] - pixels) / (zoom * blur)
        bell = np.exp(-np.minimum(far * far / 2, 40))
        return bell / bell.sum(axis=-1, keepdims=True)

    return weights(warp[:, 1]) @ images @ weights(warp[:, 2]).transpose(0, 2, 1)


def _middle(side: int) -> np.ndarray:
    margin = round(_MARGIN * side)
    return np.arange(margin, side - margin, dtype=np.float32) - (side - 1) / 2


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + np.float32(1e-6))
