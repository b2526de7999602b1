"""Each class's own metrics, and the trade between missing it and false alarms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dre_jax.calibration.catching import Catching
from dre_jax.calibration.held_out import HeldOut
from dre_jax.calibration.query import Catch, Query

CATCHES = (0.8, 0.9, 0.95, 0.99)
_MOST_TRADED = 25


def class_metrics(held: HeldOut) -> list[dict[str, Any]]:
    """A figure that these examples cannot give is None."""
    said, classes = held.log_probs.argmax(axis=1), held.log_probs.shape[1]

    def measure(label: int) -> dict[str, Any]:
        is_own, is_said = held.labels == label, said == label
        others = np.bincount(said[is_own & ~is_said], minlength=classes)
        return {
            "recall": held.share(is_said, is_own),
            "precision": held.share(is_own, is_said),
            "auroc": _auroc(held.log_probs[:, label], is_own),
            "average_precision": _average_precision(held.log_probs[:, label], is_own),
            "f1": 2 * np.sum(is_own & is_said) / max(1, is_own.sum() + is_said.sum()),
            "taken_for": [others.argmax(), others.max()] if others.any() else None,
        }

    return [measure(label) for label in range(classes)]


def grade_metrics(held: HeldOut) -> dict[str, float]:
    """In steps between neighbouring grades. Kappa is Cohen's, with quadratic weights."""
    said, labels = held.log_probs.argmax(axis=1), held.labels
    by_chance = said.var() + labels.var() + (said.mean() - labels.mean()) ** 2
    return {
        "mean_absolute_error": np.mean(abs(said - labels)),
        "within_one": np.mean(abs(said - labels) <= 1),
        "kappa": 1 - np.mean((said - labels) ** 2) / (by_chance or 1),
    }


def catch_outcome(catching: Catching, catch: Catch, held: HeldOut) -> dict[str, Any] | None:
    """None if too few examples of the class calibrated."""
    least = catching.recalls[catch.label].least_log_prob(catch.share, catch.guarantee)
    if least is None:
        return None
    flagged, is_own = catching.apply(held, Query(catch=[catch])).flagged, held.labels == catch.label
    return catch._asdict() | {
        "threshold": math.exp(least),
        "caught": held.share(flagged, is_own),
        "false_alarms": held.share(flagged, ~is_own),
    }


def catch_metrics(
    catching: Catching, held: HeldOut, classes: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """For a few shares of each class, or of the weakest if there are many."""
    tested = [label for label, each in enumerate(classes) if each["recall"]]
    weakest = sorted(tested, key=lambda label: classes[label]["recall"]["share"])[:_MOST_TRADED]
    catches = (Catch(label, share) for label in sorted(weakest) for share in CATCHES)
    return [*filter(None, (catch_outcome(catching, catch, held) for catch in catches))]


def _auroc(scores: np.ndarray, is_own: np.ndarray) -> float | None:
    own, others = scores[is_own], np.sort(scores[~is_own])
    if not (len(own) and len(others)):
        return None
    below = np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")
    return below.mean() / (2 * len(others))


def _average_precision(scores: np.ndarray, is_own: np.ndarray) -> float | None:
    if not len(own := np.sort(scores[is_own])):
        return None
    hits, flagged = (len(each) - np.searchsorted(each, own) for each in (own, np.sort(scores)))
    return float(np.mean(hits / flagged))
