"""The figures of a model under shift, and on classes that it does not know."""

import collections

import numpy as np

from dre_jax import metrics, terminal
from dre_jax.data.shifts import Shift
from dre_jax.deploy.ensemble import Ensemble
from dre_jax.experiment.assessment import Figures, headline_figures
from dre_jax.experiment.predictions import Scored
from dre_jax.pooling import softmax

_CURVE_POINTS = 101
_HISTOGRAM_BINS = 25


def shift_figures(ensemble: Ensemble, shift: Shift, clean: Scored, bins: int) -> Figures:
    def measure(scored: Scored) -> Figures:
        log_probs = ensemble.calibrator.log_probs(scored.logits)
        probs = np.exp(log_probs)
        return headline_figures(log_probs, scored.labels, bins) | {
            "ece_if_calibrated": metrics.ece_if_calibrated(probs, bins=bins),
            "confidence_gap": metrics.confidence_gap(probs, scored.labels),
        }

    kinds: dict[str, dict[int, Figures]] = collections.defaultdict(dict)
    with terminal.progress("Shifted sets", len(shift.sets)) as advance:
        for done, each in enumerate(shift.sets, start=1):
            split = each.load()
            kinds[each.kind][each.severity] = measure(
                Scored(ensemble.split_logits(split), split.labels)
            )
            advance(done)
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


def open_set_figures(ensemble: Ensemble, known: np.ndarray, unknown: np.ndarray) -> Figures:
    """From the members' logits on known and on unknown classes. Unknown is the positive class."""
    probs = [ensemble.calibrator.predict_proba(logits) for logits in (known, unknown)]
    confidence = [each.max(axis=-1) for each in probs]
    scores = {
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
        "median_entropy_gap": metrics.median_entropy_gap(*probs),
        "scores": {
            name: {
                "auroc": metrics.auroc(*pair),
                "average_precision": metrics.average_precision(*pair),
                "fpr95_unknown_positive": metrics.fpr_at_95_tpr(*pair),
                "fpr95_known_positive": metrics.fpr_at_95_tpr(*pair, positive="known"),
                "histogram": _histogram(*map(abs, pair)),
            }
            for name, pair in scores.items()
        },
        "f_score": {
            "confidence_threshold": thresholds,
            "f_score": metrics.f_score_curve(-confidence[0], -confidence[1], -thresholds).f_score,
        },
    }


def _mean(entries: list[Figures]) -> Figures:
    return {key: np.mean([entry[key] for entry in entries]) for key in entries[0]}


def _histogram(known: np.ndarray, unknown: np.ndarray) -> Figures:
    edges = np.histogram_bin_edges(np.concatenate([known, unknown]), _HISTOGRAM_BINS)
    return {
        "edges": edges,
        "known": np.histogram(known, edges)[0],
        "unknown": np.histogram(unknown, edges)[0],
    }
