"""The confidence below which a prediction counts as unsure, fixed on validation data."""

from typing import NamedTuple

import numpy as np

from dre_jax import metrics
from dre_jax.errors import UserError

_MOST_POINTS = 500


class Abstention(NamedTuple):
    """Points of the validation risk-coverage curve, from the most confident down."""

    threshold: list[float]
    coverage: list[float]
    risk: list[float]

    @classmethod
    def fit(cls, probs: np.ndarray, labels: np.ndarray) -> "Abstention":
        points = np.unique(np.linspace(0, len(labels) - 1, _MOST_POINTS).round().astype(int))
        return cls(*(column[points].tolist() for column in metrics.risk_coverage(probs, labels)))

    def least_confidence(self, risk: float | None, coverage: float | None) -> float:
        """The threshold that answers the most at ``risk``, or just enough for ``coverage``."""
        share = coverage if risk is None else risk
        if (risk is None) == (coverage is None) or share is None or not 0 <= share <= 1:
            raise UserError("Give either a risk or a coverage, from 0 to 1: 0.05 means 5%.")
        if risk is None:
            index = int(np.searchsorted(self.coverage, share))
        elif (allowed := np.flatnonzero(np.array(self.risk) <= risk)).size:
            index = allowed[-1]
        else:
            return np.inf
        # The last point answered everything, and so should it for new examples.
        return 0.0 if self.coverage[index] == 1 else self.threshold[index]
