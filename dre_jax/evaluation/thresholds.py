"""For a few risks: the confidence to answer at, and what it gives on the test examples."""

from typing import Any

import numpy as np

from dre_jax.calibration.abstention import RISKS, Thresholds
from dre_jax.calibration.held_out import HeldOut

_GUARANTEE = 0.9


def threshold_metrics(thresholds: Thresholds, test: HeldOut) -> list[dict[str, Any]]:
    curve, probs = thresholds.for_risk, test.probs
    is_known = True if test.unknown is None else ~test.unknown
    is_wrong = probs.argmax(axis=-1) != test.labels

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
