"""Everything after training: from members' outputs to answers. It is fitted only here."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dre_jax.calibration.calibrator import Calibrator
from dre_jax.calibration.conformal import ConformalSets
from dre_jax.calibration.drift import FEWEST_IMAGES, Drift, DriftReference
from dre_jax.calibration.query import Query, expected_costs
from dre_jax.calibration.stage import Answers, AnyAnswers, HeldOut, Recipe, Settings, Stage
from dre_jax.calibration.subjects import Subjects
from dre_jax.calibration.thresholds import Catching, Thresholds, check_examples
from dre_jax.calibration.unknown import Clusters, Detector, Softening
from dre_jax.errors import UserError, unknown_name
from dre_jax.files import from_plain, to_plain

# In the order in which they are fitted and applied.
STAGES: Mapping[str, type[Stage]] = {
    "detector": Detector,
    "drift": DriftReference,
    "softening": Softening,
    "calibrator": Calibrator,
    "conformal": ConformalSets,
    "thresholds": Thresholds,
    "catching": Catching,
    "subjects": Subjects,
}
DETECTION = ("detector", "drift", "softening")  # The stages that need the members' features.
FIXED_SHARES = "A risk or coverage holds for the class shares of training, and not for others."
COSTS_AND_RISK = "A risk or coverage is about the likeliest class, and costs answer another."
_SET_KINDS = ("threshold", "by_class")  # The adaptive ones are randomised.


@dataclass(frozen=True, eq=False)
class Decision:
    calibrator: Calibrator
    clusters: Sequence[Clusters] = ()  # Of each member's features.
    detector: Detector | None = None
    drift: DriftReference | None = None
    softening: Softening | None = None
    conformal: ConformalSets | None = None
    thresholds: Thresholds | None = None
    catching: Catching | None = None
    subjects: Subjects | None = None
    rule: Query = Query()  # What is asked unless a prediction says otherwise.

    @classmethod
    def unfitted(cls, members: int, classes: int, pooling: str = "logit_mean") -> "Decision":
        return cls(Calibrator(*Recipe(pooling, "pool"), members, classes))

    def fitted(
        self, held: HeldOut, settings: Settings, stages: Collection[str] = tuple(STAGES)
    ) -> "Decision":
        """With those stages fitted anew. One that ``held`` cannot fit stays as it is."""
        decision = self
        for name in list(STAGES)[: max(map(list(STAGES).index, stages)) + 1]:
            new = STAGES[name].fit(held, settings) if name in stages else None
            stage: Any = new or getattr(self, name)
            if stage:
                decision = replace(decision, **{name: stage})
                held = stage.apply(held, Query())
        return decision

    def refitted(
        self,
        logits: np.ndarray,
        features: np.ndarray,
        settings: Settings,
        **columns: Any,
    ) -> "Decision":
        """On the members' outputs for other examples. Half of them make any missing clusters.

        ``columns`` are fields of `HeldOut`: the labels, and maybe the groups and the appearance.
        """
        decision = replace(self, drift=None, subjects=None)
        labels = columns["labels"]
        unclustered = np.arange(len(labels))
        if not self.clusters:
            order = np.argsort(labels, kind="stable")
            classes = logits.shape[2]
            half = order[::2]
            unclustered = order[1::2] if len(order) > 1 else order
            clusters = [Clusters.fit(member[half], labels[half], classes) for member in features]
            decision = replace(decision, clusters=clusters)
        held = HeldOut(**vars(decision.observe(logits, features)) | columns)
        held = replace(held, ordered=bool(self.conformal and self.conformal.ordered))
        settings = settings._replace(is_shared=bool(self.detector and not self.detector.weights[1]))
        decision = decision.fitted(held.take(unclustered), settings, DETECTION)
        return decision.fitted(held, settings, STAGES.keys() - DETECTION)

    def apply(self, answers: AnyAnswers, query: Query = Query()) -> AnyAnswers:  # noqa: B008
        for stage in self._stages().values():
            answers = stage.apply(answers, query)
        if answers.sets is not None and self.calibrator.shares:
            sets = answers.sets & (np.array(self.calibrator.shares) > 0)[None]
            is_top = answers.log_probs == answers.log_probs.max(axis=1, keepdims=True)
            answers = replace(answers, sets=np.where(sets.any(axis=1)[:, None], sets, is_top))
        if not query.costs:
            return answers
        return replace(answers, cheapest=expected_costs(answers.probs, query.costs).argmin(axis=1))

    def observe(self, logits: np.ndarray, features: np.ndarray) -> Answers:
        """The members' outputs, as the first stage takes them."""
        members = zip(self.clusters, logits, features, strict=False)
        signals = [clusters.signals(*outputs) for clusters, *outputs in members]
        return Answers(logits, np.mean(signals, axis=0, dtype=float) if signals else None)

    def check_share_estimate(self) -> None:
        by_commonest = 1 - self.calibrator.true_shares().max()
        error = self.thresholds.of_all.risk[-1] if self.thresholds else 0
        if error > by_commonest / 2:
            raise UserError(
                f"This model is too weak to estimate class shares: it errs on {error:.0%}, and "
                f"naming the commonest class would on {by_commonest:.0%}. State the shares."
            )

    def for_subjects(self) -> "Decision":
        return replace(self, **self.subjects._asdict()) if self.subjects else self

    def warning(self, unknown: np.ndarray, drift_scores: np.ndarray | None) -> str | None:
        """What to say of a batch that has drifted, or has far more unknown images than usual."""
        if self.detector and self.detector.are_far_more(int(unknown.sum()), len(unknown)):
            cause = (
                f"{unknown.sum():,} of {len(unknown):,} images ({unknown.mean():.0%}) are unlike "
                f"the training images, where about {100 * self.detector.false_alarms:.2g}% is "
                "usual."
            )
        elif (drift := self.drift_of(drift_scores)) and drift.drifted:
            cause = (
                f"These {len(unknown):,} images have drifted: as a batch they are unlike those "
                f"that calibrated the model (p = {drift.p_value:.1g})."
            )
        else:
            return None
        return (
            f"{cause} Do not trust their confidence. If they are of the same classes in a new "
            "place, label a few dozen and run dre-jax calibrate MODEL --data PATH."
        )

    def drift_of(self, scores: np.ndarray | None) -> Drift | None:
        """None if there are too few images to tell, or nothing to hold them against."""
        if self.drift is None or scores is None or len(scores) < FEWEST_IMAGES:
            return None
        return self.drift.test(scores)

    def checked(self, query: Query, classes: Sequence[str]) -> Query:
        """With the rule and the defaults. What cannot be answered is refused, before any work."""
        query = query.over(self.rule)
        has_shares = self.calibrator.shares is not None
        if query.asks_unsure:
            if query.costs:
                raise UserError(COSTS_AND_RISK)
            if has_shares:
                raise UserError(FIXED_SHARES)
            if self.thresholds is None:
                raise UserError(
                    "The unsure flag is fixed on validation data, and this model's calibrator saw "
                    "none. Train with data.val_size, or use ensemble.calibrate(images, labels)."
                )
            self.thresholds.least_confidence(query)
        for catch in query.catch:
            if self.catching is None:
                raise UserError(
                    "This model holds no thresholds to catch a class: it saw no validation data, "
                    "or is from an earlier release. Add --catch to its run's train command, or use "
                    "dre-jax calibrate MODEL --data PATH."
                )
            check_examples(catch, self.catching.recalls[catch.label].examples, classes)
        kind = query.set_kind or _SET_KINDS[has_shares]
        if kind not in _SET_KINDS:
            raise unknown_name("kind of set", kind, _SET_KINDS)
        return query._replace(set_kind=kind)

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Each stage's plain data, and the clusters' arrays with a leading member axis."""
        parts = zip(Clusters._fields, zip(*self.clusters, strict=True), strict=False)
        arrays = {name: np.ascontiguousarray(part) for name, part in parts}
        return to_plain(self._stages() | {"rule": self.rule}), arrays

    @classmethod
    def from_stored(cls, stages: Mapping[str, Any], arrays: Mapping[str, Any]) -> "Decision":
        kinds: dict[str, Any] = {**STAGES, "rule": Query}
        read = {name: from_plain(kinds[name], stages[name]) for name in kinds if stages.get(name)}
        parts = (arrays[name] for name in Clusters._fields if "detector" in read)
        return cls(clusters=[Clusters(*member) for member in zip(*parts, strict=True)], **read)

    def _stages(self) -> dict[str, Stage]:
        return {name: stage for name in STAGES if (stage := getattr(self, name))}
