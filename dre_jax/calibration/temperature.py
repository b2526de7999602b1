"""Finding the temperature with the least negative log-likelihood."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from dre_jax.errors import DreWarning
from dre_jax.metrics.inputs import (
    SMALLEST_PROBABILITY,
    AnyArray,
    as_rows,
    checked_labels,
    checked_logits,
    namespace,
    refuse_probs,
)
from dre_jax.pooling import floored_exp, softmax

_RANGE = 100.0
_UNDERFLOW = -math.log(SMALLEST_PROBABILITY)  # Where probabilities from a file are floored.
_ZERO = _UNDERFLOW - 10  # A gap from which on a probability was 0.
# Pooling averages away each member's own noise, which its temperature had to allow for.
# docs/photos.md has the measurement.
_POOLING_GAIN = 0.06
_ABSURD = 20  # Times the usual gap between logits.


def prior_deviation(log_temperature: float) -> float:
    """Of the normal prior on log T, on that side of 0."""
    # Sharpening on little evidence is the risk; a memorising network may need T = 4.
    return 0.25 if log_temperature < 0 else 0.75


def fold_deviation(log_temperature: float) -> float:
    """Likewise for logits out of fold. It makes the prior Student's t(3), of scale 0.3.

    Photo sets have needed 0.3 to 2.7, so the tails are heavy on both sides.
    """
    return math.sqrt((3 * 0.3**2 + log_temperature**2) / 4)


def pool_temperature(logits: np.ndarray, labels: np.ndarray, members: int) -> float:
    """The T for the pool of so many members, from the logits of single ones out of fold."""
    of_member = most_probable_temperature(logits, labels, fold_deviation)
    fitted = math.log(of_member) - _POOLING_GAIN * (1 - 1 / members)

    def excess_doubt(log_temperature: float) -> float:
        """Over Jeffreys's estimate of the error rate from so many answers without an error."""
        confidence = softmax(logits / math.exp(log_temperature)).max(axis=-1)
        return float(1 - confidence.mean() - 0.5 / (len(labels) + 1))

    if excess_doubt(fitted) < 0:
        fitted = scipy.optimize.brentq(excess_doubt, fitted, _log_bounds(logits)[1])
    return math.exp(fitted)


def fit_temperature(logits: AnyArray, labels: AnyArray, *, where: AnyArray = None) -> Any:
    """The T for which ``softmax(logits / T)`` has the least negative log-likelihood.

    T is sought from 0.01 to 100, widened for logits on another scale. If the best lies at a
    bound, as when every prediction is right, the bound is returned with a `DreWarning`.

    Args:
        logits: Validation logits, shape (..., classes).
        labels: Their classes, shape (...).
        where: Which examples count. Under `jit`, T stays within 0.01 to 100, without a warning.

    >>> round(fit_temperature([[2.0, 0.0]] * 4, [0, 0, 0, 1]), 4)
    1.8205
    """
    logits, labels, counted = as_rows(logits, labels, where)
    logits = refuse_probs(checked_logits(logits))
    labels = checked_labels(labels, logits, scores_name="logits")
    if namespace(logits, labels) is np:
        return most_probable_temperature(floored(logits, tail_depth(logits, labels)), labels)
    gaps = logits - jnp.take_along_axis(logits, labels[:, None], axis=1)

    def bisect(step: Any, middle: Any) -> Any:
        slope = jnp.sum(jax.nn.softmax(gaps * jnp.exp(-middle)) * gaps, where=counted[:, None])
        return middle + jnp.where(slope > 0, 0.5, -0.5) * math.log(_RANGE) * 0.5**step

    return jnp.exp(jax.lax.fori_loop(0, 24, bisect, jnp.zeros(())))


