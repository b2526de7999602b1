"""Scores of probabilities: accuracy, proper scores, calibration, selective risk, diversity."""

import itertools
import numbers
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from dre_jax.errors import UserError, unknown_name
from dre_jax.metrics.inputs import (
    SMALLEST_PROBABILITY,
    AnyArray,
    any_probs,
    as_array,
    as_rows,
    checked_labels,
    checked_probs,
    namespace,
    prepared,
    top_label,
)

Binning = Literal["equal_width", "equal_mass"]


def accuracy(probs: AnyArray, labels: AnyArray, *, where: AnyArray = None) -> AnyArray:
    """The share of examples whose most probable class is right.

    >>> float(accuracy([[0.9, 0.1], [0.6, 0.4]], [0, 1]))
    0.5
    """
    _, correct, counted = top_label(probs, labels, where)
    return correct.mean(where=counted)


def top_k_accuracy(
    probs: AnyArray, labels: AnyArray, *, k: int = 5, where: AnyArray = None
) -> AnyArray:
    """The share of examples whose class is among the ``k`` most probable. Ties go to the first."""
    xp, probs, labels, counted = prepared(probs, labels, where)
    true = xp.take_along_axis(probs, labels[:, None], axis=-1)
    earlier = xp.arange(probs.shape[-1])[None] < labels[:, None]
    return (((probs > true) | ((probs == true) & earlier)).sum(axis=-1) < k).mean(where=counted)


def nll(probs: AnyArray, labels: AnyArray, *, where: AnyArray = None) -> AnyArray:
    """The mean of ``-log p[label]``. A probability of 0 counts as 1.2e-38, which costs 87.3."""
    _, probs, labels, counted = prepared(probs, labels, where)
    return example_nll(probs, labels).mean(where=counted)


def brier(probs: AnyArray, labels: AnyArray, *, where: AnyArray = None) -> AnyArray:
    """The mean squared distance to the one-hot label, summed over classes: from 0 to 2."""
    _, probs, labels, counted = prepared(probs, labels, where)
    return example_brier(probs, labels).mean(where=counted)


def example_nll(probs: AnyArray, labels: AnyArray) -> AnyArray:
    xp = namespace(probs)
    true = xp.take_along_axis(probs, labels[:, None], axis=-1)[:, 0]
    return -xp.log(xp.maximum(true, SMALLEST_PROBABILITY))


def example_brier(probs: AnyArray, labels: AnyArray) -> AnyArray:
    return ((probs - (np.arange(probs.shape[-1])[None] == labels[:, None])) ** 2).sum(axis=-1)


def deviation_from_calibration(
    probs: AnyArray, labels: AnyArray, *, where: AnyArray = None
) -> AnyArray:
    """``E[(1{y = c} - p_c)² - p_c (1 - p_c)]``, summed over classes (Rahaman and Thiery 2021).

    It is 0 when calibrated, positive when over-confident and negative when under-confident.
    """
    _, probs, labels, counted = prepared(probs, labels, where)
    return (example_brier(probs, labels) - (probs * (1 - probs)).sum(axis=-1)).mean(where=counted)


class Decomposition(NamedTuple):
    members: AnyArray  # The members' mean deviation.
    diversity: AnyArray  # What averaging takes off it. Never negative.


def deviation_decomposition(
    member_probs: AnyArray, labels: AnyArray, *, where: AnyArray = None
) -> Decomposition:
    """The deviation from calibration of the mean probabilities is ``members - diversity``."""
    member_probs, labels, counted = as_rows(member_probs, labels, where, members=1)
    member_probs = checked_probs(member_probs, "member_probs", ndim=3)
    labels = checked_labels(labels, member_probs, scores_name="member_probs")
    xp = namespace(member_probs, labels)
    mean = member_probs.mean(axis=0)
    deviations = [
        deviation_from_calibration(probs, labels, where=counted) for probs in member_probs
    ]
    # The mean of (p_i - p_j)² over all pairs is twice the variance.
    spreads = [2 * ((probs - mean) ** 2).sum(axis=-1).mean(where=counted) for probs in member_probs]
    return Decomposition(xp.stack(deviations).mean(), xp.stack(spreads).mean())


