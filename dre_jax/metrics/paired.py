"""Whether one model is more accurate than another on the same examples."""

from typing import NamedTuple

import numpy as np
import scipy

from dre_jax.metrics.sampling import numbered_groups


class Change(NamedTuple):
    mean: float
    low: float  # With `high`, its 95% interval.
    high: float
    p_value: float


def paired_change(before: np.ndarray, after: np.ndarray, groups: np.ndarray | None) -> Change:
    """Of booleans that say which are right. The test is McNemar's exact one, over the groups."""
    units, changes = numbered_groups(groups, len(before)), 1.0 * after - before
    sums, sizes = np.bincount(units, changes), np.bincount(units)
    # Half a group more that was mended, and half a one that broke (Agresti and Min 2005).
    variance = np.square(sums - sizes * changes.mean()).sum() + np.square(sizes).mean()
    reach = 1.96 * np.sqrt(variance) / len(changes)
    gained, changed = int(np.sum(sums > 0)), int(np.sum(sums != 0))
    p_value = scipy.stats.binomtest(gained, changed).pvalue if changed else 1.0
    return Change(
        changes.mean(), max(changes.mean() - reach, -1), min(changes.mean() + reach, 1), p_value
    )
