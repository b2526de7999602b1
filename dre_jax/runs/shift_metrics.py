"""The metrics of a model under shift, and on classes that it does not know."""

import collections
from collections.abc import Callable

import numpy as np

from dre_jax import metrics, terminal
from dre_jax.calibration.stage import Answers, HeldOut
from dre_jax.calibration.unknown import Detector
from dre_jax.data.dataset import Split
from dre_jax.data.transforms.shifts import Shift
from dre_jax.pooling import softmax
from dre_jax.runs.metrics import Metrics, headline_metrics

_CURVE_POINTS = 101
_HISTOGRAM_BINS = 25


def shift_metrics(
    answer: Callable[[Split], HeldOut], shift: Shift, clean: HeldOut, bins: int
) -> Metrics:
    def measure(held: HeldOut) -> Metrics:
        return headline_metrics(held.log_probs, held.labels, bins) | {
            "ece_if_calibrated": metrics.ece_if_calibrated(
                held.probs, bins=bins, groups=held.groups
            ),
            "confidence_gap": metrics.confidence_gap(held.probs, held.labels),
        }

    kinds: dict[str, dict[int, Metrics]] = collections.defaultdict(dict)
    for each in terminal.tracked("Shifted sets", shift.sets, len(shift.sets)):
        split = each.load()
        kinds[each.kind][each.severity] = measure(answer(split))
    counted = [each for each in shift.sets if each.in_mean] or shift.sets
    return {
        "title": shift.title,
        "bins": bins,
        "examples": len(split),
        "clean": measure(clean),
        "mean": _mean([kinds[each.kind][each.severity] for each in counted]),
        "severities": {
            severity: _mean([kinds[e.kind][severity] for e in counted if e.severity == severity])
            for severity in sorted({each.severity for each in counted})
        },
        "corruptions": {
            kind: {
                "in_mean": any(each.kind == kind for each in counted),
                "mean": _mean(list(severities.values())),
                "severities": severities,
            }
            for kind, severities in kinds.items()
        },
    }


def _mean(entries: list[Metrics]) -> Metrics:
    return {key: np.mean([entry[key] for entry in entries]) for key in entries[0]}


def open_set_metrics(detector: Detector | None, on_known: Answers, on_unknown: Answers) -> Metrics:
    """Unknown is the positive class."""
    known = on_known.logits
    unknown = on_unknown.logits
    probs = [on_known.probs, on_unknown.probs]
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