class RiskCoverage(NamedTuple):
    """Answering at ``confidence >= threshold`` covers this share of examples at this error rate."""

    threshold: AnyArray
    coverage: AnyArray
    risk: AnyArray


def risk_coverage(probs: AnyArray, labels: AnyArray, *, where: AnyArray = None) -> RiskCoverage:
    """The curve, with a point for each example from the most confident down.

    No threshold can part equal confidences, so they share one point.
    """
    confidence, correct, counted = top_label(probs, labels, where)
    xp = namespace(confidence, correct)
    confidence = xp.where(counted, confidence, -1)  # Under jit, those rows repeat the last point.
    order = xp.argsort(-confidence)
    threshold = confidence[order]
    answered = xp.minimum(xp.searchsorted(-threshold, -threshold, side="right"), counted.sum())
    errors = xp.cumsum(~correct[order])[answered - 1]
    return RiskCoverage(threshold, answered / counted.sum(), errors / answered)


def aurc(probs: AnyArray, labels: AnyArray, *, where: AnyArray = None) -> AnyArray:
    """The area under the risk-coverage curve. Lower is better."""
    curve = risk_coverage(probs, labels, where=where)
    return curve.risk.mean(where=curve.threshold >= 0)


def entropy(probs: AnyArray) -> AnyArray:
    """Each example's entropy in nats."""
    probs = any_probs(probs)
    xp = namespace(probs)
    return -(probs * xp.log(xp.maximum(probs, SMALLEST_PROBABILITY))).sum(axis=-1)


class Uncertainty(NamedTuple):
    """In nats, each with a value an example."""

    total: AnyArray  # The entropy of the members' mean.
    aleatoric: AnyArray  # The members' mean entropy: what is unclear in the example itself.
    epistemic: AnyArray  # The rest: how far the members differ.


def uncertainty(member_probs: AnyArray) -> Uncertainty:
    """The total uncertainty and its two parts.

    >>> [round(float(each[0]), 3) for each in uncertainty([[[1.0, 0.0]], [[0.0, 1.0]]])]
    [0.693, 0.0, 0.693]
    """
    member_probs = any_probs(member_probs, "member_probs", 3)
    total = entropy(member_probs.mean(axis=0))
    aleatoric = sum(entropy(probs) for probs in member_probs) / len(member_probs)
    return Uncertainty(total, aleatoric, namespace(total).maximum(total - aleatoric, 0))


def mutual_information(member_probs: AnyArray) -> AnyArray:
    """Each example's epistemic `uncertainty`."""
    return uncertainty(member_probs).epistemic


def disagreement(member_probs: AnyArray, *, where: AnyArray = None) -> AnyArray:
    """The share of examples on which two members' labels differ, averaged over pairs.

    It is NaN for a single member.
    """
    return example_disagreement(member_probs).mean(where=True if where is None else where)


def example_disagreement(member_probs: AnyArray) -> AnyArray:
    """For each example, the share of member pairs whose labels differ."""
    votes = any_probs(member_probs, "member_probs", 3).argmax(axis=-1)
    differing = sum((votes != member[None]).sum(axis=0) for member in votes)
    return differing / (len(votes) * (len(votes) - 1) or np.nan)


def mask_overlap(masks: Any) -> AnyArray:
    """The weights that two members both keep over those that either keeps, averaged over pairs.

    ``masks`` is non-zero where a weight is kept. It has an array or a pytree for each member, or is
    a pytree with a leading member axis, as `Algorithm.masks` gives. It is NaN for one member.
    """
    members = [_leaves(each) for each in masks] if isinstance(masks, list | tuple) else []
    if len({tuple(leaf.shape for leaf in member) for member in members}) != 1:
        members = list(map(list, zip(*_leaves(masks), strict=True)))
    xp = namespace(*itertools.chain(*members))
    kept = [xp.concatenate([leaf.ravel() != 0 for leaf in member]) for member in members]
    ratios = [(a & b).sum() / (a | b).sum() for a, b in itertools.combinations(kept, 2)]
    return xp.stack(ratios).mean() if ratios else np.nan


def _leaves(tree: Any) -> list[AnyArray]:
    def is_array(node: Any) -> bool:  # As nested lists.
        return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))

    return [as_array(leaf, "masks") for leaf in jax.tree.leaves(tree, is_array)]


