"""Flagging enough inputs to catch a share of a class.

The threshold is an order statistic of the class's held-out probabilities: the conformal one for an
estimate, and for a guarantee the one that passes a binomial test (Tong et al. 2018).
"""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy

from dre_jax.calibration.abstention import fewest_examples
from dre_jax.calibration.held_out import HeldOut
from dre_jax.calibration.query import Catch, Query
from dre_jax.calibration.stage import AnyAnswers, Settings
from dre_jax.errors import UserError
from dre_jax.metrics.sampling import independent_count

_MOST_POINTS = 200  # For a class. They lie closest where few are missed.
_ALL_POINTS = 20_000


class Recall(NamedTuple):
    """What one class's held-out examples say, from the lowest threshold up."""

    log_threshold: list[float]
    missed: list[float]  # The share that lies below each threshold, and is not unknown.
    examples: int  # Independent ones.

    @classmethod
    def fit(cls, held: HeldOut, label: int) -> "Recall":
        if not (is_own := held.labels == label).any():
            return cls([], [], 0)
        scores = held.log_probs[is_own, label]
        if held.unknown is not None:
            scores = np.where(held.unknown[is_own], 0, scores)
        scores, most = np.sort(scores), max(20, _ALL_POINTS // held.log_probs.shape[1])
        ranks = np.geomspace(1, len(scores), min(most, _MOST_POINTS)).round().astype(int) - 1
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

    def to_dict(self) -> dict[str, Any]:
        return {"recalls": [each._asdict() for each in self.recalls]}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Catching":
        return cls([Recall(**each) for each in stored["recalls"]])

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
