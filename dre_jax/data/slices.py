"""Slices to train over, named or found. A *cell* is one class within one slice."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dre_jax.data.dataset import Split
from dre_jax.data.decoding.images import ImageForm, conform_batch
from dre_jax.data.targets import UNKNOWN

MOST_CELLS = 10_000
PARTS = 3  # Into which a found slice is split again, to look for a weak one.
_MOST_CLUSTERS = 20
_FEWEST_IN_CLUSTER = 10
_MOST_CLUSTERED = 10_000
_SMALLEST_CELL = 5  # Fewer examples count as so many, or a stray one would weigh as much as a cell.
_THUMBNAIL_SIDE = 2


class Slicing(NamedTuple):
    slices: np.ndarray  # Each example's, numbered from 0.
    labels: np.ndarray
    counts: np.ndarray  # (slices, classes), of the training examples.

    @classmethod
    def of(cls, slices: np.ndarray, labels: np.ndarray, classes: int, count: int = 0) -> "Slicing":
        counts = np.zeros((count or slices.max() + 1, classes))
        np.add.at(counts, (slices, labels), labels != UNKNOWN)
        return cls(slices, labels, counts)

    def take(self, rows: np.ndarray) -> "Slicing":
        return self._replace(slices=self.slices[rows], labels=self.labels[rows])

    @property
    def known(self) -> "Slicing":
        return self.take(self.labels != UNKNOWN)

    @property
    def cells(self) -> np.ndarray:
        return self.slices * self.counts.shape[1] + self.labels

    @property
    def offsets(self) -> np.ndarray:
        """The log share of each class in each slice.

        With these added to its logits, a model gains nothing from knowing the slice, and so does
        not learn to (Menon et al. 2021; Liu et al. 2023).
        """
        return np.log((self.counts + 0.5) / (self.counts + 0.5).sum(axis=1, keepdims=True))

    @property
    def weights(self) -> np.ndarray:
        """Of each example, so that the cells weigh the same."""
        weights = 1 / np.maximum(self.counts.ravel()[self.cells], _SMALLEST_CELL)
        return weights / weights.mean()

    def worst(self, losses: np.ndarray) -> float:
        """The largest mean of a cell. A small cell's is drawn towards the mean of all cells."""
        sizes = np.bincount(self.cells)
        sums = np.bincount(self.cells, losses)
        usual = np.average(losses, weights=self.weights)
        return float(((sums + _SMALLEST_CELL * usual) / (sizes + _SMALLEST_CELL))[sizes > 0].max())


def telling_clusters(views: Sequence[np.ndarray], labels: np.ndarray) -> tuple[int, np.ndarray]:
    """The view whose clusters best predict the label, and their centres.

    There is one for each class, since a shortcut stands in for the classes.
    """
    count = max(1, min(len(set(labels)), _MOST_CLUSTERS, len(labels) // _FEWEST_IN_CLUSTER))
    centres = [k_means(view, count) for view in views]

    def purity(view: int) -> float:
        clusters = nearest(views[view], centres[view])
        return Slicing.of(clusters, labels, labels.max() + 1).counts.max(axis=1).sum()

    best = max(range(len(views)), key=purity)
    return best, centres[best]


def k_means(points: np.ndarray, count: int, starts: int = 4) -> np.ndarray:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    sample = points[:: -(-len(points) // _MOST_CLUSTERED)].astype(np.float32)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(count, n_init=starts, random_state=0).fit(sample).cluster_centers_


def nearest(features: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return np.argmin(np.square(centres).sum(axis=1)[None] - 2 * features @ centres.T, axis=1)


def found_slices(features: np.ndarray, split: Split) -> np.ndarray:
    """Each example's cluster times `PARTS`, plus its part of that cluster."""
    views = (features, coarse_looks(split))
    view, centres = telling_clusters(views, split.labels)
    clusters = nearest(views[view], centres)
    found = PARTS * clusters
    for rows in (np.flatnonzero(clusters == each) for each in np.unique(clusters)):
        parts = np.clip(len(rows) // _FEWEST_IN_CLUSTER, 1, PARTS)
        found[rows] += nearest(features[rows], k_means(features[rows], parts, starts=1))
    return found


def coarse_looks(split: Split) -> np.ndarray:
    """The colour of each part of an image, which is easy to learn and seldom what is meant."""
    form = ImageForm((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE, split.image_shape[-1]), "box", stretch=True)
    small = np.concatenate([conform_batch(block, form) for block in split.blocks()])
    looks = small.reshape(len(small), -1).astype(np.float32)
    return looks / (np.linalg.norm(looks, axis=1, keepdims=True) + 1)
