"""Which images a model has met before, also after they were saved again or scaled."""

from typing import NamedTuple

import numpy as np

from dre_jax.data.dataset import Split
from dre_jax.data.splitting import copies

_SIDE, _MOST_SKETCHED = 64, 50_000
SKETCH = np.dtype([("digest", "<u8"), ("grey", np.uint8, (_SIDE, _SIDE)), ("colour", "<f4", (3,))])


class Past(NamedTuple):
    """What a run's splits rest on, beside its data and config."""

    learnt: np.ndarray | None = None  # Digests of the images that its members knew at the start.
    sketches: np.ndarray = np.empty(0, SKETCH)  # Of those images.
    # From a run that has begun, so that its splits never change. See `groups.grouped`.
    look_alikes: np.ndarray | None = None
    folds: dict[int, int] | None = None  # By digest: the member that has never learnt the image.


def sketched(split: Split) -> np.ndarray:
    """Of images that are large enough to be told apart, and not too many."""
    if not 0 < len(split) <= _MOST_SKETCHED or min(split.image_shape[:2]) < copies.SMALLEST_SIDE:
        return np.empty(0, SKETCH)
    sketches, small = np.empty(len(split), SKETCH), copies.Thumbnails.of(split.blocks(), _SIDE)
    sketches["digest"], sketches["grey"], sketches["colour"] = split.digests(), *small
    return sketches


def with_copies(digests: np.ndarray, sketches: np.ndarray, split: Split) -> np.ndarray:
    """The digests, and those of the split's near-copies of the images that have one of them."""
    old = sketches[np.isin(sketches["digest"], digests)]
    if not len(old) or not len(new := sketched(split.take(~np.isin(split.digests(), digests)))):
        return digests
    both = np.concatenate([old, new])
    greys = both["grey"][..., None]
    small = copies.Thumbnails.of([greys])._replace(colours=both["colour"])
    rows = [
        b for a, b in copies.look_alikes(small, len(old)) if copies.is_one_picture(*greys[[a, b]])
    ]
    return np.union1d(digests, both["digest"][rows])
