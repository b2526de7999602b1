"""The contract of a decision's stages, and what they are told."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from dre_jax.calibration.held_out import Answers, HeldOut
from dre_jax.calibration.maps import MAPS
from dre_jax.calibration.query import Query
from dre_jax.errors import UserError, unknown_name
from dre_jax.pooling import POOLINGS

ORDERS = ("pool", "calibrate_then_pool", "joint", "pool_then_calibrate")
_WRONG_LABELS = ("ignore", "keep", "discount")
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
            if not 0 < (share := getattr(settings, field)) < 1:
                raise UserError(f"{field} must be in (0, 1), 0.05 for 5%; got {share}.")
        return settings


class Stage(Protocol):
    @classmethod
    def fit(cls, held: HeldOut, settings: Settings) -> Self | None:
        """On examples that the earlier stages have answered. None if they lack what it needs."""

    def apply(self, answers: AnyAnswers, query: Query) -> AnyAnswers:
        """The answers with this stage's part. Without a query, JAX must be able to trace it."""

    def to_dict(self) -> dict[str, Any]:
        """Plain data, for a model file."""

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self: ...
