"""Accuracy and proper scores."""

from typing import NamedTuple

from dre_jax.metrics.inputs import (
    SMALLEST_PROBABILITY,
    AnyArray,
    checked_labels,
    checked_probs,
    namespace,
    prepared,
    top_label,
)


def accuracy(probs: AnyArray, labels: AnyArray) -> AnyArray:
    """The share of examples whose most probable class is right.

    >>> float(accuracy([[0.9, 0.1], [0.6, 0.4]], [0, 1]))
    0.5
    """
    return top_label(probs, labels)[1].mean()


def top_k_accuracy(probs: AnyArray, labels: AnyArray, *, k: int = 5) -> AnyArray:
    """The share of examples whose class is among the ``k`` most probable. Ties go to the first."""
    xp, probs, labels = prepared(probs, labels)
    true = xp.take_along_axis(probs, labels[:, None], axis=-1)
    earlier = xp.arange(probs.shape[-1])[None] < labels[:, None]
    return (((probs > true) | ((probs == true) & earlier)).sum(axis=-1) < k).mean()


def nll(probs: AnyArray, labels: AnyArray) -> AnyArray:
    """The mean of ``-log p[label]``. A probability of 0 counts as 1.2e-38, which costs 87.3."""
    return example_nll(probs, labels).mean()


def brier(probs: AnyArray, labels: AnyArray) -> AnyArray:
    """The mean squared distance to the one-hot label, summed over classes: from 0 to 2."""
    return example_brier(probs, labels).mean()


def example_nll(probs: AnyArray, labels: AnyArray) -> AnyArray:
    xp, probs, labels = prepared(probs, labels)
    true = xp.take_along_axis(probs, labels[:, None], axis=-1)[:, 0]
    return -xp.log(xp.maximum(true, SMALLEST_PROBABILITY))


def example_brier(probs: AnyArray, labels: AnyArray) -> AnyArray:
    xp, probs, labels = prepared(probs, labels)
    return ((probs - (xp.arange(probs.shape[-1])[None] == labels[:, None])) ** 2).sum(axis=-1)


def deviation_from_calibration(probs: AnyArray, labels: AnyArray) -> AnyArray:
    """``E[(1{y = c} - p_c)² - p_c (1 - p_c)]``, summed over classes (Rahaman and Thiery 2021).

    It is 0 when calibrated, positive when over-confident and negative when under-confident.
    """
    _, probs, labels = prepared(probs, labels)
    return brier(probs, labels) - (probs * (1 - probs)).sum(axis=-1).mean()


class Decomposition(NamedTuple):
    members: AnyArray  # The members' mean deviation.
    diversity: AnyArray  # What averaging takes off it. Never negative.


def deviation_decomposition(member_probs: AnyArray, labels: AnyArray) -> Decomposition:
    """The deviation from calibration of the mean probabilities is ``members - diversity``."""
    member_probs = checked_probs(member_probs, "member_probs", ndim=3)
    labels = checked_labels(labels, member_probs, scores_name="member_probs")
    xp, mean = namespace(member_probs, labels), member_probs.mean(axis=0)
    deviations = [deviation_from_calibration(probs, labels) for probs in member_probs]
    # The mean of (p_i - p_j)² over all pairs is twice the variance.
    spreads = [2 * ((probs - mean) ** 2).sum(axis=-1).mean() for probs in member_probs]
    return Decomposition(xp.stack(deviations).mean(), xp.stack(spreads).mean())
