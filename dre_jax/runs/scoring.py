"""The members' pass over a run's splits, which gives the held-out data and fits the detector."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.calibration.decision import DETECTION, Decision
from dre_jax.calibration.drift import appearance
from dre_jax.calibration.stage import Answers, HeldOut
from dre_jax.calibration.unknown import SIGNALS, Clusters
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.data.loading import SMALLEST_PHOTO
from dre_jax.data.slices import found_slices
from dre_jax.data.splitting.splits import stratified_order
from dre_jax.data.targets import Target, columns
from dre_jax.errors import TrainingError
from dre_jax.inference.ensemble import Ensemble
from dre_jax.models.network import Outputs
from dre_jax.models.pretrained.backbone import Pretrained
from dre_jax.runs.predictions import Predictions
from dre_jax.threads import side_by_side
from dre_jax.training.trainer import Trainer

# The clusters learn from this many training examples, or so many a class if that is more.
CLUSTERED = 2000
_CLUSTERED_A_CLASS = 20
# A shorter pass, in multiply-adds, is over before the sparse engine has made up for its start.
_LONG_PASS = 1e12


def scoring_engine(trainer: Trainer) -> str:
    network = trainer.network
    data = trainer.data
    passes = trainer.config.method.members * network.views * (len(data.test) + len(data.val or ()))
    return "auto" if passes * sum(network.multiply_adds.values()) > _LONG_PASS else "xla"


def scored(ensemble: Ensemble, trainer: Trainer) -> tuple[Decision, list[Predictions]]:
    """A decision with a new detector, and each target's logits for the held-out examples."""
    ensemble, held = calibration_data(ensemble, trainer)
    data = trainer.inputs
    settings = trainer.config.eval.settings._replace(is_shared=len(data.targets) > 1)
    if data.calibration_examples:
        held = replace(held, appearance=appearance_of(trainer.data.calibration_split))
    decision = ensemble.decision.fitted(held, settings, DETECTION)
    assert decision.detector is not None
    val = decision.apply(held) if data.calibration_examples else None
    if data.test or val is None:
        test = answered(ensemble.with_decision(decision), data.test, "Testing")
    else:
        test = replace(val, logits=val.member_logits, ensemble_size=None)
    tests = by_target(test, data.test or data.calibration_split, data.targets)
    vals: Any = by_target(val, data.calibration_split, data.targets) if val else [None] * len(tests)
    if val and trainer.slices:
        known = [each.known for each in trainer.slices.held_out]
        vals = [
            replace(v, trained_slices=k.slices, weights=k.weights)
            for v, k in zip(vals, known, strict=True)
        ]
    threshold = decision.detector.threshold
    names = [target.class_names for target in data.targets]
    return decision, [
        Predictions(*each, threshold) for each in zip(tests, vals, names, strict=True)
    ]


def by_target(held: HeldOut, split: Split, targets: Sequence[Target]) -> list[HeldOut]:
    """From all the logits of a split's examples."""
    parts = zip(columns(targets), split.label_columns, targets, strict=True)
    return [
        held.of_target(place, labels, target.kind == "grade") for place, labels, target in parts
    ]


def calibration_data(ensemble: Ensemble, trainer: Trainer) -> tuple[Ensemble, HeldOut]:
    """The ensemble with new clusters and nothing fitted, and the examples to fit the rest on."""
    data = trainer.inputs
    classes = len(ensemble.class_names)
    unfitted = Decision.unfitted(len(ensemble.members), classes)
    ensemble = replace(ensemble, engine=scoring_engine(trainer)).with_decision(unfitted)
    size = max(CLUSTERED, _CLUSTERED_A_CLASS * classes)
    order = stratified_order(data.train.labels, trainer.config.seed)

    def clustered(rows: np.ndarray, features: np.ndarray | None = None) -> Ensemble:
        clusters = _clusters(ensemble, data, rows, features)
        return ensemble.with_decision(replace(unfitted, clusters=clusters))

    if data.folds is not None:
        logits, features = fold_outputs(ensemble, data.train, data.folds)
        ensemble = clustered(order[:size], features)
        held = out_of_fold(ensemble.decision.clusters, logits, features, data.train, data.folds)
        if trainer.network.pretrained is None:
            return ensemble, held
        # Not the members' own features, which would cluster by member.
        return ensemble, _with_found_slices(
            held, trainer.features("train")[data.folds >= 0], trainer.data
        )
    if data.val is not None:
        ensemble = clustered(order[:size])
        outputs = split_outputs(ensemble, data.val, "Validating")
        held = HeldOut(**vars(ensemble.decision.observe(*outputs)), **_identity(data.val))
        return ensemble, _with_found_slices(
            ensemble.decision.apply(held), outputs.features[0], trainer.data
        )
    # Training examples that the clusters never saw must do, for the detector alone.
    first, spare = np.array_split(order[: 2 * size], 2)
    ensemble = clustered(first)
    return ensemble, answered(ensemble, data.train.take(spare), "Detector")


