"""How much of a figure is sampling noise. These take concrete arrays only."""

from typing import NamedTuple

import numpy as np
import scipy

from dre_jax.arrays import to_numpy
from dre_jax.errors import UserError
from dre_jax.metrics.inputs import AnyArray, as_array, as_rows, checked_probs, prepared, top_label
from dre_jax.metrics.scores import Binning, bin_index, example_brier, example_nll

_DRAWS = 200
_Z_95 = 1.959964
_MISSING = {"nan", "None", "<NA>"}


def bootstrap_intervals(
    probs: AnyArray,
    labels: AnyArray,
    *,
    bins: int = 15,
    resamples: int = 500,
    seed: int = 0,
    groups: AnyArray = None,
    where: AnyArray = None,
) -> dict[str, tuple[float, float]]:
    """95% intervals of accuracy, ece, nll, brier and confidence_gap, by resampling examples.

    Resampling adds noise to the bins and so inflates the ECE; its interval is shifted back by
    that inflation. The accuracy's interval is Wilson's. With ``groups``, such as each example's
    subject, whole groups are resampled, and a group's examples count as one.
    """
    groups = counted_groups(groups, labels, where)
    _, probs, labels, _ = prepared(probs, labels, where)
    confidence, correct, _ = top_label(probs, labels)
    gaps = confidence - correct
    index = bin_index(confidence, bins, "equal_width")
    means = {
        "accuracy": correct,
        "nll": example_nll(probs, labels),
        "brier": example_brier(probs, labels),
        "confidence_gap": gaps,
    }
    columns = np.stack(list(means.values())).astype(float)
    count = len(gaps)

    def measure(repeats: np.ndarray) -> np.ndarray:
        error = abs(np.bincount(index, repeats * gaps)).sum()
        return np.append(np.einsum("fn,n->f", columns, repeats), error) / repeats.sum()

    random = np.random.default_rng(seed)
    unit = numbered_groups(groups, count)
    units = unit.max() + 1
    draws = (random.integers(units, size=units) for _ in range(resamples))
    samples = np.stack([measure(np.bincount(draw, minlength=units)[unit] * 1.0) for draw in draws])
    inflation = samples[:, -1].mean() - measure(np.ones(count))[-1]
    samples[:, -1] = np.maximum(samples[:, -1] - inflation, 0)
    low, high = np.quantile(samples, [0.025, 0.975], axis=0).tolist()
    # Resampling gives a point where all are right.
    low[0], high[0] = map(float, wilson_interval(correct.mean(), np.array(independent_count(unit))))
    return dict(zip([*means, "ece"], zip(low, high, strict=True), strict=True))


def counted_groups(groups: AnyArray, labels: AnyArray, where: AnyArray) -> AnyArray:
    """Those of the examples that count, along one axis."""
    if groups is None or np.shape(groups) != np.shape(labels):
        return groups
    return as_rows(to_numpy(groups)[..., None], labels, where)[0][:, 0]


def numbered_groups(groups: AnyArray, count: int) -> np.ndarray:
    """From 0. Without any, each of so many examples is its own."""
    if groups is None:
        return np.arange(count)
    groups = to_numpy(groups)
    if groups.shape != (count,):
        raise UserError(f"groups needs one value for each of the {count:,} examples.")
    if groups.dtype.kind in "fO" and not _MISSING.isdisjoint(map(str, groups)):
        raise UserError("groups has missing values. Give each such example a group of its own.")
    return np.unique(groups, return_inverse=True)[1]


def independent_count(groups: np.ndarray) -> int:
    """How many independent examples would tell as much, if a group's examples were all alike."""
    sizes = np.unique(groups, return_counts=True)[1]
    return round(sizes.sum() ** 2 / np.square(sizes).sum())


def ece_if_calibrated(
    probs: AnyArray,
    *,
    bins: int = 15,
    binning: Binning = "equal_width",
    seed: int = 0,
    groups: AnyArray = None,
    where: AnyArray = None,
) -> float:
    """The ECE that a perfectly calibrated model with these confidences would show on average.

    A finite sample never shows 0. An ECE near this value is no evidence of miscalibration.
    With ``groups``, such as each example's subject, a group's examples share their luck.
    """
    labels = np.zeros(as_array(probs, "probs").shape[:-1])
    groups = counted_groups(groups, labels, where)
    probs = prepared(probs, labels, where)[1]
    return float(calibrated_eces(probs, bins, binning, seed, groups).mean())


def calibrated_eces(
    probs: AnyArray, bins: int, binning: Binning, seed: int = 0, groups: AnyArray = None
) -> np.ndarray:
    """ECEs of draws in which each prediction is right with exactly its confidence."""
    confidence = checked_probs(probs).max(axis=-1)
    units = _luck(groups, len(confidence))
    return _simulate(confidence, bin_index(confidence, bins, binning), units, _DRAWS, seed)


def classwise_ece_if_calibrated(probs: AnyArray, bins: int, groups: AnyArray = None) -> float:
    probs = checked_probs(probs)
    classes = probs.shape[-1]
    index = bin_index(probs, bins, "equal_width") + bins * np.arange(classes)
    units = _luck(groups, len(probs))
    cells = None if units is None else np.ravel(classes * units[:, None] + np.arange(classes)[None])
    draws = max(2, _DRAWS // classes)
    return float(_simulate(probs.ravel(), index.ravel(), cells, draws, 0).mean())


def wilson_interval(share: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% interval of a share seen in ``count`` examples. It is not a point at 0 or 1."""
    pull = _Z_95**2 / count
    centre = (share + pull / 2) / (1 + pull)
    half = np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return np.minimum(centre - half, share), np.maximum(centre + half, share)


def _luck(groups: AnyArray, count: int) -> np.ndarray | None:
    """Which examples share a draw. None if none do."""
    units = numbered_groups(groups, count)
    return units if units.max() + 1 < count else None


def _simulate(
    chances: np.ndarray, index: np.ndarray, units: np.ndarray | None, draws: int, seed: int
) -> np.ndarray:
    random = np.random.default_rng(seed)
    shared = slice(None) if units is None else units
    outcomes = (random.random(len(chances))[shared] < chances for _ in range(draws))
    return np.array([abs(np.bincount(index, chances - o)).sum() for o in outcomes]) / len(chances)


class Change(NamedTuple):
    mean: float
    low: float  # With `high`, its 95% interval.
    high: float
    p_value: float


def paired_change(before: np.ndarray, after: np.ndarray, groups: np.ndarray | None) -> Change:
    """Of booleans that say which are right. The test is McNemar's exact one, over the groups."""
    units = numbered_groups(groups, len(before))
    changes = 1.0 * after - before
    sums = np.bincount(units, changes)
    sizes = np.bincount(units)
    # Half a group more that was mended, and half a one that broke (Agresti and Min 2005).
    variance = np.square(sums - sizes * changes.mean()).sum() + np.square(sizes).mean()
    reach = 1.96 * np.sqrt(variance) / len(changes)
    gained = int(np.sum(sums > 0))
    changed = int(np.sum(sums != 0))
    p_value = scipy.stats.binomtest(gained, changed).pvalue if changed else 1.0
    return Change(
        changes.mean(), max(changes.mean() - reach, -1), min(changes.mean() + reach, 1), p_value
    )
