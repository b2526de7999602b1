"""The metrics of a model on classes that it does not know."""

import numpy as np

from dre_jax import metrics
from dre_jax.calibration.held_out import Answers
from dre_jax.calibration.unknown import Detector
from dre_jax.evaluation.assessment import Metrics
from dre_jax.pooling import softmax

_CURVE_POINTS = 101
_HISTOGRAM_BINS = 25


def open_set_metrics(detector: Detector | None, on_known: Answers, on_unknown: Answers) -> Metrics:
    """Unknown is the positive class."""
    known, unknown, probs = on_known.logits, on_unknown.logits, [on_known.probs, on_unknown.probs]
    confidence = [each.max(axis=-1) for each in probs]
    scores = {"detector": [on_known.unknown_score, on_unknown.unknown_score]} if detector else {}
    scores |= {
        "top_probability": [-each for each in confidence],
        "entropy": [metrics.entropy(each) for each in probs],
    }
    if len(known) > 1:
        scores["mutual_information"] = [
            metrics.mutual_information(softmax(logits)) for logits in (known, unknown)
        ]
    thresholds = np.linspace(0, 1, _CURVE_POINTS)
    return {
        "known_examples": known.shape[1],
        "unknown_examples": unknown.shape[1],
        "detector": detector
        and {
            "threshold": detector.threshold,
            "caught": np.mean(on_unknown.unknown),
            "false_alarms": np.mean(on_known.unknown),
        },
        "median_entropy_gap": metrics.median_entropy_gap(*probs),
        "scores": {
            name: {
                "auroc": metrics.auroc(*pair),
                "average_precision": metrics.average_precision(*pair),
                "fpr95_unknown_positive": metrics.fpr_at_95_tpr(*pair),
                "fpr95_known_positive": metrics.fpr_at_95_tpr(*pair, positive="known"),
                "histogram": _histogram(*(confidence if name == "top_probability" else pair)),
            }
            for name, pair in scores.items()
        },
        "f_score": {
            "confidence_threshold": thresholds,
            "f_score": metrics.f_score_curve(-confidence[0], -confidence[1], -thresholds).f_score,
        },
    }


def _histogram(known: np.ndarray, unknown: np.ndarray) -> Metrics:
    edges = np.histogram_bin_edges(np.concatenate([known, unknown]), _HISTOGRAM_BINS)
    return {
        "edges": edges,
        "known": np.histogram(known, edges)[0],
        "unknown": np.histogram(unknown, edges)[0],
    }
