"""A detector of unknown inputs, from the members' features and logits.

The Mahalanobis distance to the nearest class mean (Lee et al. 2018) finds other kinds of picture.
A new class of the old kind lies between the known ones, where the entropy is high. The score adds
the two. docs/decisions.md says how the constants were chosen.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import AnyAnswers, HeldOut, Settings
from dre_jax.metrics.inputs import namespace
from dre_jax.pooling import log_add

_RANK = 32  # Directions of the covariance that are kept. All others share one variance.
_SHRINKAGE = 0.05
_SIGNAL_WEIGHTS = np.array([1.0, 0.5, 0.0])  # The length serves only to soften.
SIGNALS = len(_SIGNAL_WEIGHTS)
_BY_CHANCE = 1e-3
_TINY = 1e-12


class Clusters(NamedTuple):
    """One member's classes, as Gaussians with one covariance."""

    means: np.ndarray  # (classes, width)
    # (width, rank), in float16. A squared distance is |x - mean|² - |(x - mean) @ axes|².
    axes: np.ndarray
    usual: np.ndarray  # The mean squared distance of the examples fitted on.

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray, classes: int) -> "Clusters":
        from sklearn.utils.extmath import randomized_svd

        points = features.astype(np.float32)
        width = features.shape[1]
        sums = np.zeros((classes, width), np.float32)
        np.add.at(sums, labels, points)
        counts = np.bincount(labels, minlength=classes)[:, None]
        # A class without examples gets another's place, and so adds none.
        means = (sums / np.maximum(counts, 1))[np.where(counts[:, 0], range(classes), labels[0])]
        residuals = points - means[labels]
        rank = min(_RANK, width // 2)
        _, singular, directions = randomized_svd(residuals, max(rank, 1), random_state=0)
        total = np.square(residuals).sum() + _TINY
        kept = singular[:rank] ** 2
        floor = _SHRINKAGE * total / width
        rest = (1 - _SHRINKAGE) * max(total - kept.sum(), 0) / (width - len(kept)) + floor
        reach = np.sqrt(np.maximum(1 - rest / ((1 - _SHRINKAGE) * kept + floor), 0))
        axes = np.pad(directions[:rank].T * reach, ((0, 0), (0, rank - len(kept))))
        usual = (total - np.square(residuals @ axes).sum()) / len(points)
        return cls(means, axes.astype(np.float16), np.array([usual], np.float32))

    def signals(self, logits: Any, features: Any) -> Any:
        """Columns of the log distance, the entropy and the log length."""
        xp = namespace(logits)
        points = features - self.means[:1]
        axes = self.axes.astype(np.float32)
        means = self.means - self.means[:1]  # Near the origin, less is lost to rounding.
        squared = _squared_distances(points, means) - _squared_distances(
            points @ axes, means @ axes
        )
        distance = xp.log(xp.maximum(squared.min(axis=1, keepdims=True) / self.usual[0], 1e-3))
        shifted = logits - logits.max(axis=1, keepdims=True)
        odds = xp.exp(shifted)
        total = odds.sum(axis=1, keepdims=True)
        entropy = xp.log(total) - (odds * shifted).sum(axis=1, keepdims=True) / total
        length = xp.log((features * features).sum(axis=1, keepdims=True) + _TINY) / 2
        return xp.concatenate([distance, entropy, length], axis=1)


class Detector(NamedTuple):
    centre: Sequence[float]  # With ``weights``: the score is (signals - centre) @ weights.
    weights: Sequence[float]
    threshold: float
    false_alarms: float  # The share of known examples that are expected above the threshold.
    examples: int  # The independent ones that set the threshold.

    @classmethod
    def fit(cls, held: HeldOut, settings: Settings) -> "Detector | None":
        """The clusters must not have seen these examples either."""
        signals = held.signals
        if signals is None:
            return None
        centre = signals.mean(axis=0)
        weights = (
            _SIGNAL_WEIGHTS * (1, not settings.is_shared, 1) / np.maximum(signals.std(axis=0), 1e-3)
        )
        # A new known example is as likely to take any place among these.
        scores = np.sort((signals - centre) @ weights[:, None], None)
        places = len(signals) + 1
        above = max(1, math.floor(round(places * settings.false_alarms, 9)))
        threshold = float(scores[-above])
        examples = held.independent_examples
        return cls(centre.tolist(), weights.tolist(), threshold, above / places, examples)

    def apply(self, answers: AnyAnswers, query: Query) -> AnyAnswers:
        if answers.signals is None:
            return answers
        # As a column, since OpenCV miscomputes with arrays of one axis.
        score = (answers.signals - np.array([self.centre])) @ np.array(self.weights)[:, None]
        return replace(answers, unknown_score=score[:, 0], unknown=(score > self.threshold)[:, 0])

    def are_far_more(self, unknown: int, inputs: int) -> bool:
        """Than expected: five times as many, or twice as many and more than chance explains."""
        if unknown <= max(1, 2 * self.false_alarms * inputs):
            return False
        from scipy.stats import betabinom

        # A threshold from few examples has an uncertain rate of its own.
        shapes = np.array([self.false_alarms, 1 - self.false_alarms]) * (self.examples + 1)
        is_plain = unknown >= max(10, 5 * self.false_alarms * inputs)
        return is_plain or bool(betabinom.sf(unknown - 1, inputs, *shapes) < _BY_CHANCE)


def _squared_distances(points: Any, means: np.ndarray) -> Any:
    lengths = (points * points).sum(axis=1, keepdims=True) + np.square(means).sum(axis=1)[None]
    return lengths - 2 * (points @ means.T)


class Softening(NamedTuple):
    """A temperature that rises as an image grows unfamiliar. Stored models may hold one."""

    offset: float
    slopes: list[float]  # One for each signal.

    @classmethod
    def fit(cls, held: HeldOut, settings: Settings) -> None:
        """No run makes one."""

    def apply(self, answers: AnyAnswers, query: Query) -> AnyAnswers:
        """It uses up the signals, so that no logit is softened twice."""
        if answers.signals is None:
            return answers
        reach = answers.signals @ np.array(self.slopes)[:, None] + self.offset
        factors = namespace(reach).exp(-log_add(0, 4 * reach) / 4)[None]
        return replace(
            answers, logits=answers.logits * factors.astype(answers.logits.dtype), signals=None
        )
