"""How good the page's model is, from the photos that were not picked."""

from typing import Any

import numpy as np
import scipy

from dre_jax.labelling.choice import fitted
from dre_jax.metrics.paired import paired_change

_FEWEST = 6
_SMALL_GAIN = 0.03


def quality(
    points: np.ndarray, rows: np.ndarray, labels: list[list[str]], is_fair: np.ndarray
) -> dict[str, Any] | None:
    """Each fair photo is judged by the other labels: by all of them, and by half."""
    if is_fair.sum() < _FEWEST:
        return None

    def are_right(learnt: np.ndarray) -> np.ndarray:
        learner, classes = fitted(points[rows], learnt, [labels[at] for at in learnt])
        if learner is None:
            return np.zeros(is_fair.sum(), bool)
        guesses = (set(np.array(classes)[each]) for each in learner.guesses[is_fair])
        return np.array(
            [g == set(labels[at]) for g, at in zip(guesses, np.flatnonzero(is_fair), strict=True)]
        )

    now, half = are_right(np.arange(len(rows))), are_right(np.arange(0, len(rows), 2))
    gain = paired_change(half, now, None)
    return {
        "accuracy": float(now.mean()),
        "interval": [*map(float, scipy.stats.binomtest(now.sum(), len(now)).proportion_ci())],
        "photos": len(now),
        "with_half": float(half.mean()),
        "more_help": "yes" if gain.low > 0 else "no" if gain.high < _SMALL_GAIN else "unclear",
    }
