"""The confidence below which a prediction counts as unsure, fixed on validation data."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy

from dre_jax import metrics
from dre_jax.calibration.held_out import HeldOut
from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import AnyAnswers, Settings
from dre_jax.errors import UserError

RISKS = (0.01, 0.02, 0.05, 0.1)  # Those that reports and ONNX files list.
_MOST_POINTS = 500
_MOST_EXAMPLES = 1_000_000
# The shares answered at which the tests of a guarantee begin, given enough examples.
_STARTS = (1 / 2, 1 / 8, 1 / 32)


class Abstention(NamedTuple):
    """Points of the validation risk-coverage curve, from the most confident down."""

    threshold: list[float]
    coverage: list[float]
    risk: list[float]
    examples: int | None = None  # Independent ones. The first release did not store it.
    out_of_fold: bool = False

    @classmethod
    def fit(cls, held: HeldOut) -> "Abstention":
        points = np.unique(np.linspace(0, len(held.labels) - 1, _MOST_POINTS).round().astype(int))
        curve = metrics.risk_coverage(held.probs, held.labels)
        threshold, coverage, risk = (column[points].tolist() for column in curve)
        return cls(threshold, coverage, risk, held.independent_examples, held.out_of_fold)

    def least_confidence(self, risk: float | None, coverage: float | None) -> float:
        """The threshold that answers the most at ``risk``, or just enough for ``coverage``."""
        share = coverage if risk is None else risk
        if (risk is None) == (coverage is None) or share is None or not 0 <= share <= 1:
            raise UserError("Give either a risk or a coverage, from 0 to 1: 0.05 means 5%.")
        if risk is None:
            return self._threshold_at(int(np.searchsorted(self.coverage, share)))
        allowed = np.flatnonzero(np.array(self.risk) <= risk)
        return self._threshold_at(allowed[-1]) if allowed.size else math.inf

    def guaranteed_confidence(self, risk: float, guarantee: float) -> float | None:
        """A threshold whose true risk is at most ``risk``, for that share of validation splits."""
        if not (0 < risk < 1 and 0 < guarantee < 1):
            raise UserError("A guarantee and its risk lie between 0 and 1: 0.9 means 90%.")
        if self.examples is None:
            raise UserError("Guarantees are newer than this model. Calibrate it again.")
        index = self._last_certified(risk, guarantee, self.examples)
        return None if index is None else self._threshold_at(index)

    def share_answered(self, threshold: float) -> float:
        points = zip(self.threshold, self.coverage, strict=True)
        return max((share for least, share in points if least >= threshold), default=0.0)

    def missing_examples(self, risk: float, guarantee: float) -> int | None:
        """How many more a guarantee needs if they are like these. None if a million are too few."""
        assert self.examples is not None
        grown = np.geomspace(self.examples + 1, max(_MOST_EXAMPLES, self.examples + 1), 300)
        sizes = np.unique(np.r_[grown.round(), fewest_examples(risk, guarantee)]).astype(int)
        for size in sizes[sizes > self.examples].tolist():
            if self._last_certified(risk, guarantee, size) is not None:
                return size - self.examples
        return None

    def _last_certified(self, risk: float, guarantee: float, examples: int) -> int | None:
        """Binomial tests in fixed sequences (Angelopoulos et al. 2021, Learn then Test).

        Each sequence goes down the curve until a test fails, and they share the chance of error.
        """
        answered = np.round(np.array(self.coverage) * examples).astype(int)
        chances = scipy.special.bdtr(np.round(self.risk * answered), answered, risk)
        fewest = fewest_examples(risk, guarantee)
        starts = [max(fewest, _STARTS[0] * examples)]
        starts += [share * examples for share in _STARTS[1:] if share * examples >= 2 * fewest]
        passes = np.r_[chances <= (1 - guarantee) / len(starts), False]
        firsts = np.searchsorted(answered, starts)
        ends = [first + np.argmin(passes[first:]) - 1 for first in firsts if passes[first]]
        return max(ends, default=None)

    def _threshold_at(self, index: int) -> float:
        # The last point answered everything, and so should it for new examples.
        return 0.0 if self.coverage[index] == 1 else self.threshold[index]


class Thresholds(NamedTuple):
    of_all: Abstention  # For a coverage.
    of_known: Abstention | None  # For a risk, which never answers what the detector flags.

    @classmethod
    def fit(cls, held: HeldOut, settings: Settings) -> "Thresholds":
        known = None if held.unknown is None or held.unknown.all() else held.take(~held.unknown)
        return cls(Abstention.fit(held), Abstention.fit(known) if known else None)

    def apply(self, answers: AnyAnswers, query: Query) -> AnyAnswers:
        if not query.asks_unsure:
            return answers
        unsure = (answers.probs.max(axis=1, keepdims=True) < self.least_confidence(query))[:, 0]
        is_watched = query.risk is not None and answers.unknown is not None
        return replace(answers, unsure=unsure | answers.unknown if is_watched else unsure)

    def to_dict(self) -> dict[str, Any]:
        return {name: curve and curve._asdict() for name, curve in self._asdict().items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Thresholds":
        return cls._make(stored[name] and Abstention(**stored[name]) for name in cls._fields)

    @property
    def for_risk(self) -> Abstention:
        return self.of_known or self.of_all

    def least_confidence(self, query: Query) -> float:
        risk, coverage, guarantee, *_ = query
        curve = self.of_all if risk is None else self.for_risk
        if guarantee is None or risk is None:
            return curve.least_confidence(risk, coverage)
        if (least := curve.guaranteed_confidence(risk, guarantee)) is not None:
            return least
        missing = curve.missing_examples(risk, guarantee)
        raise UserError(
            f"A risk of {100 * risk:g}% cannot be guaranteed at {100 * guarantee:g}% confidence "
            f"from this model's {curve.examples:,} independent calibration examples. "
            + (
                f"It needs about {missing:,} more, if they go as well as these."
                if missing
                else "More would not help: even its surest answers are wrong that often."
            )
        )


def fewest_examples(risk: float, guarantee: float) -> int:
    """That can give the guarantee, if none of them is wrong."""
    return math.ceil(math.log(1 - guarantee) / math.log(1 - risk))
