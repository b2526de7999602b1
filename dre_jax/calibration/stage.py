"""The contract of a decision's stages: the answers that they fill in, and what they are told."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from dre_jax.calibration.maps import MAPS
from dre_jax.calibration.query import Query
from dre_jax.errors import UserError, unknown_name
from dre_jax.metrics.inputs import namespace
from dre_jax.metrics.sampling import independent_count, wilson_interval
from dre_jax.pooling import POOLINGS

ORDERS = ("pool", "calibrate_then_pool", "joint", "pool_then_calibrate")
_WRONG_LABELS = ("ignore", "keep", "discount")


@dataclass(frozen=True, eq=False)
class Answers:
    """Each stage of a decision fills in its part. The arrays are NumPy's, or traced by JAX."""

    logits: Any  # (members, examples, classes). All others start with the axis of examples.
    signals: Any = None  # What the detector reads of the members' features.
    appearance: Any = None  # What the test of drift reads of the pixels.
    drift_scores: Any = None
    unknown_score: Any = None
    unknown: Any = None
    log_probs: Any = None  # Pooled and calibrated.
    unshifted: Any = None  # The same without stated class shares, if there are any.
    sets: Any = None
    unsure: Any = None
    flagged: Any = None
    cheapest: Any = None  # The class with the least expected cost.

    @classmethod
    def joined(cls, batches: Sequence["Answers"]) -> "Answers":
        def column(name: str) -> np.ndarray:
            return np.concatenate([getattr(b, name) for b in batches], axis=int(name == "logits"))

        return Answers(**{name: column(name) for name in batches[0]._arrays()})

    @property
    def probs(self) -> np.ndarray:
        return namespace(self.log_probs).exp(self.log_probs)

    @property
    def likeliest(self) -> np.ndarray:
        return self.log_probs.argmax(axis=1)

    def take(self, rows: np.ndarray | slice) -> Self:
        taken = {name: array[rows] for name, array in self._arrays().items() if name != "logits"}
        return replace(self, logits=self.logits[:, rows], **taken)

    def _arrays(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}


@dataclass(frozen=True, eq=False, kw_only=True)
class HeldOut(Answers):
    """Labelled examples, each with the logits of members that never saw it."""

    labels: np.ndarray
    ordered: bool = False  # Whether the classes are grades.
    groups: np.ndarray | None = None  # Equal for the examples of one subject, and for copies.
    slices: np.ndarray | None = None  # Each one's part of the population, by name.
    found_slices: np.ndarray | None = None  # From the features: `data.slices.found_slices`.
    # If the members were trained over slices: those, and weights that make an even mix of them.
    trained_slices: np.ndarray | None = None
    weights: np.ndarray | None = None
    # Set out of fold, where an example has the logits of only one of so many members.
    ensemble_size: int | None = None

    @property
    def members(self) -> int:
        return self.ensemble_size or len(self.logits)

    @property
    def is_right(self) -> np.ndarray:
        return self.likeliest == self.labels

    @property
    def out_of_fold(self) -> bool:
        return self.ensemble_size is not None

    @property
    def independent_examples(self) -> int:
        return self.logits.shape[1] if self.groups is None else independent_count(self.groups)

    def share(self, hits: np.ndarray, among: np.ndarray | None = None) -> dict[str, Any] | None:
        """Of hits among some examples, with its 95% interval. None if there are none."""
        rows = slice(None) if among is None else among
        hits = hits[rows]
        count = len(hits)
        if not count:
            return None
        units = count if self.groups is None else independent_count(self.groups[rows])
        return {"share": hits.mean(), "count": hits.sum(), "of": count, "independent": units} | {
            "interval": [*map(float, wilson_interval(hits.mean(), np.array(units)))]
        }

    @property
    def member_logits(self) -> np.ndarray:
        """For every member. Out of fold, the one that left an example out stands in for all."""
        return np.broadcast_to(self.logits, (self.members, *self.logits.shape[1:]))

    def of_target(self, columns: slice, labels: np.ndarray, ordered: bool) -> "HeldOut":
        """Of one target's logits and labels, without the examples whose label is below 0."""
        own = replace(self, logits=self.logits[..., columns], labels=labels, ordered=ordered)
        return replace(own, log_probs=None).take(labels >= 0)

    def weighed(self) -> "HeldOut":
        """As many examples, each repeated in proportion to its weight."""
        if self.weights is None:
            return self
        steps = (np.arange(len(self.weights)) + 0.5) * self.weights.mean()
        return replace(self.take(np.searchsorted(np.cumsum(self.weights), steps)), weights=None)

    def of_members(self, slots: list[int] | np.ndarray | slice) -> "HeldOut":
        if self.out_of_fold:
            return replace(self, ensemble_size=len(np.arange(self.members)[slots]))
        return replace(self, logits=self.logits[slots])


AnyAnswers = TypeVar("AnyAnswers", bound=Answers)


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

    @property
    def can_fit_wrong_labels(self) -> bool:
        return self.order == "pool_then_calibrate" and self.calibrator in ("ts", "shrunk_ts")


class Settings(NamedTuple):
    """What is chosen when a decision is fitted."""

    recipe: Recipe = Recipe()
    wrong_labels: str = "ignore"
    coverage: float = 0.9  # Of the prediction sets.
    false_alarms: float = 0.05  # Of the detector.
    is_shared: bool = False  # Whether the detector serves several targets, and so reads no logits.
    has_subjects: bool = False  # Whether the user named the groups.

    @classmethod
    def of(cls, wrong_labels: str = "ignore", **fields: Any) -> "Settings":
        """Checked, and with the recipe's fields given by name among the others."""
        recipe = Recipe(**{name: fields.pop(name) for name in Recipe._fields if name in fields})
        settings = cls(recipe, wrong_labels, **fields)
        choices = {"wrong_labels": wrong_labels} | recipe._asdict()
        tables = (_WRONG_LABELS, POOLINGS, ORDERS, MAPS)
        for (field, name), known in zip(choices.items(), tables, strict=True):
            if name not in known:
                raise unknown_name(field, name, known)
        if wrong_labels == "discount" and not recipe.can_fit_wrong_labels:
            raise UserError(
                "Discounting wrong labels needs validation data, the order pool_then_calibrate and "
                "the calibrator ts or shrunk_ts."
            )
        if recipe.order == "joint" and recipe.calibrator not in ("ts", "shrunk_ts"):
            raise UserError("The order 'joint' fits one temperature: use the calibrator 'ts'.")
        for field in ("coverage", "false_alarms"):
            share = getattr(settings, field)
            if not 0 < share < 1:
                raise UserError(f"{field} must be in (0, 1), 0.05 for 5%; got {share}.")
        return settings


class Stage(Protocol):
    """A named tuple or a dataclass of plain data, as which a model file holds it."""

    @classmethod
    def fit(cls, held: HeldOut, settings: Settings) -> Self | None:
        """On examples that the earlier stages have answered. None if they lack what it needs."""

    def apply(self, answers: AnyAnswers, query: Query) -> AnyAnswers:
        """The answers with this stage's part. Without a query, JAX must be able to trace it."""
