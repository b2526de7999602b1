"""A detector of unknown inputs, from the members' features and logits.

The Mahalanobis distance to the nearest class mean (Lee et al. 2018) finds other kinds of picture.
A new class of the old kind lies between the known ones, where the entropy is high. The score adds
the two. docs/unknown.md says how the constants were chosen.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dre_jax.calibration.softening import Softening
from dre_jax.errors import UserError

_RANK = 32  # Directions of the covariance that are kept. All others share one variance.
_SHRINKAGE = 0.05
_SIGNAL_WEIGHTS = np.array([1.0, 0.5, 0.0])  # The length serves only to soften.
SIGNALS = len(_SIGNAL_WEIGHTS)
_TINY = 1e-12


class LogitsAndScores(NamedTuple):
    logits: np.ndarray  # (members, examples, classes)
    scores: np.ndarray  # (examples,); NaN without a detector.


class Clusters(NamedTuple):
    """One member's classes, as Gaussians with one covariance."""

    means: np.ndarray  # (classes, width)
    # (width, rank), in float16. A squared distance is |x - mean|² - |(x - mean) @ axes|².
    axes: np.ndarray
    usual: np.ndarray  # The mean squared distance of the examples fitted on.

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray, classes: int) -> "Clusters":
        from sklearn.utils.extmath import randomized_svd

        points, width = features.astype(np.float32), features.shape[1]
        sums = np.zeros((classes, width), np.float32)
        np.add.at(sums, labels, points)
        counts = np.bincount(labels, minlength=classes)[:, None]
        # A class without examples gets another's place, and so adds none.
        means = (sums / np.maximum(counts, 1))[np.where(counts[:, 0], range(classes), labels[0])]
        residuals, rank = points - means[labels], min(_RANK, width // 2)
        _, singular, directions = randomized_svd(residuals, max(rank, 1), random_state=0)
        total, kept = np.square(residuals).sum() + _TINY, singular[:rank] ** 2
        floor = _SHRINKAGE * total / width
        rest = (1 - _SHRINKAGE) * max(total - kept.sum(), 0) / (width - len(kept)) + floor
        reach = np.sqrt(np.maximum(1 - rest / ((1 - _SHRINKAGE) * kept + floor), 0))
        axes = np.pad(directions[:rank].T * reach, ((0, 0), (0, rank - len(kept))))
        usual = (total - np.square(residuals @ axes).sum()) / len(points)
        return cls(means, axes.astype(np.float16), np.array([usual], np.float32))

    def signals(self, logits: Any, features: Any, xp: Any = np) -> Any:
        """Columns of the log distance, the entropy and the log length. ``xp`` may be JAX's."""
        points, axes = features - self.means[:1], self.axes.astype(np.float32)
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


@dataclass(frozen=True, eq=False)
class Detector:
    clusters: Sequence[Clusters]  # One for each member.
    centre: Sequence[float]  # With ``weights``: the score is (mean signals - centre) @ weights.
    weights: Sequence[float]
    threshold: float
    false_alarms: float  # The share of known examples that are expected above the threshold.
    examples: int  # That set the threshold.
    softening: Softening | None = None

    @classmethod
    def fit(
        cls, clusters: Sequence[Clusters], signals: np.ndarray, false_alarms: float
    ) -> "Detector":
        """``signals`` are of examples that neither the members nor the clusters have seen."""
        if not 0 < false_alarms < 1:
            raise UserError(f"false_alarms must be in (0, 1), 0.05 for 5%; got {false_alarms}.")
        weights = _SIGNAL_WEIGHTS / np.maximum(signals.std(axis=0), 1e-3)
        centre = signals.mean(axis=0).tolist()
        bare = cls(clusters, centre, weights.tolist(), math.inf, 0.0, len(signals))
        scores, places = np.sort(bare.scores(signals)), len(signals) + 1
        # A new known example is as likely to take any place among these.
        above = max(1, math.floor(round(places * false_alarms, 9)))
        return replace(bare, threshold=float(scores[-above]), false_alarms=above / places)

    def scores(self, signals: np.ndarray) -> np.ndarray:
        return (signals - np.array(self.centre)) @ np.array(self.weights)

    def judge(self, logits: np.ndarray, features: np.ndarray) -> LogitsAndScores:
        return self.judge_signals(logits, mean_signals(self.clusters, logits, features))

    def judge_signals(self, logits: np.ndarray, signals: np.ndarray) -> LogitsAndScores:
        if self.softening:
            factors = np.exp(-self.softening.log_temperatures(signals))
            logits = logits * factors[:, None].astype(logits.dtype)
        return LogitsAndScores(logits, self.scores(signals))

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        parts = zip(Clusters._fields, zip(*self.clusters, strict=True), strict=True)
        return {name: np.ascontiguousarray(part) for name, part in parts}

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "clusters"}

    @classmethod
    def of(cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> "Detector":
        parts = (arrays[name] for name in Clusters._fields)
        softening = settings["softening"] and Softening(*settings["softening"])
        clusters = [Clusters(*own) for own in zip(*parts, strict=True)]
        return cls(clusters, **{**settings, "softening": softening})


def mean_signals(
    clusters: Sequence[Clusters], logits: np.ndarray, features: np.ndarray
) -> np.ndarray:
    members = zip(clusters, logits, features, strict=True)
    return np.array([own.signals(*outputs) for own, *outputs in members], float).mean(axis=0)


def fit_from_held_out(
    old: Detector | None,
    logits: np.ndarray,
    features: np.ndarray,
    labels: np.ndarray,
    false_alarms: float,
) -> Detector:
    """The old detector with a new threshold, or else one that clusters every other example."""
    if old is None:
        order = np.argsort(labels, kind="stable")
        first, rest = order[::2], order[1::2] if len(order) > 1 else order
        clusters = [Clusters.fit(own[first], labels[first], logits.shape[2]) for own in features]
        logits, features = logits[:, rest], features[:, rest]
    else:
        clusters = list(old.clusters)
    fitted = Detector.fit(clusters, mean_signals(clusters, logits, features), false_alarms)
    return replace(fitted, softening=old.softening if old else None)


def _squared_distances(points: Any, means: np.ndarray) -> Any:
    lengths = (points * points).sum(axis=1, keepdims=True) + np.square(means).sum(axis=1)[None]
    return lengths - 2 * (points @ means.T)
