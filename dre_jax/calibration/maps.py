"""Calibrators, as maps from logits to log-probabilities. Most are from Zhang et al. 2020."""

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
    if (xp := namespace(probs)) is np:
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
