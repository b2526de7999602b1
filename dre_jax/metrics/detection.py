"""Telling unknown classes from known ones. These take concrete arrays only.

``known`` and ``unknown`` are scores, shape (examples,), that are higher for what looks unknown.
Unknown is the positive class unless an argument says otherwise.
"""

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
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(*_joined(known, unknown)))


def average_precision(known: AnyArray, unknown: AnyArray) -> float:
    """The area under the precision-recall curve. Chance is the share of unknown examples."""
    from sklearn.metrics import average_precision_score

    return float(average_precision_score(*_joined(known, unknown)))


def fpr_at_95_tpr(
    known: AnyArray, unknown: AnyArray, *, positive: Literal["unknown", "known"] = "unknown"
) -> float:
    """The false-positive rate where 95% of the positives are caught. Papers use both conventions.

    With ``positive="unknown"`` it is the share of known examples rejected when 95% of the unknown
    are. With ``"known"`` it is the share of unknown examples accepted when 95% of the known are.
    """
    from sklearn.metrics import roc_curve

    if positive not in ("unknown", "known"):
        raise unknown_name("positive class", positive, ("unknown", "known"))
    truth, scores = _joined(known, unknown)
    if positive == "known":
        truth = ~truth
        scores = -scores
    false_rate, true_rate, _ = roc_curve(truth, scores, drop_intermediate=False)
    return float(false_rate[np.argmax(true_rate >= 0.95)])


def f_score_curve(
    known: AnyArray, unknown: AnyArray, thresholds: AnyArray | None = None
) -> FScoreCurve:
    """The F1 score of detecting unknown examples at each threshold (by default every score)."""
    truth, scores = _joined(known, unknown)
    thresholds = np.unique(scores) if thresholds is None else as_array(thresholds, "thresholds")

    def flagged(values: np.ndarray) -> np.ndarray:
        return len(values) - np.searchsorted(np.sort(values), thresholds)

    return FScoreCurve(thresholds, 2 * flagged(scores[truth]) / (flagged(scores) + truth.sum()))


def median_entropy_gap(known_probs: AnyArray, unknown_probs: AnyArray) -> float:
    """The median entropy on unknown classes minus that on known ones, in nats."""
    return float(np.median(entropy(unknown_probs)) - np.median(entropy(known_probs)))


def _joined(known: AnyArray, unknown: AnyArray) -> tuple[np.ndarray, np.ndarray]:
    parts = {"known": known, "unknown": unknown}
    parts = {name: np.asarray(as_array(part, name), float) for name, part in parts.items()}
    for name, part in parts.items():
        if part.ndim != 1 or part.size == 0 or not np.isfinite(part).all():
            raise UserError(f"{name} must be finite scores of shape (examples,), and not empty.")
    scores = np.concatenate(list(parts.values()))
    return np.arange(len(scores)) >= len(parts["known"]), scores