def answered(ensemble: Ensemble, split: Split, label: str) -> HeldOut:
    """What the ensemble makes of a split. ``label`` names the progress bar."""
    batches = [ensemble.decision.observe(*outputs) for outputs in _outputs(ensemble, split, label)]
    held = HeldOut(**vars(Answers.joined(batches)), **_identity(split))
    if ensemble.decision.drift and split.store.dtype == np.uint8:
        held = replace(held, appearance=appearance_of(split))
    return ensemble.decision.apply(replace(held, ordered=ensemble.targets[0].kind == "grade"))


def appearance_of(split: Split) -> np.ndarray:
    return np.concatenate([*map(appearance, split.blocks())])


def out_of_fold(
    clusters: Sequence[Clusters],
    logits: np.ndarray,
    features: np.ndarray,
    split: Split,
    folds: np.ndarray,
) -> HeldOut:
    """The examples that are in a fold, from the outputs of the member that left each out."""
    signals = np.zeros((len(folds), SIGNALS))
    for slot, member in enumerate(clusters):
        signals[folds == slot] = member.signals(logits[folds == slot], features[folds == slot])
    held = HeldOut(logits[None], signals, ensemble_size=len(clusters), **_identity(split))
    return held.take(folds >= 0)


def _with_found_slices(held: HeldOut, features: np.ndarray, data: TrainingData) -> HeldOut:
    if min(data.train.image_shape[:2]) < SMALLEST_PHOTO:
        return held
    return replace(held, found_slices=found_slices(features, data.calibration_split))


def _identity(split: Split) -> dict[str, Any]:
    return {"labels": split.labels, "groups": split.groups, "slices": split.slices}


def member_outputs(
    ensemble: Ensemble, slot: int, split: Split, label: str
) -> tuple[np.ndarray, np.ndarray]:
    alone = replace(ensemble, members=[ensemble.members[slot]])
    logits, features = split_outputs(alone, split, f"{label}, member {slot}", slot)
    return logits[0], features[0]


def split_outputs(ensemble: Ensemble, split: Split, label: str, first: int = 0) -> Outputs:
    parts = zip(*_outputs(ensemble, split, label, first), strict=True)
    return Outputs(*(np.concatenate(part, axis=1) for part in parts))


def _clusters(
    ensemble: Ensemble, data: TrainingData, sample: np.ndarray, known: np.ndarray | None
) -> list[Clusters]:
    """Each member's, from the rows that it learnt. ``known`` is any member's features."""
    train = data.train.take(sample)
    lent = None
    # Masks over whole blocks keep nearly the network's features, and can share their costly pass.
    if isinstance(ensemble.backbone, Pretrained) and ensemble.backbone.tokens == "all":
        lent = member_outputs(ensemble, 0, train, "Detector")[1] if known is None else known[sample]

    def of(slot: int) -> Clusters:
        rows = np.isin(sample, data.rows_of(slot))
        learnt = train.take(rows)
        features = (
            member_outputs(ensemble, slot, learnt, "Detector")[1] if lent is None else lent[rows]
        )
        return Clusters.fit(features, learnt.labels, len(data.class_names))

    slots = range(len(ensemble.members))
    return [*map(of, slots)] if lent is None else side_by_side(of, slots)


def fold_outputs(
    ensemble: Ensemble, split: Split, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each example's logits and features from the member that left it out, or else the first."""
    slots = np.maximum(folds, 0)
    parts = [
        member_outputs(ensemble, slot, split.take(slots == slot), "Out of fold")
        for slot in np.unique(slots).tolist()
    ]
    order = np.argsort(np.argsort(slots, kind="stable"))
    logits, features = (np.concatenate(part)[order] for part in zip(*parts, strict=True))
    return logits, features


def _outputs(ensemble: Ensemble, split: Split, label: str, first: int = 0) -> Iterator[Outputs]:
    batches = ensemble.split_outputs(split)
    for outputs in terminal.tracked(label, batches, len(split), lambda each: each.logits.shape[1]):
        failed = np.flatnonzero(~np.isfinite(outputs.logits).all(axis=(1, 2)))
        if failed.size:
            raise TrainingError(f"Member {first + failed[0]} predicts non-finite logits.")
        yield outputs
