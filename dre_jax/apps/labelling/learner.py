"""A model that learns in a moment, and the photos that would teach it most.

It is a ridge regression on pretrained features, whose leave-one-out answers cost nothing more.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy

from dre_jax.calibration.temperature import fold_deviation, most_probable_temperature
from dre_jax.data.targets import class_order
from dre_jax.errors import collected_warnings
from dre_jax.metrics.sampling import paired_change
from dre_jax.pooling import softmax

_PENALTY = 0.3  # For features of length 1.
_SHARPNESS = 8.0  # From scores near 0 and 1 to logits, before a temperature is fitted.
_MOST_CANDIDATES = 2000
FIRST = 20  # So many are chosen for variety alone.
_FEWEST = 6
_SMALL_GAIN = 0.03


def normalised(features: np.ndarray) -> np.ndarray:
    centred = features - features.mean(axis=0)
    return centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-12)


class Learner(NamedTuple):
    probs: np.ndarray  # For every photo. A labelled one's are from the others alone.
    has_several: bool  # Whether each column is a yes or no of its own.

    @classmethod
    def fit(
        cls, points: np.ndarray, rows: np.ndarray, marks: np.ndarray, has_several: bool
    ) -> "Learner":
        """``marks`` has a 1 for each label of each of those rows."""
        known = np.pad(points[rows], ((0, 0), (0, 1)), constant_values=1)
        mean = marks.mean(axis=0)
        # The same solution, from whichever is the smaller matrix.
        if len(known) < known.shape[1]:
            solved = _inverse(known @ known.T) @ known
        else:
            solved = known @ _inverse(known.T @ known)
        weights = solved.T @ (marks - mean)
        leverage = np.einsum("nd,nd->n", solved, known)[:, None]
        scores = points @ weights[:-1] + weights[-1] + mean
        scores[rows] = (scores[rows] - leverage * marks) / np.maximum(1 - leverage, 1e-3)
        if has_several:
            logits = np.stack([1 - scores, scores], axis=-1) / 2
            held = logits[rows].reshape(-1, 2), marks.ravel().astype(int)
        else:
            logits = scores
            held = (scores[rows], marks.argmax(axis=1))
        with collected_warnings():
            temperature = most_probable_temperature(_SHARPNESS * held[0], held[1], fold_deviation)
        probs = softmax(_SHARPNESS * logits / temperature)
        return cls(probs[..., 1] if has_several else probs, has_several)

    @property
    def guesses(self) -> np.ndarray:
        """Like the marks."""
        top = np.arange(self.probs.shape[1]) == self.probs.argmax(axis=1)[:, None]
        return self.probs > 0.5 if self.has_several else top

    @property
    def confidence(self) -> np.ndarray:
        if self.has_several:
            return np.maximum(self.probs, 1 - self.probs).prod(axis=1)
        return self.probs.max(axis=1)


def _inverse(gram: np.ndarray) -> np.ndarray:
    return np.linalg.inv(gram + _PENALTY * np.eye(len(gram))).astype(np.float32)


def most_useful(
    points: np.ndarray,
    labelled: np.ndarray,
    is_open: np.ndarray,
    learner: Learner | None,
    count: int,
) -> list[int]:
    """Each in turn covers most of what is still doubtful and unlike any labelled photo.

    That is uncertainty herding (Bae et al. 2025).
    """
    rows = np.flatnonzero(is_open)
    rows = np.random.default_rng(len(labelled)).permutation(rows)[: max(_MOST_CANDIDATES, count)]
    if not len(rows):
        return []

    own = points[rows]
    kernel = np.exp(own @ own.T)
    cover = np.exp((own @ points[labelled].T).max(axis=1, initial=-1))
    doubt = np.ones(len(rows), np.float32)
    if learner and len(labelled) >= FIRST:
        doubt = (1 - learner.confidence[rows] + 1e-3).astype(np.float32)
    chosen: list[int] = []
    for _ in range(min(count, len(rows))):
        gains = np.maximum(kernel, cover) @ doubt
        gains[chosen] = -np.inf
        best = int(gains.argmax())
        chosen.append(best)
        cover = np.maximum(cover, kernel[best])
    return rows[chosen].tolist()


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

    now = are_right(np.arange(len(rows)))
    half = are_right(np.arange(0, len(rows), 2))
    gain = paired_change(half, now, None)
    return {
        "accuracy": float(now.mean()),
        "interval": [*map(float, scipy.stats.binomtest(now.sum(), len(now)).proportion_ci())],
        "photos": len(now),
        "with_half": float(half.mean()),
        "more_help": "yes" if gain.low > 0 else "no" if gain.high < _SMALL_GAIN else "unclear",
    }


def fitted(
    points: np.ndarray, rows: np.ndarray, labels: list[list[str]]
) -> tuple[Learner | None, tuple[str, ...]]:
    """With the classes. There is no learner before there are two."""
    classes = class_order(name for each in labels for name in each)
    if len(classes) < 2:
        return None, classes
    marks = np.array([[name in each for name in classes] for each in labels], np.float32)
    return Learner.fit(points, rows, marks, any(len(each) != 1 for each in labels)), classes
