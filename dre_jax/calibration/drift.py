"""Whether a batch of images is unlike the held-out ones, whatever the shares of its classes.

Each image has a few scores: how it looks, and how strange the model finds it. A batch of familiar
images has mean scores near some mix of the classes' means, and Hotelling's test says how near.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import AnyAnswers, HeldOut, Settings

LEVEL = 0.01
FEWEST_IMAGES = 20
_QUANTILES = (np.arange(40) + 0.5) / 40
_LOOKED_AT_ROWS = 32
_RIDGE = 0.05  # The scores have a variance of about 1, or of 0 in grey images.
_HEAVY = 1e3  # Of the equation that makes the classes' shares sum to 1.


class Drift(NamedTuple):
    p_value: float
    drifted: bool


def appearance(images: np.ndarray) -> np.ndarray:
    """Of uint8 images: the brightness, two tints, the contrast, the sharpness and the grain."""
    pixels = images[:, :: max(1, images.shape[1] // _LOOKED_AT_ROWS)].astype(np.float32) + 1
    levels = np.log(np.einsum("nhwc->nc", pixels))
    grey = np.einsum("nhwc->nhw", pixels)
    contrast = grey.std(axis=(1, 2)) + 1e-3
    edges, grain = (abs(np.diff(grey, order)).sum(axis=(1, 2)) + 1e-3 for order in (1, 2))
    tints = levels[:, [0, -1]] - levels.mean(axis=1, keepdims=True)
    return np.c_[levels.mean(axis=1), tints, contrast, edges / contrast, grain / edges]


class DriftReference(NamedTuple):
    quantiles: list[list[float]]  # Of each measure, by which it becomes a normal score.
    means: list[list[float]]  # Of the scores, for each class.
    counts: list[float]  # Of each class's independent examples.
    covariance: list[list[float]]

    @classmethod
    def fit(cls, held: HeldOut, settings: Settings) -> "DriftReference | None":
        if held.appearance is None or held.independent_examples < FEWEST_IMAGES:
            return None
        measures = np.c_[held.appearance, held.unknown_score]
        bare = cls(np.quantile(measures, _QUANTILES, axis=0).T.tolist(), [], [], [])
        scores = bare.apply(held, Query()).drift_scores
        labels, counts = np.unique(held.labels, return_counts=True)
        return bare._replace(
            means=[scores[held.labels == label].mean(axis=0).tolist() for label in labels],
            counts=(counts * held.independent_examples / len(scores)).tolist(),
            covariance=(np.cov(scores.T) + _RIDGE * np.eye(scores.shape[1])).tolist(),
        )

    def apply(self, answers: AnyAnswers, query: Query) -> AnyAnswers:
        if answers.appearance is None:
            return answers
        measures = np.c_[answers.appearance, answers.unknown_score].T
        normal = scipy.special.ndtri(_QUANTILES)
        scores = [*map(np.interp, measures, self.quantiles, itertools.repeat(normal))]
        return replace(answers, drift_scores=np.stack(scores, axis=1))

    def test(self, scores: np.ndarray) -> Drift:
        whitening = np.linalg.inv(np.linalg.cholesky(self.covariance))
        # Being less strange than the held-out images, as the training images are, is no drift.
        columns = np.c_[whitening @ np.transpose(self.means), -whitening[:, -1]]
        mean = whitening @ scores.mean(axis=0)
        to_one = [_HEAVY] * len(self.means) + [0]
        shares = scipy.optimize.nnls(
            np.vstack([columns, to_one]), np.r_[mean, _HEAVY], maxiter=10_000
        )[0]
        variance = 1 / len(scores) + np.sum(shares[:-1] ** 2 / self.counts)
        squared = np.square(mean - columns @ shares).sum() / variance
        spare = sum(self.counts) - len(mean)
        ratio = squared * spare / (len(mean) * (sum(self.counts) - 1))
        p_value = float(scipy.special.fdtrc(len(mean), spare, ratio))
        return Drift(p_value, p_value < LEVEL)
