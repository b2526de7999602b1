"""For a few risks: the confidence to answer at, and what it gives on the test examples."""

from typing import Any

import numpy as np

from dre_jax.calibration import Calibrator
from dre_jax.calibration.abstention import RISKS, Abstention
from dre_jax.evaluation.predictions import Predictions

_GUARANTEE = 0.9


def fit_abstentions(
    calibrator: Calibrator, predictions: Predictions
) -> tuple[Abstention | None, Abstention | None]:
    """Of all validation examples, and of those that a detector lets through."""
    if predictions.val is None:
        return None, None
    (logits, labels), scores = predictions.val, predictions.unknown
    is_known = None if scores is None or scores.val is None else scores.val <= scores.threshold
    probs = calibrator.predict_proba(logits)
    return Abstention.pair(probs, labels, is_known, predictions.out_of_fold)


def threshold_metrics(
    curve: Abstention | None, calibrator: Calibrator, predictions: Predictions
) -> list[dict[str, Any]]:
    if curve is None:
        return []
    probs, scores = calibrator.predict_proba(predictions.test.logits), predictions.unknown
    is_known = True if scores is None else scores.test <= scores.threshold
    is_wrong = probs.argmax(axis=-1) != predictions.test.labels

    def outcome(threshold: float | None) -> dict[str, Any] | None:
        if threshold is None or threshold == np.inf:
            return None
        answered = is_known & (probs.max(axis=-1) >= threshold)
        error = is_wrong[answered].mean() if answered.any() else None
        return {"threshold": threshold, "answered": answered.mean(), "error": error}

    def row(risk: float) -> dict[str, Any]:
        guaranteed = outcome(curve.guaranteed_confidence(risk, _GUARANTEE))
        return {
            "risk": risk,
            "estimated": outcome(curve.least_confidence(risk, None)),
            "guarantee": _GUARANTEE,
            "guaranteed": guaranteed,
            "missing_examples": 0 if guaranteed else curve.missing_examples(risk, _GUARANTEE),
        }

    return [row(risk) for risk in RISKS]
