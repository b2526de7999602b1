"""Split-conformal prediction sets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dre_jax.calibration.calibrator import Calibrator, as_member_logits, fit_calibrator
from dre_jax.errors import UserError, unknown_name
from dre_jax.metrics.inputs import AnyArray, checked_labels

KINDS = ("threshold", "adaptive")


@dataclass(frozen=True)
class ConformalSets:
    """Sets of classes that hold the true one for at least ``coverage`` of new examples."""

    calibrator: Calibrator  # Fitted without the examples that set the limits.
    coverage: float
    limits: Mapping[str, float]  # By kind: the largest score of a class in the set.

    def predict_sets(self, logits: AnyArray, kind: str = "threshold", seed: int = 0) -> np.ndarray:
        """Booleans (examples, classes): which classes are in each example's set.

        ``threshold`` keeps every class above one probability, and gives the smallest sets
        (Sadinle et al. 2019). ``adaptive`` keeps the top classes up to one total probability,
        which serves hard examples better; it is randomised by ``seed`` (Romano et al. 2020).
        """
        if kind not in KINDS:
            raise unknown_name("kind of set", kind, KINDS)
        random = np.random.default_rng([seed, 1])
        return _scores(self.calibrator.predict_proba(logits), kind, random) <= self.limits[kind]

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"calibrator": self.calibrator.to_dict()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "ConformalSets":
        limits = {kind: float(limit) for kind, limit in stored["limits"].items()}
        return cls(Calibrator.from_dict(stored["calibrator"]), stored["coverage"], limits)


def fit_conformal(
    logits: AnyArray, labels: AnyArray, *, coverage: float = 0.9, seed: int = 0, **recipe: str
) -> ConformalSets:
    """Fit a calibrator on a random half of the validation data, and the limits on the other.

    With too few examples to promise ``coverage``, every set holds every class.

    Args:
        logits: Validation logits, as in `fit_calibrator`.
        labels: Shape (examples,).
        coverage: The share of new examples whose set must hold their class.
        seed: Picks the halves.
        **recipe: ``pooling``, ``order`` and ``calibrator``, as in `fit_calibrator`.
    """
    if not 0 < coverage < 1:
        raise UserError(f"coverage must be in (0, 1); got {coverage}.")
    logits = as_member_logits(logits)
    labels = checked_labels(labels, logits, scores_name="logits")
    random = np.random.default_rng([seed, 0])
    fitting, held = np.array_split(random.permutation(len(labels)), 2)
    calibrator = fit_calibrator(logits[:, fitting], labels[fitting], **recipe)
    rank = math.ceil(round((len(held) + 1) * coverage, 9))
    limits = dict.fromkeys(KINDS, math.inf)
    if rank <= len(held):
        probs = calibrator.predict_proba(logits[:, held])
        for kind in KINDS:
            true_scores = _scores(probs, kind, random)[np.arange(len(held)), labels[held]]
            limits[kind] = float(np.sort(true_scores)[rank - 1])
    return ConformalSets(calibrator, coverage, limits)


def _scores(probs: np.ndarray, kind: str, random: np.random.Generator) -> np.ndarray:
    if kind == "threshold":
        return 1 - probs
    order = np.argsort(-probs, axis=-1, kind="stable")
    running = np.take_along_axis(probs, order, axis=-1).cumsum(axis=-1)
    mass = np.empty_like(probs)
    np.put_along_axis(mass, order, running, axis=-1)
    return mass - random.random((len(probs), 1)) * probs
