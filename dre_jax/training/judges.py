"""Linear probes that judge each example's label without having seen it or its copies."""

import numpy as np

from dre_jax.calibration.unknown import SIGNALS, Clusters, Detector, LogitsAndScores
from dre_jax.data.dataset import Split
from dre_jax.training.heads import linear_probe

# A probe that fits the labels closely learns the wrong ones too.
_INVERSE_PENALTY = 3.0
_MOST_LEARNT = 20_000


def probed(
    features: np.ndarray, labels: np.ndarray, folds: np.ndarray, classes: int
) -> LogitsAndScores:
    """Of the examples that are in a fold."""
    logits, signals = np.zeros((len(labels), classes)), np.zeros((len(labels), SIGNALS))
    is_held = folds >= 0
    for fold in np.unique(folds[is_held]):
        own, rest = folds == fold, _learnt(folds != fold)
        learnt = Split.of(features[rest], labels[rest])
        kernel, bias = linear_probe(learnt.store, learnt, classes, _INVERSE_PENALTY)
        logits[own] = features[own] @ kernel + bias
        clusters = Clusters.fit(learnt.store, learnt.labels, classes)
        signals[own] = clusters.signals(logits[own], features[own])
    scores = Detector.fit([], signals[is_held], false_alarms=0.05).scores(signals[is_held])
    return LogitsAndScores(logits[None, is_held], scores)


def _learnt(is_free: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(is_free)
    return rows[:: -(-len(rows) // _MOST_LEARNT)]
