"""The members' pass over a run's splits: their logits, and the detector of unknown inputs."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from dre_jax import terminal
from dre_jax.calibration.softening import LogitsAndSignals, fit_softening
from dre_jax.calibration.unknown import SIGNALS, Clusters, Detector, LogitsAndScores, mean_signals
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.data.splitting.splits import stratified_order
from dre_jax.data.transforms.shifts import FITTED_KINDS, mixed_corruptions
from dre_jax.errors import TrainingError
from dre_jax.evaluation.predictions import LabelledLogits, Predictions, UnknownScores
from dre_jax.inference.ensemble import Ensemble
from dre_jax.models.network import Outputs
from dre_jax.models.pretrained.backbone import Pretrained
from dre_jax.training.trainer import Trainer

# The clusters learn from this many training examples, or so many a class if that is more.
CLUSTERED, _CLUSTERED_A_CLASS = 2000, 20
_DAMAGED = 2000
# A shorter pass, in multiply-adds, is over before the sparse engine has made up for its start.
_LONG_PASS = 1e12


def scoring_engine(trainer: Trainer) -> str:
    network, data = trainer.network, trainer.data
    passes = trainer.config.method.members * network.views * (len(data.test) + len(data.val or ()))
    return "auto" if passes * sum(network.multiply_adds.values()) > _LONG_PASS else "xla"


def scored(ensemble: Ensemble, trainer: Trainer) -> tuple[Ensemble, Predictions]:
    """The ensemble with a new detector, and what it makes of the test and calibration examples."""
    data = trainer.inputs
    bare = dataclasses.replace(ensemble, engine=scoring_engine(trainer), detector=None)
    size = max(CLUSTERED, _CLUSTERED_A_CLASS * len(data.class_names))
    sample = stratified_order(data.train.labels, trainer.config.seed)
    if data.folds is not None:
        outputs = _out_of_fold(bare, data.train, data.folds)
        clusters = _clusters(bare, data, sample[:size], outputs[1])
        known = _fold_seen(clusters, *outputs, data.train.labels, data.folds)
    elif data.val is not None:
        clusters = _clusters(bare, data, sample[:size])
        known = _see(bare, clusters, data.val, "Validating")
    else:
        first, spare = np.array_split(sample[: 2 * size], 2)
        clusters = _clusters(bare, data, first)
        known = _see(bare, clusters, data.train.take(spare), "Detector")
    detector = Detector.fit(clusters, known.signals, trainer.config.eval.false_alarms)
    if trainer.config.eval.soften_unfamiliar:
        softening = fit_softening(known, _damaged(bare, clusters, trainer))
        detector = dataclasses.replace(detector, softening=softening)

    test = detector.judge_signals(*_see(bare, clusters, data.test, "Testing")[:2])
    val = detector.judge_signals(*known[:2]) if data.calibration_examples else None
    predictions = Predictions(
        LabelledLogits(test.logits, data.test.labels),
        val and LabelledLogits(val.logits, known.labels),
        data.class_names,
        data.folds is not None,
        UnknownScores(test.scores, val and val.scores, detector.threshold),
    )
    return dataclasses.replace(ensemble, detector=detector), predictions


def judge(ensemble: Ensemble, split: Split, label: str) -> LogitsAndScores:
    with terminal.progress(label, len(split)) as advance:
        judged = ensemble.judge_split(split, advance)
    _check_finite(judged.logits)
    return judged


def score(ensemble: Ensemble, split: Split, label: str) -> LabelledLogits:
    return LabelledLogits(judge(ensemble, split, label).logits, split.labels)


def _clusters(
    ensemble: Ensemble, data: TrainingData, sample: np.ndarray, known: np.ndarray | None = None
) -> list[Clusters]:
    """Each member's, of those training rows that it learnt. ``known`` is any member's features."""
    train, lent = data.train.take(sample), None
    # Members that start from one pretrained network keep nearly its features, and can share a pass.
    if isinstance(ensemble.backbone, Pretrained):
        lent = member_outputs(ensemble, 0, train, "Detector")[1] if known is None else known[sample]

    def of(slot: int) -> Clusters:
        own = train.take(is_own := np.isin(sample, data.rows_of(slot)))
        found = member_outputs(ensemble, slot, own, "Detector")[1] if lent is None else lent[is_own]
        return Clusters.fit(found, own.labels, len(data.class_names))

    return [of(slot) for slot in range(len(ensemble.members))]


def _out_of_fold(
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


def _fold_seen(
    clusters: Sequence[Clusters],
    logits: np.ndarray,
    features: np.ndarray,
    labels: np.ndarray,
    folds: np.ndarray,
) -> LogitsAndSignals:
    """Of the examples in a fold. The member that left one out stands in for every member."""
    signals, is_held = np.zeros((len(folds), SIGNALS)), folds >= 0
    for slot, own in enumerate(clusters):
        signals[folds == slot] = own.signals(logits[folds == slot], features[folds == slot])
    return LogitsAndSignals(
        np.stack([logits[is_held]] * len(clusters)), signals[is_held], labels[is_held]
    )


def _damaged(
    ensemble: Ensemble, clusters: Sequence[Clusters], trainer: Trainer
) -> LogitsAndSignals:
    data, seed = trainer.data, trainer.config.seed
    held = data.val or data.train
    rows = stratified_order(held.labels, seed)
    rows = (rows if data.folds is None else rows[data.folds[rows] >= 0])[:_DAMAGED]
    damaged = mixed_corruptions(held.take(rows), seed, FITTED_KINDS)
    if data.folds is None:
        return _see(ensemble, clusters, damaged, "Damaged images")
    outputs = _out_of_fold(ensemble, damaged, data.folds[rows])
    return _fold_seen(clusters, *outputs, damaged.labels, data.folds[rows])


def _see(
    ensemble: Ensemble, clusters: Sequence[Clusters], split: Split, label: str
) -> LogitsAndSignals:
    blocks = [(o.logits, mean_signals(clusters, *o)) for o in _outputs(ensemble, split, label)]
    logits, signals = zip(*blocks, strict=True)
    return LogitsAndSignals(np.concatenate(logits, axis=1), np.concatenate(signals), split.labels)


def member_outputs(
    ensemble: Ensemble, slot: int, split: Split, label: str
) -> tuple[np.ndarray, np.ndarray]:
    alone = dataclasses.replace(ensemble, members=[ensemble.members[slot]])
    logits, features = zip(*_outputs(alone, split, f"{label}, member {slot}", slot), strict=True)
    return np.concatenate(logits, axis=1)[0], np.concatenate(features, axis=1)[0]


def _outputs(ensemble: Ensemble, split: Split, label: str, first: int = 0) -> Iterator[Outputs]:
    done = 0
    with terminal.progress(label, len(split)) as advance:
        for outputs in ensemble.split_outputs(split):
            _check_finite(outputs.logits, first)
            yield outputs
            advance(done := done + outputs.logits.shape[1])


def _check_finite(logits: np.ndarray, first: int = 0) -> None:
    if (failed := np.flatnonzero(~np.isfinite(logits).all(axis=(1, 2)))).size:
        raise TrainingError(f"Member {first + failed[0]} predicts non-finite logits.")
