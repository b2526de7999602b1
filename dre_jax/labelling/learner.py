"""A model that learns in a moment, and the photos that would teach it most.

It is a ridge regression on pretrained features, whose leave-one-out answers cost nothing more.
"""

from typing import NamedTuple

import numpy as np

from dre_jax.calibration.temperature import fold_deviation, most_probable_temperature
from dre_jax.errors import collected_warnings
from dre_jax.pooling import softmax

_PENALTY = 0.3  # For features of length 1.
_SHARPNESS = 8.0  # From scores near 0 and 1 to logits, before a temperature is fitted.
_MOST_CANDIDATES = 2000
FIRST = 20  # So many are chosen for variety alone.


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
        known, mean = np.pad(points[rows], ((0, 0), (0, 1)), constant_values=1), marks.mean(axis=0)
        # The same solution, from whichever is the smaller matrix.
        if len(known) < known.shape[1]:
            solved = _inverse(known @ known.T) @ known
        else:
            solved = known @ _inverse(known.T @ known)
        weights, leverage = solved.T @ (marks - mean), np.einsum("nd,nd->n", solved, known)[:, None]
        scores = points @ weights[:-1] + weights[-1] + mean
        scores[rows] = (scores[rows] - leverage * marks) / np.maximum(1 - leverage, 1e-3)
        if has_several:
            logits = np.stack([1 - scores, scores], axis=-1) / 2
            held = logits[rows].reshape(-1, 2), marks.ravel().astype(int)
        else:
            logits, held = scores, (scores[rows], marks.argmax(axis=1))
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
    kernel, cover = (
        np.exp(own @ own.T),
        np.exp((own @ points[labelled].T).max(axis=1, initial=-1)),
    )
    doubt = np.ones(len(rows), np.float32)
    if learner and len(labelled) >= FIRST:
        doubt = (1 - learner.confidence[rows] + 1e-3).astype(np.float32)
    chosen: list[int] = []
    for _ in range(min(count, len(rows))):
        gains = np.maximum(kernel, cover) @ doubt
        gains[chosen] = -np.inf
        chosen.append(best := int(gains.argmax()))
        cover = np.maximum(cover, kernel[best])
    return rows[chosen].tolist()
