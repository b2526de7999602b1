"""Pooling and calibration in the four orders of Rahaman and Thiery 2021."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dre_jax.calibration.maps import MAPS, Map
from dre_jax.calibration.temperature import minimise_over_temperature, prior_deviation
from dre_jax.errors import DreWarning, UserError, unknown_name
from dre_jax.files import PathLike, read_json, write_json
from dre_jax.metrics.inputs import AnyArray, checked_labels, checked_logits
from dre_jax.pooling import POOLINGS, log_softmax, pool_transformed

FORMAT_VERSION = 1
ORDERS = ("pool", "calibrate_then_pool", "joint", "pool_then_calibrate")


class Recipe(NamedTuple):
    """How members become one prediction."""

    pooling: str = "prob_mean"
    order: str = "pool_then_calibrate"
    calibrator: str = "ts"

    @property
    def name(self) -> str:
        """The order, then the pooling and the calibrator where they are not the paper's."""
        if self.order == "pool":
            return "pool" if self.pooling == "prob_mean" else self.pooling
        unusual = [part for part in (self.pooling, self.calibrator) if part not in Recipe()]
        return "_".join([self.order, *unusual])

    def check(self) -> None:
        for field, known in zip(self._fields, (POOLINGS, ORDERS, MAPS), strict=True):
            if getattr(self, field) not in known:
                raise unknown_name(field, getattr(self, field), known)
        if self.order == "joint" and self.calibrator not in ("ts", "shrunk_ts"):
            raise UserError("The order 'joint' fits one temperature: use the calibrator 'ts'.")


@dataclass(frozen=True)
class Calibrator:
    """A fitted way from members' logits to one probability vector. It is plain data."""

    recipe: Recipe
    members: int
    classes: int
    before: tuple[Map, ...] = ()  # One for each member, or none.
    after: Map = Map()

    def predict_proba(self, logits: AnyArray) -> np.ndarray:
        """Probabilities (examples, classes) of logits (members, examples, classes).

        A single model's logits may have shape (examples, classes).
        """
        logits = as_member_logits(logits)
        if (logits.shape[0], logits.shape[2]) != (self.members, self.classes):
            raise UserError(
                f"logits has {logits.shape[0]} members and {logits.shape[2]} classes, but the "
                f"calibrator was fitted on {self.members} and {self.classes}."
            )
        return np.exp(self.log_probs(logits))

    def log_probs(self, logits: np.ndarray) -> np.ndarray:
        return self.after(pool_transformed(logits, self.recipe.pooling, self._each_member))

    @property
    def temperature(self) -> float | list[float] | None:
        """One temperature, one a member for ``calibrate_then_pool``, or None if none is fitted."""
        if self.recipe.order == "pool" or self.recipe.calibrator == "irova":
            return None
        if self.recipe.order == "calibrate_then_pool":
            return [each.temperature for each in self.before]
        return (self.before[0] if self.before else self.after).temperature

    def save(self, path: PathLike) -> None:
        """Write a JSON file for `load_calibrator`."""
        write_json(Path(path), {"format_version": FORMAT_VERSION, **self.to_dict()})

    def to_dict(self) -> dict[str, Any]:
        return self.recipe._asdict() | {
            "members": self.members,
            "classes": self.classes,
            "before": [each._asdict() for each in self.before],
            "after": self.after._asdict(),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Calibrator":
        return cls(
            Recipe(*(stored[field] for field in Recipe._fields)),
            stored["members"],
            stored["classes"],
            tuple(Map(**each) for each in stored["before"]),
            Map(**stored["after"]),
        )

    def _each_member(self, logits: np.ndarray) -> np.ndarray:
        if not self.before:
            return log_softmax(logits)
        return np.stack([each(own) for each, own in zip(self.before, logits, strict=True)])


def fit_calibrator(
    logits: AnyArray,
    labels: AnyArray,
    *,
    pooling: str = "prob_mean",
    order: str = "pool_then_calibrate",
    calibrator: str = "ts",
) -> Calibrator:
    """Fit on validation data, by negative log-likelihood.

    Predictions without a single validation mistake are left as they are, with a `DreWarning`:
    the best fit would claim certainty. ``shrunk_ts`` needs no such rule.

    Args:
        logits: Shape (members, examples, classes), or (examples, classes) for one model.
        labels: Shape (examples,).
        pooling: ``logit_mean``, ``prob_mean``, ``median`` or ``trimmed_mean``.
        order: ``pool`` (nothing is fitted), ``calibrate_then_pool``, ``joint`` or
            ``pool_then_calibrate``.
        calibrator: ``ts``, ``shrunk_ts`` (for few examples), ``ets``, ``irova`` or ``irova_ts``.

    >>> fitted = fit_calibrator([[2.0, 0.0]] * 4, [0, 0, 0, 1])
    >>> fitted.predict_proba([[2.0, 0.0]]).round(3)
    array([[0.75, 0.25]])
    """
    recipe = Recipe(pooling, order, calibrator)
    recipe.check()
    logits = as_member_logits(logits)
    labels = checked_labels(labels, logits, scores_name="logits")
    members, _, classes = logits.shape
    has_prior = calibrator == "shrunk_ts"

    def can_fit(own: np.ndarray) -> bool:
        return has_prior or _has_mistakes(own, labels)

    def fit_map(own: np.ndarray) -> Map:
        return MAPS[calibrator](own, labels) if can_fit(own) else Map()

    def joint_loss(temperature: float) -> float:
        log_probs = pool_transformed(logits, pooling, lambda z: log_softmax(z / temperature))
        log_temperature = math.log(temperature)
        prior = has_prior * (log_temperature / prior_deviation(log_temperature)) ** 2 / 2
        return float(prior / len(labels) - log_probs[np.arange(len(labels)), labels].mean())

    if order == "pool":
        return Calibrator(recipe, members, classes)
    if order == "calibrate_then_pool":
        return Calibrator(recipe, members, classes, before=tuple(map(fit_map, logits)))
    pooled = pool_transformed(logits, pooling, log_softmax)
    if order == "pool_then_calibrate":
        return Calibrator(recipe, members, classes, after=fit_map(pooled))
    shared = minimise_over_temperature(joint_loss, pooled) if can_fit(pooled) else 1.0
    return Calibrator(recipe, members, classes, before=(Map(shared),) * members)


def load_calibrator(path: PathLike) -> Calibrator:
    """Read a ``calibrator.json``, or the one in a folder that ``dre-jax calibrate`` wrote."""
    file = Path(path) / "calibrator.json" if Path(path).is_dir() else Path(path)
    try:
        return Calibrator.from_dict(read_json(file, FORMAT_VERSION))
    except (KeyError, TypeError) as error:
        raise UserError(f"{file} is not a calibrator file: it lacks {error}.") from None


def as_member_logits(logits: AnyArray) -> np.ndarray:
    array = np.asarray(logits)
    return checked_logits(array[None] if array.ndim == 2 else array, ndim=3)


def _has_mistakes(logits: np.ndarray, labels: np.ndarray) -> bool:
    if (logits.argmax(axis=-1) != labels).any():
        return True
    warnings.warn(
        "Predictions that are right on every validation example give nothing to fit, and were "
        "left uncalibrated. A larger validation split would help.",
        DreWarning,
        stacklevel=2,
    )
    return False