class Reliability(NamedTuple):
    """One value a bin. An empty bin has 0 in all three."""

    count: AnyArray  # type: ignore[assignment]
    confidence: AnyArray
    accuracy: AnyArray


def ece(
    probs: AnyArray,
    labels: AnyArray,
    *,
    bins: int = 15,
    binning: Binning = "equal_width",
    where: AnyArray = None,
) -> AnyArray:
    """The expected calibration error: the mean over examples of their bin's gap.

    A bin's gap is ``|mean confidence - accuracy|``. Equal-width bins are ``(a, b]``. Equal-mass
    bins never part equal confidences, so the order of the rows does not matter.

    >>> round(float(ece([[0.95, 0.05], [1.0, 0.0]], [0, 1], bins=10)), 3)
    0.475
    """
    return _mean_gap(reliability(probs, labels, bins=bins, binning=binning, where=where))


def max_calibration_error(
    probs: AnyArray,
    labels: AnyArray,
    *,
    bins: int = 15,
    binning: Binning = "equal_width",
    where: AnyArray = None,
) -> AnyArray:
    """The largest gap of any bin, however few examples it has."""
    table = reliability(probs, labels, bins=bins, binning=binning, where=where)
    return abs(table.confidence - table.accuracy).max()


def classwise_ece(
    probs: AnyArray, labels: AnyArray, *, bins: int = 15, where: AnyArray = None
) -> AnyArray:
    """The ECE of each class's probability against that class's frequency, averaged over classes."""
    xp, probs, labels, counted = prepared(probs, labels, where)
    classes = xp.arange(probs.shape[-1])[None]
    index = bin_index(probs, bins, "equal_width") + bins * classes
    hits = classes == labels[:, None]
    columns = (index.ravel(), probs.ravel(), hits.ravel(), counted.repeat(classes.size))
    return _mean_gap(_table(*columns, bins * classes.size))


def confidence_gap(probs: AnyArray, labels: AnyArray, *, where: AnyArray = None) -> AnyArray:
    """Mean confidence minus accuracy: positive is over-confident, negative under-confident."""
    confidence, correct, counted = top_label(probs, labels, where)
    return confidence.mean(where=counted) - correct.mean(where=counted)


def reliability(
    probs: AnyArray,
    labels: AnyArray,
    *,
    bins: int = 15,
    binning: Binning = "equal_width",
    where: AnyArray = None,
) -> Reliability:
    """Each bin's number of examples, mean confidence and accuracy."""
    confidence, correct, counted = top_label(probs, labels, where)
    index = bin_index(namespace(confidence).where(counted, confidence, 2), bins, binning)
    return _table(index, confidence, correct, counted, bins)


def bin_index(confidence: AnyArray, bins: int, binning: Binning) -> AnyArray:
    """A confidence of 2 marks a row that does not count."""
    if not isinstance(bins, numbers.Integral) or bins < 1:
        raise UserError(f"bins must be a whole number, 1 or more; got {bins!r}.")
    xp = namespace(confidence)
    if binning == "equal_width":
        edges = (np.arange(1, bins) / bins).astype(confidence.dtype)
    elif binning == "equal_mass":
        last_of_bin = -(-np.arange(1, bins) * (confidence < 2).sum() // bins) - 1
        edges = xp.sort(confidence)[last_of_bin]
    else:
        raise unknown_name("binning", binning, ("equal_width", "equal_mass"))
    return xp.searchsorted(edges, confidence, side="left") if bins > 1 else 0 * (confidence > 0)


def _table(
    index: AnyArray, confidence: AnyArray, correct: AnyArray, counted: AnyArray, bins: int
) -> Reliability:
    xp = namespace(index, confidence, correct)
    index = index if xp is np else xp.where(counted, index, bins)  # JAX drops that bin.
    length = {"minlength" if xp is np else "length": bins}
    count = xp.bincount(index, **length)
    means = (
        xp.bincount(index, values.astype(confidence.dtype), **length) / xp.maximum(count, 1)
        for values in (confidence, correct)
    )
    return Reliability(count, *means)


def _mean_gap(table: Reliability) -> AnyArray:
    return (table.count * abs(table.confidence - table.accuracy)).sum() / table.count.sum()
