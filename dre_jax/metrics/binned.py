"""Calibration errors, which compare confidence with accuracy bin by bin."""

import numbers
from typing import Literal, NamedTuple

import numpy as np

from dre_jax.errors import UserError, unknown_name
from dre_jax.metrics.inputs import AnyArray, namespace, prepared, top_label

Binning = Literal["equal_width", "equal_mass"]


class Reliability(NamedTuple):
    """One value a bin. An empty bin has 0 in all three."""

    count: AnyArray  # type: ignore[assignment]
    confidence: AnyArray
    accuracy: AnyArray


def ece(
    probs: AnyArray, labels: AnyArray, *, bins: int = 15, binning: Binning = "equal_width"
) -> AnyArray:
    """The expected calibration error: the mean over examples of their bin's gap.

    A bin's gap is ``|mean confidence - accuracy|``. Equal-width bins are ``(a, b]``. Equal-mass
    bins never part equal confidences, so the order of the rows does not matter.

    >>> round(float(ece([[0.95, 0.05], [1.0, 0.0]], [0, 1], bins=10)), 3)
    0.475
    """
    return _mean_gap(reliability(probs, labels, bins=bins, binning=binning))


def max_calibration_error(
    probs: AnyArray, labels: AnyArray, *, bins: int = 15, binning: Binning = "equal_width"
) -> AnyArray:
    """The largest gap of any bin, however few examples it has."""
    table = reliability(probs, labels, bins=bins, binning=binning)
    return abs(table.confidence - table.accuracy).max()


def classwise_ece(probs: AnyArray, labels: AnyArray, *, bins: int = 15) -> AnyArray:
    """The ECE of each class's probability against that class's frequency, averaged over classes."""
    xp, probs, labels = prepared(probs, labels)
    classes = xp.arange(probs.shape[-1])[None]
    index = bin_index(probs, bins, "equal_width") + bins * classes
    hits = classes == labels[:, None]
    return _mean_gap(_table(index.ravel(), probs.ravel(), hits.ravel(), bins * classes.size))


def confidence_gap(probs: AnyArray, labels: AnyArray) -> AnyArray:
    """Mean confidence minus accuracy: positive is over-confident, negative under-confident."""
    confidence, correct = top_label(probs, labels)
    return confidence.mean() - correct.mean()


def reliability(
    probs: AnyArray, labels: AnyArray, *, bins: int = 15, binning: Binning = "equal_width"
) -> Reliability:
    """Each bin's number of examples, mean confidence and accuracy."""
    confidence, correct = top_label(probs, labels)
    return _table(bin_index(confidence, bins, binning), confidence, correct, bins)


def bin_index(confidence: AnyArray, bins: int, binning: Binning) -> AnyArray:
    if not isinstance(bins, numbers.Integral) or bins < 1:
        raise UserError(f"bins must be a whole number, 1 or more; got {bins!r}.")
    xp = namespace(confidence)
    if binning == "equal_width":
        edges = (np.arange(1, bins) / bins).astype(confidence.dtype)
    elif binning == "equal_mass":
        last_of_bin = -(-np.arange(1, bins) * len(confidence) // bins) - 1
        edges = xp.sort(confidence)[last_of_bin]
    else:
        raise unknown_name("binning", binning, ("equal_width", "equal_mass"))
    return xp.searchsorted(edges, confidence, side="left") if bins > 1 else 0 * (confidence > 0)


def _table(index: AnyArray, confidence: AnyArray, correct: AnyArray, bins: int) -> Reliability:
    xp = namespace(index, confidence, correct)
    length = {"minlength" if xp is np else "length": bins}
    count = xp.bincount(index, **length)
    means = (
        xp.bincount(index, values.astype(confidence.dtype), **length) / xp.maximum(count, 1)
        for values in (confidence, correct)
    )
    return Reliability(count, *means)


def _mean_gap(table: Reliability) -> AnyArray:
    return (table.count * abs(table.confidence - table.accuracy)).sum() / table.count.sum()
