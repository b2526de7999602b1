"""Telling unknown classes from known ones. These take concrete arrays only.

``known`` and ``unknown`` are scores, shape (examples,), that are higher for what looks unknown.
Unknown is the positive class unless an argument says otherwise.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from dre_jax.errors import UserError, unknown_name
from dre_jax.metrics.inputs import AnyArray, as_array
from dre_jax.metrics.scores import entropy


class FScoreCurve(NamedTuple):
    threshold: np.ndarray  # Examples that score this or more are called unknown.
    f_score: np.ndarray


def auroc(known: AnyArray, unknown: AnyArray) -> float:
    """The chance that an unknown example scores above a known one.

    >>> auroc(range(1, 21), [10.5, 30, 30, 30])
    0.875
    """
    known, unknown = _sorted(known, unknown)
    below = np.searchsorted(known, unknown, "left") + np.searchsorted(known, unknown, "right")
    return float(below.mean() / (2 * len(known)))


def average_precision(known: AnyArray, unknown: AnyArray) -> float:
    """The area under the precision-recall curve. Chance is the share of unknown examples."""
    known, unknown = _sorted(known, unknown)
    hits = _flagged(unknown, unknown)
    return float(np.mean(hits / (hits + _flagged(known, unknown))))


def fpr_at_95_tpr(
    known: AnyArray, unknown: AnyArray, *, positive: Literal["unknown", "known"] = "unknown"
) -> float:
    """The false-positive rate where 95% of the positives are caught. Papers use both conventions.

    With ``positive="unknown"`` it is the share of known examples rejected when 95% of the unknown
    are. With ``"known"`` it is the share of unknown examples accepted when 95% of the known are.
    """
    if positive not in ("unknown", "known"):
        raise unknown_name("positive class", positive, ("unknown", "known"))
    negatives, positives = _sorted(known, unknown)
    if positive == "known":
        negatives, positives = -positives[::-1], -negatives[::-1]
    return float(np.mean(negatives >= positives[len(positives) // 20]))


def f_score_curve(
    known: AnyArray, unknown: AnyArray, thresholds: AnyArray | None = None
) -> FScoreCurve:
    """The F1 score of detecting unknown examples at each threshold (by default every score)."""
    known, unknown = _sorted(known, unknown)
    every = np.union1d(known, unknown)
    thresholds = every if thresholds is None else as_array(thresholds, "thresholds")
    hits = _flagged(unknown, thresholds)
    return FScoreCurve(thresholds, 2 * hits / (hits + _flagged(known, thresholds) + len(unknown)))


def median_entropy_gap(known_probs: AnyArray, unknown_probs: AnyArray) -> float:
    """The median entropy on unknown classes minus that on known ones, in nats."""
    return float(np.median(entropy(unknown_probs)) - np.median(entropy(known_probs)))


def _flagged(ascending: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(ascending) - np.searchsorted(ascending, thresholds)


def _sorted(known: AnyArray, unknown: AnyArray) -> Iterator[np.ndarray]:
    for name, given in (("known", known), ("unknown", unknown)):
        scores = as_array(given, name).astype(float)
        if scores.ndim != 1 or scores.size == 0 or not np.isfinite(scores).all():
            raise UserError(f"{name} must be finite scores of shape (examples,), and not empty.")
        yield np.sort(scores)
