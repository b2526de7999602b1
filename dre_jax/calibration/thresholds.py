"""Thresholds from held-out examples: when to abstain, and what to flag so as to catch a class.

The threshold is an order statistic of the class's held-out probabilities: the conformal one for an
estimate, and for a guarantee the one that passes a binomial test (Tong et al. 2018).
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from dre_jax import metrics
from dre_jax.calibration.query import Catch, Query
from dre_jax.calibration.stage import AnyAnswers, HeldOut, Settings
from dre_jax.errors import UserError
from dre_jax.metrics.sampling import independent_count

RISKS = (0.01, 0.02, 0.05, 0.1)  # Those that reports and ONNX files list.
_MOST_POINTS = 500
_MOST_EXAMPLES = 1_000_000
# The shares answered at which the tests of a guarantee begin, given enough examples.
_STARTS = (1 / 2, 1 / 8, 1 / 32)
_MOST_RECALL_POINTS = 200  # For a class. They lie closest where few are missed.
_ALL_POINTS = 20_000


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

    @property
    def for_risk(self) -> Abstention:
        return self.of_known or self.of_all

    def least_confidence(self, query: Query) -> float:
        risk, coverage, guarantee, *_ = query
        curve = self.of_all if risk is None else self.for_risk
        if guarantee is None or risk is None:
            return curve.least_confidence(risk, coverage)
        least = curve.guaranteed_confidence(risk, guarantee)
        if least is not None:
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


class Recall(NamedTuple):
    """What one class's held-out examples say, from the lowest threshold up."""

    log_threshold: list[float]
    missed: list[float]  # The share that lies below each threshold, and is not unknown.
    examples: int  # Independent ones.

    @classmethod
    def fit(cls, held: HeldOut, label: int) -> "Recall":
        is_own = held.labels == label
        if not is_own.any():
            return cls([], [], 0)
        scores = held.log_probs[is_own, label]
        if held.unknown is not None:
            scores = np.where(held.unknown[is_own], 0, scores)
        scores = np.sort(scores)
        most = max(20, _ALL_POINTS // held.log_probs.shape[1])
        ranks = np.geomspace(1, len(scores), min(most, _MOST_RECALL_POINTS)).round().astype(int) - 1
        thresholds = np.unique(scores[ranks])
        missed = np.searchsorted(scores, thresholds) / len(scores)
        count = len(scores) if held.groups is None else independent_count(held.groups[is_own])
        return cls(thresholds.tolist(), missed.tolist(), count)

    def least_log_prob(self, share: float, guarantee: float | None) -> float | None:
        """The highest threshold that catches ``share``. None if the examples are too few."""
        missed = np.array(self.missed) * self.examples
        if guarantee is None:
            holds = missed + 1 <= (1 - share) * (self.examples + 1) + 1e-9
        else:
            holds = scipy.special.bdtr(np.ceil(missed - 1e-9), self.examples, 1 - share)
            holds = holds <= 1 - guarantee
        return self.log_threshold[holds.sum() - 1] if holds.any() else None


class Catching(NamedTuple):
    recalls: list[Recall]  # One for each class.

    @classmethod
    def fit(cls, held: HeldOut, settings: Settings) -> "Catching":
        return cls([Recall.fit(held, label) for label in range(held.log_probs.shape[1])])

    def apply(self, answers: AnyAnswers, query: Query) -> AnyAnswers:
        if not query.catch:
            return answers
        # A class's recall does not depend on how common it is, so stated shares are left out.
        log_probs = answers.log_probs if answers.unshifted is None else answers.unshifted
        flags = [
            (log_probs[:, each.label : each.label + 1] >= self.least_log_prob(each))[:, 0]
            for each in query.catch
        ]
        flags += [] if answers.unknown is None else [answers.unknown]
        return replace(answers, flagged=functools.reduce(operator.or_, flags))

    def least_log_prob(self, catch: Catch) -> float:
        least = self.recalls[catch.label].least_log_prob(catch.share, catch.guarantee)
        assert least is not None, "check_examples has passed it."
        return least


def check_examples(catch: Catch, examples: int, classes: Sequence[str]) -> None:
    """``examples`` is how many independent ones of the class calibrate."""
    _, share, guarantee = catch
    if guarantee is None:
        needed = math.ceil(round(share / (1 - share), 6))
    else:
        needed = fewest_examples(1 - share, guarantee)
    if examples < needed:
        sure = f" with {100 * guarantee:g}% confidence" if guarantee else ""
        raise UserError(
            f"Catching {100 * share:g}% of {classes[catch.label]!r}{sure} needs at least "
            f"{needed:,} independent calibration examples of it, and there are {examples:,}. Add "
            "some, or ask for less."
        )
