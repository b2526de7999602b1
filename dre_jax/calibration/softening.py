"""A temperature that rises as an image grows unfamiliar, fitted on damaged images."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy

from dre_jax.calibration.held_out import HeldOut
from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import AnyAnswers, Settings
from dre_jax.metrics.inputs import namespace
from dre_jax.pooling import log_add, log_softmax

_BEND = 4.0  # log T is softplus(_BEND x) / _BEND, so it stays near 0 until x passes 0.
_CLEAN_WEIGHT = 3.0  # Of all the clean examples, against all the damaged ones.
_PENALTY = 1.0  # On the standardised slopes, against the summed loss.


class Softening(NamedTuple):
    offset: float
    slopes: list[float]  # One for each signal.

    @classmethod
    def fit(cls, held: HeldOut, settings: Settings) -> "Softening | None":
        return _most_likely(held, held.damaged) if held.damaged else None

    def apply(self, answers: AnyAnswers, query: Query) -> AnyAnswers:
        """It uses up the signals, so that no logit is softened twice."""
        if (signals := answers.signals) is None:
            return answers
        factors = namespace(signals).exp(-self.log_temperatures(signals))
        softened = answers.logits * factors[None].astype(answers.logits.dtype)
        return replace(answers, logits=softened, signals=None)

    def to_dict(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Softening":
        return cls(**stored)

    def log_temperatures(self, signals: np.ndarray) -> np.ndarray:
        """Shape (examples, 1)."""
        return log_add(0, _BEND * (signals @ np.array(self.slopes)[:, None] + self.offset)) / _BEND


def _most_likely(clean: HeldOut, damaged: HeldOut) -> Softening:
    """By the likelihood of both, beside one temperature for all that the calibrator fits again."""
    centre, spread = clean.signals.mean(axis=0), np.maximum(clean.signals.std(axis=0), 1e-3)
    signals = (np.vstack([clean.signals, damaged.signals]) - centre) / spread
    logits = np.vstack([each.logits.mean(axis=0, dtype=np.float64) for each in (clean, damaged)])
    labels, counts = np.r_[clean.labels, damaged.labels], [len(clean.labels), len(damaged.labels)]
    weights = np.repeat([_CLEAN_WEIGHT * counts[1] / counts[0], 1], counts)
    given = np.arange(len(labels)), labels

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        common, offset, slopes = values[0], values[1], values[2:]
        log_temperatures = common + Softening(offset, slopes.tolist()).log_temperatures(signals)
        scaled = logits * np.exp(-log_temperatures)
        log_probs = log_softmax(scaled)
        by_temperature = weights * (scaled[given] - (np.exp(log_probs) * scaled).sum(axis=1))
        by_offset = by_temperature * scipy.special.expit(_BEND * (signals @ slopes + offset))
        loss = _PENALTY * slopes @ slopes / 2 - weights @ log_probs[given]
        by_slopes = by_offset @ signals + _PENALTY * slopes
        return loss, np.r_[by_temperature.sum(), by_offset.sum(), by_slopes]

    # An offset below 0 leaves the usual clean image nearly as it is.
    start = np.r_[0, -0.5, np.zeros(len(centre))]
    bounds = [(-5, 5), (-5, -0.5), *[(-5, 5)] * len(centre)]
    _, offset, *rest = scipy.optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds).x
    slopes = rest / spread
    return Softening(float(offset - slopes @ centre), slopes.tolist())
