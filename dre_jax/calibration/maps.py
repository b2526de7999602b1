"""Calibrators, as maps from logits to log-probabilities. Most are from Zhang et al. 2020.

With a share ε of labels moved to another class at random, a label's probability is
(1 - ε) p + ε (1 - p) / (classes - 1). Errors that favour one class look like a less certain model,
and are not seen.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import scipy

from dre_jax.calibration.temperature import most_probable_temperature, prior_deviation
from dre_jax.metrics.inputs import namespace
from dre_jax.pooling import log_add, log_softmax, softmax

# Keeps the order of classes that an isotonic map sends to one value, and every probability above 0.
_TIE_BREAK = 1e-9
_TINY = 1e-300
# Clean labels and a model that is sometimes sure and wrong give shares up to about this.
_NEGLIGIBLE = 0.03
_EVIDENCE = 2.7  # In log-likelihood: a one-sided test at 1%.
# Without a prior, certainty everywhere and a share equal to the error rate fit few examples well.
_LOG_TEMPERATURE_DEVIATION = 1.0
_LOG_TEMPERATURES = (-2.5, 0.5)


class Map(NamedTuple):
    """A fitted map, as plain numbers. The default changes nothing."""

    temperature: float = 1.0
    # ETS: the weights of the scaled, the unscaled and the uniform prediction.
    mixture: list[float] | None = None
    # IROvA: for each class, the x and the y of the knots of its isotonic function.
    knots: list[list[list[float]]] | None = None

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        log_probs = log_softmax(logits / self.temperature)
        if self.mixture is not None:
            scaled, unscaled, uniform = _log(np.array(self.mixture)).tolist()
            mixed = log_add(scaled + log_probs, unscaled + log_softmax(logits))
            return log_softmax(log_add(mixed, uniform - math.log(logits.shape[-1])))
        if self.knots is not None:
            mapped = _interpolated(namespace(logits).exp(log_probs), self.knots)
            return log_softmax(log_add(_log(mapped), math.log(_TIE_BREAK) + log_probs))
        return log_probs


def _interpolated(probs: np.ndarray, knots: list[list[list[float]]]) -> np.ndarray:
    """Each class's piecewise linear function."""
    xp = namespace(probs)
    if xp is np:
        return np.stack(
            [np.interp(p, x, y) for p, (x, y) in zip(probs.T, knots, strict=True)], axis=-1
        )
    # ONNX cannot search, so there it is a sum of clipped ramps.
    longest = max(2, *(len(x) for x, _ in knots))
    x, y = np.stack([np.pad(xy, ((0, 0), (0, longest - len(xy[0]))), "edge") for xy in knots], 1)
    ramps = (probs[..., None] - x[None, :, :-1]) / np.maximum(np.diff(x), _TINY)[None]
    return (xp.clip(ramps, 0, 1) * np.diff(y)[None]).sum(axis=-1) + y[None, :, 0]


def _fit_ts(logits: np.ndarray, labels: np.ndarray) -> Map:
    return Map(most_probable_temperature(logits, labels))


def _fit_shrunk_ts(logits: np.ndarray, labels: np.ndarray) -> Map:
    return Map(most_probable_temperature(logits, labels, prior_deviation))


def _fit_ets(logits: np.ndarray, labels: np.ndarray) -> Map:
    temperature = most_probable_temperature(logits, labels)
    parts = (logits / temperature, logits, np.zeros_like(logits))
    chances = np.stack([softmax(part)[np.arange(len(labels)), labels] for part in parts], axis=-1)

    def loss(weights: np.ndarray) -> float:
        return float(-np.log(np.maximum(chances @ weights, 1e-30)).mean())

    weights = scipy.optimize.minimize(
        loss,
        np.full(3, 1 / 3),
        method="SLSQP",
        bounds=[(0, 1)] * 3,
        constraints=scipy.optimize.LinearConstraint(np.ones(3), 1, 1),
        tol=1e-10,
    ).x.clip(0)
    return Map(temperature, mixture=min(weights / weights.sum(), np.eye(3)[0], key=loss).tolist())


def _fit_irova(logits: np.ndarray, labels: np.ndarray, temperature: float = 1.0) -> Map:
    columns = enumerate(softmax(logits.astype(np.float64) / temperature).T)
    return Map(temperature, knots=[_knots(probs, labels == label) for label, probs in columns])


def _knots(probs: np.ndarray, hits: np.ndarray) -> list[list[float]]:
    """The x and y of both ends of each level of the isotonic regression."""
    x, index, counts = np.unique(probs, return_inverse=True, return_counts=True)
    y = scipy.optimize.isotonic_regression(np.bincount(index, hits) / counts, weights=counts).x
    is_step = np.diff(y, prepend=-1, append=2) != 0
    is_end = is_step[:-1] | is_step[1:]
    return [x[is_end].tolist(), y[is_end].tolist()]


def _fit_irova_ts(logits: np.ndarray, labels: np.ndarray) -> Map:
    return _fit_irova(logits, labels, most_probable_temperature(logits, labels))


def _log(values: np.ndarray) -> np.ndarray:
    xp = namespace(values)
    return xp.log(xp.maximum(values, _TINY))


MAPS: Mapping[str, Callable[[np.ndarray, np.ndarray], Map]] = {
    "ts": _fit_ts,
    "shrunk_ts": _fit_shrunk_ts,
    "ets": _fit_ets,
    "irova": _fit_irova,
    "irova_ts": _fit_irova_ts,
}


class WrongLabels(NamedTuple):
    share: float
    temperature: float

    def as_map(self, classes: int, is_discounted: bool) -> Map:
        """To the probabilities of the true class, or of the label as it would be given."""
        uniform = self.share * classes / (classes - 1)
        return Map(self.temperature, None if is_discounted else [1 - uniform, 0.0, uniform])


def fit_wrong_labels(
    log_probs: np.ndarray, labels: np.ndarray, are_expected: bool
) -> WrongLabels | None:
    """For predictions that have their best plain temperature.

    None if the share is negligible or, unless wrong labels ``are_expected``, if it may well be.
    """
    classes = log_probs.shape[1]
    rows = np.arange(len(labels))

    @functools.cache
    def given(log_temperature: float) -> np.ndarray:
        return softmax(log_probs * math.exp(-log_temperature))[rows, labels]

    def loss(log_temperature: float, share: float) -> float:
        p = given(log_temperature)
        likelihood = np.log((1 - share) * p + share * (1 - p) / (classes - 1)).sum()
        return (log_temperature / _LOG_TEMPERATURE_DEVIATION) ** 2 / 2 - likelihood

    def best_share(log_temperature: float) -> "scipy.optimize.OptimizeResult":
        shares = (1e-6, 0.9 * (1 - 1 / classes))  # At 1 - 1 / classes a label says nothing.
        return scipy.optimize.minimize_scalar(
            functools.partial(loss, log_temperature), bounds=shares
        )

    search = functools.partial(
        scipy.optimize.minimize_scalar, bounds=_LOG_TEMPERATURES, options={"xatol": 1e-3}
    )
    best = search(lambda log_temperature: best_share(log_temperature).fun)
    share = float(best_share(best.x).x)
    if share <= _NEGLIGIBLE:
        return None
    if not are_expected and search(loss, args=(_NEGLIGIBLE,)).fun - best.fun < _EVIDENCE:
        return None
    return WrongLabels(share, math.exp(best.x))
