"""Split-conformal intervals for regression, from the members' predictions."""

import math
from dataclasses import dataclass

import numpy as np

from dre_jax.calibration.conformal import conformal_limit
from dre_jax.calibration.stage import Settings
from dre_jax.errors import UserError
from dre_jax.files import PathLike, read_versioned, write_versioned
from dre_jax.metrics.inputs import AnyArray, as_array

FORMAT_VERSION = 1
# How much of an interval's mean width may follow the members' spread.
_SPREAD_SHARES = (0.0, 0.25, 0.5, 0.75, 0.9, 0.99)
# With fewer examples, choosing among those is noise, and halving them costs more than it gains.
_FEWEST_TO_ADAPT = 100


@dataclass(frozen=True)
class ConformalIntervals:
    """Intervals that hold the true value for at least ``coverage`` of new examples.

    An interval is the members' mean ± ``limit * (1 + spread_weight * spread)``, where the spread
    is the members' standard deviation.
    """

    coverage: float
    members: int
    limit: float
    spread_weight: float

    def predict_intervals(self, predictions: AnyArray) -> tuple[np.ndarray, np.ndarray]:
        """``(low, high)``, each of shape (examples,), for predictions (members, examples)."""
        predictions = _checked(predictions, "predictions", ndim=2)
        if len(predictions) != self.members:
            raise UserError(
                f"These intervals were fitted for {self.members} members, but predictions has the "
                f"shape {predictions.shape}. It must be (members, examples)."
            )
        mean = predictions.mean(axis=0)
        spread = predictions.std(axis=0)
        half_width = self.limit * (1 + self.spread_weight * spread)
        return mean - half_width, mean + half_width

    def save(self, path: PathLike) -> None:
        """Write a JSON file for `load_intervals`."""
        write_versioned(path, self, FORMAT_VERSION)


def fit_intervals(
    predictions: AnyArray, targets: AnyArray, coverage: float = 0.9, *, seed: int = 0
) -> ConformalIntervals:
    """Fit intervals on examples that no member was trained on.

    A random half of the examples chooses how far the width follows the members' spread, and the
    other half sets the limit (Lei et al. 2018). Below 100 examples, all intervals have one width.
    With too few to promise ``coverage``, they are infinite.

    Args:
        predictions: Shape (members, examples).
        targets: The true values, shape (examples,).
        coverage: The share of new examples whose interval must hold their value.
        seed: Picks the halves.

    >>> intervals = fit_intervals([[0.0] * 9], range(1, 10), coverage=0.8)
    >>> [end.tolist() for end in intervals.predict_intervals([[100.0]])]
    [[92.0], [108.0]]
    """
    Settings.of(coverage=coverage)  # For its errors.
    predictions = _checked(predictions, "predictions", ndim=2)
    targets = _checked(targets, "targets", ndim=1)
    if predictions.shape[1] != len(targets):
        raise UserError(
            f"predictions has the shape {predictions.shape}, but there are {len(targets):,} "
            "targets. It must be (members, examples)."
        )
    errors = abs(targets - predictions.mean(axis=0))
    spread = predictions.std(axis=0)
    weight = 0.0
    if len(targets) >= _FEWEST_TO_ADAPT and len(predictions) > 1:
        fitting, held = np.array_split(np.random.default_rng(seed).permutation(len(targets)), 2)
        weight = _narrowest_weight(errors[fitting], spread[fitting], coverage)
        errors = errors[held]
        spread = spread[held]
    limit = conformal_limit(errors / (1 + weight * spread), coverage)
    return ConformalIntervals(float(coverage), len(predictions), limit, weight)


def load_intervals(path: PathLike) -> ConformalIntervals:
    """Read what `ConformalIntervals.save` wrote."""
    return read_versioned(path, ConformalIntervals, FORMAT_VERSION)


def _narrowest_weight(errors: np.ndarray, spread: np.ndarray, coverage: float) -> float:
    def mean_width(weight: float) -> float:
        scales = 1 + weight * spread
        return float(np.quantile(errors / scales, coverage) * scales.mean())

    usual = float(spread.mean()) or math.inf
    return min((share / (1 - share) / usual for share in _SPREAD_SHARES), key=mean_width)


def _checked(values: AnyArray, name: str, ndim: int) -> np.ndarray:
    """Finite numbers. A last axis of one output, as a dense layer leaves it, is dropped."""
    given = as_array(values, name)
    try:
        array = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        raise UserError(f"{name} must hold numbers.") from None
    array = array[..., 0] if array.shape[ndim:] == (1,) else array
    if array.ndim != ndim or not array.size:
        axes = "(members, examples)" if ndim == 2 else "(examples,)"
        raise UserError(f"{name} must have the shape {axes}; got {given.shape}.")
    if not np.isfinite(array).all():
        raise UserError(f"{name} has NaN or an infinite value.")
    return array
