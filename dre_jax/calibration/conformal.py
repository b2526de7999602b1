"""Split-conformal prediction sets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dre_jax.calibration.calibrator import Calibrator, checked_held_out
from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import AnyAnswers, HeldOut, Settings
from dre_jax.errors import UserError, collected_warnings, unknown_name
from dre_jax.files import PathLike, read_versioned, write_versioned
from dre_jax.metrics.inputs import AnyArray, namespace

FORMAT_VERSION = 1
KINDS = ("threshold", "adaptive", "by_class")


@dataclass(frozen=True)
class ConformalSets:
    """Sets of classes that hold the true one for at least ``coverage`` of new examples."""

    calibrator: Calibrator  # Fitted without the examples that set the limits.
    coverage: float
    # By kind: the largest score of a class in the set. For by_class, one for each class.
    limits: Mapping[str, float | list[float]]
    ordered: bool = False  # A set of grades is a range without gaps, and never empty.

    @classmethod
    def fit(cls, held: HeldOut, settings: Settings) -> "ConformalSets":
        # Warnings would be about half of the examples, and mislead.
        with collected_warnings():
            return _fitted(held, settings._replace(wrong_labels="ignore"), seed=0)

    def apply(self, answers: AnyAnswers, query: Query) -> AnyAnswers:
        kind = query.set_kind
        return replace(answers, sets=self.predict_sets(answers.logits, kind)) if kind else answers

    def predict_sets(self, logits: AnyArray, kind: str = "threshold", seed: int = 0) -> np.ndarray:
        """Booleans (examples, classes): which classes are in each example's set.

        ``threshold`` keeps every class above one probability, and gives the smallest sets
        (Sadinle et al. 2019). ``adaptive`` keeps the top classes up to one total probability,
        which serves hard examples better; it is randomised by ``seed`` (Romano et al. 2020).
        ``by_class`` has a threshold for each class, and so covers each class, in any shares.
        """
        if kind not in KINDS:
            raise unknown_name("kind of set", kind, KINDS)
        if kind not in self.limits:
            raise UserError(f"Sets {kind} are newer than this model. Calibrate it again.")
        random = np.random.default_rng([seed, 1])
        probs = self.calibrator.predict_proba(logits)
        rows = probs.reshape(-1, probs.shape[-1])
        sets = _scores(rows, kind, random, self.ordered) <= np.atleast_2d(self.limits[kind])
        return (_hull(sets) if self.ordered else sets).reshape(probs.shape)

    def save(self, path: PathLike) -> None:
        """Write a JSON file for `load_conformal`."""
        write_versioned(path, self, FORMAT_VERSION)


def fit_conformal(
    logits: AnyArray,
    labels: AnyArray,
    *,
    coverage: float = 0.9,
    seed: int = 0,
    groups: AnyArray = None,
    where: AnyArray = None,
    **recipe: str,
) -> ConformalSets:
    """Fit a calibrator on a random half of the validation data, and the limits on the other.

    With too few examples to promise ``coverage``, every set holds every class. Likewise a class
    with too few is in every set ``by_class``.

    Args:
        logits: Validation logits, as in `fit_calibrator`.
        labels: Shape (examples,).
        coverage: The share of new examples whose set must hold their class.
        seed: Picks the halves.
        groups: Each example's subject, if some share one. A subject then counts once.
        where: Which examples count.
        **recipe: ``pooling``, ``order`` and ``calibrator``, as in `fit_calibrator`.
    """
    held, example_axes = checked_held_out(logits, labels, where, groups)
    sets = _fitted(held, Settings.of(coverage=coverage, **recipe), seed)
    return replace(sets, calibrator=replace(sets.calibrator, example_axes=example_axes))


def _fitted(held: HeldOut, settings: Settings, seed: int) -> ConformalSets:
    random = np.random.default_rng([seed, 0])
    coverage = settings.coverage
    units = _units(held)
    halves = np.array_split(random.permutation(units.max(initial=-1) + 1), 2)
    place = np.argsort(np.concatenate(halves))[units]
    order = np.argsort(place, kind="stable")
    first, second = map(held.take, np.split(order, [np.sum(place < len(halves[0]))]))
    calibrator = Calibrator.fit(first, settings)
    true_scores = dict.fromkeys(KINDS, np.empty(0))
    labels = second.labels
    if len(labels):
        probs = np.exp(calibrator.log_probs(second.logits))
        true_scores = {
            k: _scores(probs, k, random, held.ordered)[np.arange(len(labels)), labels]
            for k in KINDS
        }
    units = _units(second)
    limits: dict[str, Any] = {k: conformal_limit(true_scores[k], coverage, units) for k in KINDS}
    limits["by_class"] = [
        conformal_limit(true_scores["by_class"][labels == label], coverage, units[labels == label])
        for label in range(calibrator.classes)
    ]
    return ConformalSets(calibrator, coverage, limits, held.ordered)


def _units(held: HeldOut) -> np.ndarray:
    """Each example's group, numbered as they first appear."""
    if held.groups is None:
        return np.arange(len(held.labels))
    _, firsts, groups = np.unique(held.groups, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[groups]


def load_conformal(path: PathLike) -> ConformalSets:
    """Read what `ConformalSets.save` wrote."""
    return read_versioned(path, ConformalSets, FORMAT_VERSION)


def conformal_limit(scores: np.ndarray, coverage: float, groups: np.ndarray | None = None) -> float:
    """The least limit that a new score stays within with probability ``coverage``.

    With ``groups``, each weighs the same, and the score is of a new group (Lee et al. 2023).
    """
    groups = np.arange(len(scores)) if groups is None else groups
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(scores)
    rank = np.searchsorted(np.cumsum(1 / sizes[group[order]]), (len(sizes) + 1) * coverage - 1e-7)
    return float(scores[order[rank]]) if rank < len(scores) else math.inf


def _hull(values: np.ndarray) -> np.ndarray:
    """With each dip between two higher values filled."""
    rising, falling = (np.maximum.accumulate(each, axis=1) for each in (values, values[:, ::-1]))
    return np.minimum(rising, falling[:, ::-1])


def _scores(probs: np.ndarray, kind: str, random: np.random.Generator, ordered: bool) -> np.ndarray:
    if ordered:
        is_top = probs == probs.max(axis=1, keepdims=True)
        return -_hull(np.where(is_top, 0, -_scores(probs, kind, random, ordered=False)))
    if kind != "adaptive":
        return 1 - probs
    xp = namespace(probs)
    order = xp.argsort(-probs, stable=True)
    running = xp.take_along_axis(probs, order, axis=-1).cumsum(axis=-1)
    mass = xp.take_along_axis(running, order.argsort(), axis=-1)
    return mass - random.random((len(probs), 1)) * probs
