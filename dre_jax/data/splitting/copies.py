"""Finding pictures that were saved again, scaled or slightly cropped, from their pixels alone.

Coarse sketches name each image's few likeliest twins. Each such pair is then aligned by scale and
shift, and its fine detail compared.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image
from scipy import ndimage

SMALLEST_SIDE = 32  # Below it, different pictures are too often alike.
_SIDE, _SKETCH_SIDE = 32, 8
_CANDIDATES, _LEAST_SKETCH_LIKENESS = 3, 0.6
_MOST_COLOUR_GAP = 16.0  # Between the mean colours, of 255.
_LEAST_DETAIL_LIKENESS = 0.975
_FAINTEST_DETAIL = 0.25  # In grey levels. Rounding alone makes about this much.
_MARGIN = 4  # Of a thumbnail, which a crop may lack.
_ALIGNING_BLURS = (2.0, 2.0, 1.0, 1.0, 0.7)
_BLOCK_VALUES, _BLOCK_PAIRS = 1 << 24, 1024


def near_copies(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Pairs of places, shape (pairs, 2), among uint8 images (N, H, W, C) that come in blocks."""
    greys, colours = map(np.concatenate, zip(*map(_thumbnails, blocks), strict=True))
    pairs = np.unique(np.sort(np.concatenate(list(_candidates(greys))), axis=1), axis=0)
    pairs = pairs[
        np.abs(colours[pairs[:, 0]] - colours[pairs[:, 1]]).max(axis=1) < _MOST_COLOUR_GAP
    ]
    parts = (pairs[start : start + _BLOCK_PAIRS] for start in range(0, len(pairs), _BLOCK_PAIRS))
    likeness = np.concatenate(
        [[], *(detail_likeness(*greys[p.T].astype(np.float32)) for p in parts)]
    )
    return pairs[likeness >= _LEAST_DETAIL_LIKENESS]


def _thumbnails(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pictures = (Image.fromarray(each if each.shape[-1] > 1 else each[..., 0]) for each in images)
    small = np.array([each.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR) for each in pictures])
    small = small.reshape(len(images), _SIDE, _SIDE, -1)
    # JPEG keeps the luma best.
    grey = small @ np.array([0.299, 0.587, 0.114] if small.shape[-1] == 3 else [1.0])
    return grey.round().astype(np.uint8), small.mean(axis=(1, 2), dtype=np.float32)


def _candidates(greys: np.ndarray) -> Iterator[np.ndarray]:
    cell = _SIDE // _SKETCH_SIDE
    cells = greys.reshape(-1, _SKETCH_SIDE, cell, _SKETCH_SIDE, cell)
    coarse = cells.mean(axis=(2, 4), dtype=np.float32)
    # Lighting that a whole set shares would otherwise make all its sketches alike.
    sketches = _unit((coarse - ndimage.gaussian_filter(coarse, (0, 2, 2))).reshape(len(greys), -1))
    size = max(1, _BLOCK_VALUES // len(greys))
    for start in range(0, len(greys), size):
        # Each image looks among the earlier ones, and groups form through chains.
        likeness = sketches[start : start + size] @ sketches[: start + size].T
        rows = np.arange(len(likeness))
        likeness[:, start:][np.triu_indices(len(rows))] = -1
        for _ in range(_CANDIDATES):
            best = likeness.argmax(axis=1)
            yield np.c_[start + rows, best][likeness[rows, best] >= _LEAST_SKETCH_LIKENESS]
            likeness[rows, best] = -1


def detail_likeness(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The correlation of each pair's fine detail, once the second is laid over the first."""
    places = np.arange(_MARGIN, _SIDE - _MARGIN, dtype=np.float32) - (_SIDE - 1) / 2
    # The zoom, and the shifts down and right. Gauss-Newton steps, as in Lucas and Kanade 1981.
    warp, still = np.zeros((len(first), 3), np.float32), np.zeros((1, 3), np.float32)
    for blur in _ALIGNING_BLURS:
        target = _view(first, still, places, blur)
        down, right = np.gradient(target, axis=(1, 2))
        slopes = np.stack([down * places[:, None] + right * places, down, right], axis=1)
        slopes = slopes.reshape(len(first), 3, -1)
        gap = (target - _view(second, warp, places, blur)).reshape(len(first), -1, 1)
        step = np.linalg.solve(slopes @ slopes.transpose(0, 2, 1) + np.eye(3), slopes @ gap)
        warp = np.clip(warp + step[..., 0], [-0.25, -5, -5], [0.25, 5, 5]).astype(np.float32)
    details = [
        (_view(each, shift, places, 0.7) - _view(each, shift, places, 1.4)).reshape(len(first), -1)
        for each, shift in ((first, still), (second, warp))
    ]
    is_plain = np.minimum(*(each.std(axis=1) for each in details)) < _FAINTEST_DETAIL
    return np.where(is_plain, 0, np.einsum("np,np->n", *map(_unit, details)))


def _view(images: np.ndarray, warp: np.ndarray, places: np.ndarray, blur: float) -> np.ndarray:
    """The images' middles, zoomed, shifted and blurred."""
    zoom = 1 + warp[:, :1, None]

    def weights(shift: np.ndarray) -> np.ndarray:
        pixels = np.arange(_SIDE, dtype=np.float32) - (_SIDE - 1) / 2
        far = (zoom * places[:, None] + shift[:, None, None] - pixels) / (zoom * blur)
        bell = np.exp(-np.minimum(far * far / 2, 40))
        return bell / bell.sum(axis=-1, keepdims=True)

    return weights(warp[:, 1]) @ images @ weights(warp[:, 2]).transpose(0, 2, 1)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + np.float32(1e-6))
