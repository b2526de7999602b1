"""Everything after training: from members' outputs to answers. It is fitted only here."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dre_jax.calibration.abstention import Thresholds
from dre_jax.calibration.calibrator import Calibrator
from dre_jax.calibration.conformal import ConformalSets
from dre_jax.calibration.held_out import Answers, HeldOut
from dre_jax.calibration.softening import Softening
from dre_jax.calibration.stage import AnyAnswers, Query, Recipe, Settings, Stage
from dre_jax.calibration.unknown import Clusters, Detector
from dre_jax.errors import DreWarning, UserError, unknown_name

# In the order in which they are fitted and applied.
STAGES: Mapping[str, type[Stage]] = {
    "detector": Detector,
    "softening": Softening,
    "calibrator": Calibrator,
    "conformal": ConformalSets,
    "thresholds": Thresholds,
}
DETECTION = ("detector", "softening")  # The stages that need the members' features.
FIXED_SHARES = "A risk or coverage holds for the class shares of training, and not for others."
_SET_KINDS = ("threshold", "by_class")  # The adaptive ones are randomised.


@dataclass(frozen=True, eq=False)
class Decision:
    calibrator: Calibrator
    clusters: Sequence[Clusters] = ()  # Of each member's features.
    detector: Detector | None = None
    softening: Softening | None = None
    conformal: ConformalSets | None = None
    thresholds: Thresholds | None = None

    @classmethod
    def unfitted(cls, members: int, classes: int, pooling: str = "logit_mean") -> "Decision":
        return cls(Calibrator(Recipe(pooling, "pool"), members, classes))

    def fitted(
        self, held: HeldOut, settings: Settings, stages: Collection[str] = tuple(STAGES)
    ) -> "Decision":
        """With those stages fitted anew. One that ``held`` cannot fit stays as it is."""
        decision = self
        for name in list(STAGES)[: max(map(list(STAGES).index, stages)) + 1]:
            new = STAGES[name].fit(held, settings) if name in stages else None
            if stage := new or getattr(self, name):
                decision, held = replace(decision, **{name: stage}), stage.apply(held, Query())  # type: ignore[arg-type]
        return decision

    def apply(self, answers: AnyAnswers, query: Query = Query()) -> AnyAnswers:  # noqa: B008
        for stage in self._stages().values():
            answers = stage.apply(answers, query)
        return answers

    def observe(self, logits: np.ndarray, features: np.ndarray) -> Answers:
        """The members' outputs, as the first stage takes them."""
        members = zip(self.clusters, logits, features, strict=False)
        signals = [clusters.signals(*outputs) for clusters, *outputs in members]
        return Answers(logits, np.mean(signals, axis=0, dtype=float) if signals else None)

    def checked(self, query: Query) -> Query:
        """With its defaults. What this decision cannot answer is refused, before any work."""
        if query.guarantee is not None and (query.risk is None or query.coverage is not None):
            raise UserError("A guarantee is for a risk. Give one, and no coverage.")
        has_shares = self.calibrator.shares is not None
        if query.asks_unsure:
            if has_shares:
                raise UserError(FIXED_SHARES)
            if self.thresholds is None:
                raise UserError(
                    "The unsure flag is fixed on validation data, and this model's calibrator saw "
                    "none. Train with data.val_size, or use ensemble.calibrate(images, labels)."
                )
            self.thresholds.least_confidence(query)
            if query.guarantee is not None and self.thresholds.of_all.out_of_fold:
                message = (
                    "The guarantee is approximate: its examples were judged out of fold by single "
                    "members, not by the ensemble. For a strict one, train with data.val_size."
                )
                warnings.warn(message, DreWarning, stacklevel=3)
        if (kind := query.set_kind or _SET_KINDS[has_shares]) not in _SET_KINDS:
            raise unknown_name("kind of set", kind, _SET_KINDS)
        return query._replace(set_kind=kind)

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Each stage's plain data, and the clusters' arrays with a leading member axis."""
        parts = zip(Clusters._fields, zip(*self.clusters, strict=True), strict=False)
        arrays = {name: np.ascontiguousarray(part) for name, part in parts}
        return {name: stage.to_dict() for name, stage in self._stages().items()}, arrays

    @classmethod
    def from_stored(cls, stages: Mapping[str, Any], arrays: Mapping[str, Any]) -> "Decision":
        read: dict[str, Any] = {n: STAGES[n].from_dict(stages[n]) for n in STAGES if stages.get(n)}
        parts = (arrays[name] for name in Clusters._fields if "detector" in read)
        return cls(clusters=[Clusters(*member) for member in zip(*parts, strict=True)], **read)

    def _stages(self) -> dict[str, Stage]:
        return {name: stage for name in STAGES if (stage := getattr(self, name))}
