"""One answer for a subject, such as a patient, from the mean of the logits of its images."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dre_jax.calibration.calibrator import Calibrator
from dre_jax.calibration.conformal import ConformalSets
from dre_jax.calibration.maps import Map
from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import Answers, AnyAnswers, HeldOut, Recipe, Settings
from dre_jax.calibration.temperature import pool_temperature
from dre_jax.calibration.thresholds import Catching, Thresholds
from dre_jax.metrics.sampling import numbered_groups
from dre_jax.pooling import pool_transformed

_FEWEST_SUBJECTS = 10
_OF_ONE_CLASS = 0.8  # If fewer subjects are, a subject's class means little.


def by_subject(answers: Answers, subjects: np.ndarray) -> Answers:
    """``subjects`` numbers them from 0. One is unknown if most of its images are."""

    def mean(values: np.ndarray) -> np.ndarray:
        sums = np.zeros((subjects.max() + 1, *values.shape[1:]))
        np.add.at(sums, subjects, values)
        return (sums.T / np.bincount(subjects)).T

    pooled = Answers(mean(answers.logits.swapaxes(0, 1)).swapaxes(0, 1))
    if answers.unknown is None:
        return pooled
    return replace(
        pooled, unknown_score=mean(answers.unknown_score), unknown=mean(answers.unknown) > 0.5
    )


class Subjects(NamedTuple):
    """The stages that take the place of the images' own when a subject is answered."""

    calibrator: Calibrator
    conformal: ConformalSets
    thresholds: Thresholds
    catching: Catching

    @classmethod
    def fit(cls, held: HeldOut, settings: Settings) -> "Subjects | None":
        if not settings.has_subjects:
            return None
        subjects = numbered_groups(held.groups, len(held.labels))
        labels = held.labels[np.unique(subjects, return_index=True)[1]]
        is_pure = np.bincount(subjects, held.labels != labels[subjects]) == 0
        if is_pure.sum() < max(_FEWEST_SUBJECTS, _OF_ONE_CLASS * len(labels)):
            return None
        held = HeldOut(
            **vars(by_subject(held, subjects)),
            labels=labels,
            ordered=held.ordered,
            ensemble_size=held.ensemble_size,
        ).take(is_pure)
        recipe = Recipe(settings.recipe.pooling, calibrator="shrunk_ts")
        settings = Settings(recipe, coverage=settings.coverage)
        # A mean over images may need much sharpening, which the usual prior resists.
        temperature = pool_temperature(
            pool_transformed(held.logits, recipe.pooling), held.labels, 1
        )
        calibrator = replace(Calibrator.fit(held, settings), after=Map(temperature))
        held = calibrator.apply(held, Query())
        later = (ConformalSets, Thresholds, Catching)
        return cls._make([calibrator, *(stage.fit(held, settings) for stage in later)])

    def apply(self, answers: AnyAnswers, query: Query) -> AnyAnswers:
        return answers