def tail_depth(logits: np.ndarray, labels: np.ndarray) -> float | None:
    """How far below its top a logit may count, if a few mistakes lie absurdly deep.

    Naive Bayes, for one, can put the true class a million below, which alone would decide T.
    """
    gaps = logits.max(axis=-1) - logits[..., np.arange(len(labels)), labels]
    if gaps.max() < _ZERO:
        return None
    # A forest's probability of 0 is only a little less than the least that it does give.
    every = logits.max(axis=-1, keepdims=True) - logits
    deepest = float(every.max(where=every < _ZERO, initial=1))
    if gaps.max() <= _UNDERFLOW + 1e-3:
        return 1.5 * deepest if 2 * deepest < _ZERO else None
    mistakes = gaps[gaps > 0]
    usual = max(_median_margin(logits), float(np.median(mistakes)) * (len(mistakes) >= 10))
    return max(_UNDERFLOW, 2 * usual) if gaps.max() > _ABSURD * usual else None


def floored(logits: np.ndarray, depth: float | None) -> np.ndarray:
    if depth is None:
        return logits
    return namespace(logits).maximum(logits, logits.max(axis=-1, keepdims=True) - depth)


def most_probable_temperature(
    logits: np.ndarray, labels: np.ndarray, deviation: Callable[[float], float] | None = None
) -> float:
    """The T that minimises the summed NLL and a prior whose slope is log T / deviation(log T)²."""
    low, high = bounds = _log_bounds(logits)
    shifted = (logits - logits.max(axis=-1, keepdims=True)).astype(np.float32)
    true = shifted[np.arange(len(labels)), labels]

    # The slope in 1 / T. The NLL is convex in it, and the prior only moves the root towards 1.
    @functools.cache
    def slope(log_temperature: float) -> float:
        odds = floored_exp(shifted * math.exp(-log_temperature))
        expected = np.einsum("nc,nc->n", odds, shifted) / np.einsum("nc->n", odds)
        width = deviation(log_temperature) if deviation else math.inf
        prior = log_temperature * math.exp(log_temperature) / width**2
        return float((expected - true).sum(dtype=np.float64)) - prior

    if not shifted.any():
        return 1.0
    if slope(low) <= 0:
        return _at_bound(low, bounds)
    if slope(high) >= 0:
        return _at_bound(high, bounds)
    return math.exp(scipy.optimize.brentq(slope, low, high, xtol=1e-6))


def minimise_over_temperature(loss: Callable[[float], float], logits: np.ndarray) -> float:
    """The best temperature for a loss that need not be convex, within the logits' bounds."""
    bounds = _log_bounds(logits)
    at = functools.cache(lambda log_temperature: loss(math.exp(log_temperature)))
    # A pooled loss is flat towards both ends, which misleads a search that starts blind.
    grid = np.linspace(*bounds, 9).tolist()
    best = min(range(len(grid)), key=lambda index: at(grid[index]))
    around = (grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)])
    refined = scipy.optimize.minimize_scalar(
        at, bounds=around, method="bounded", options={"xatol": 1e-4}
    )
    if grid[best] in bounds and at(grid[best]) <= refined.fun:
        return _at_bound(grid[best], bounds)
    return math.exp(refined.x)


def _median_margin(logits: np.ndarray) -> float:
    top_two = np.partition(logits, max(0, logits.shape[-1] - 2), axis=-1)[..., -2:]
    return float(np.median(np.ptp(top_two, axis=-1))) or 1.0


def _log_bounds(logits: np.ndarray) -> tuple[float, float]:
    margin = _median_margin(logits)
    return math.log(min(1, margin) / _RANGE), math.log(max(1, margin) * _RANGE)


def _at_bound(log_temperature: float, bounds: tuple[float, float]) -> float:
    temperature = math.exp(log_temperature)
    side, cause = (
        ("lower", "the validation examples hold too few mistakes")
        if log_temperature == bounds[0]
        else ("upper", "the predictions are no better than chance on the validation examples")
    )
    message = f"The temperature hit its {side} bound, {temperature:.3g}: {cause}."
    warnings.warn(message, DreWarning, stacklevel=3)
    return temperature
