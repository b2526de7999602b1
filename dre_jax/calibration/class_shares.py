"""Probabilities for other class shares, when each class still looks as it did."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dre_jax.errors import UserError, abbreviated, unknown_name

_MOST_ROUNDS = 1000
_TOLERANCE = 1e-5


def assumed_shares(probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The shares under which the probabilities are right, from labelled examples in any shares.

    These differ from the labels' own after training with class weights. One more example of each
    class, predicted correctly, keeps a class that the labels lack from a share of 0.
    """
    counts = np.bincount(labels, minlength=probs.shape[1]) + 1.0
    weights = np.ones_like(counts)
    probs = np.maximum(probs, 1e-30)  # No weight would be enough for a class that is ruled out.
    for _ in range(_MOST_ROUNDS):
        change = counts / (_expected_counts(probs, weights) + 1)
        weights *= change
        if np.abs(change - 1).max() < 100 * _TOLERANCE:
            break
    return counts / weights / np.sum(counts / weights)


def estimated_shares(probs: np.ndarray, assumed: np.ndarray) -> np.ndarray:
    """The most likely shares of unlabelled examples (Saerens et al. 2002).

    One more example, spread in the assumed shares, keeps any class from being ruled out.
    """
    shares = assumed
    for _ in range(_MOST_ROUNDS):
        before = shares
        shares = (_expected_counts(probs, shares / assumed) + assumed) / (len(probs) + 1)
        if np.abs(shares - before).max() < _TOLERANCE:
            break
    return shares


def shares_by_name(shares: Mapping[Any, float], classes: Sequence[str]) -> list[float]:
    named = {str(name): share for name, share in shares.items()}
    unknown = sorted(named.keys() - set(classes))
    if unknown:
        raise unknown_name("class", unknown[0], classes)
    missing = [repr(name) for name in classes if name not in named]
    if missing:
        raise UserError(f"The class shares lack {abbreviated(missing)}. Give 0 for none.")
    return [named[name] for name in classes]


def checked_shares(shares: Sequence[float] | np.ndarray, classes: int) -> np.ndarray:
    """Shares or counts, scaled to a sum of 1."""
    array = np.asarray(shares, np.float64)
    if array.shape != (classes,) or not (np.all(array >= 0) and 0 < array.sum() < np.inf):
        raise UserError(
            f"Class shares need a number of 0 or more for each of the {classes} classes, and not "
            "all 0."
        )
    return array / array.sum()


def _expected_counts(probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return weights * (1 / (probs @ weights) @ probs)
