"""A run example by example: examples.csv, the overlap of its splits, and its short audit."""

from collections.abc import Iterator

import numpy as np

from dre_jax.calibration import Calibrator
from dre_jax.data.dataset import TrainingData
from dre_jax.data.examples import Examples
from dre_jax.data.findings import Finding, copy_findings, model_findings, ranked
from dre_jax.evaluation.assessment import Metrics, headline_metrics
from dre_jax.evaluation.predictions import Predictions
from dre_jax.inference.ensemble import Ensemble
from dre_jax.pooling import log_softmax, pool
from dre_jax.runs.scoring import judge

_HEADER = ("input", "split", "label", "prediction", "confidence", "held_out")


def examples_of(data: TrainingData) -> Examples:
    named = {"train": data.train, "val": data.val, "test": data.test}
    return Examples(data.class_names, {name: split for name, split in named.items() if split})


def run_findings(data: TrainingData, examples: Examples, predictions: Predictions) -> list[Finding]:
    findings = list(copy_findings(examples.listed))
    if (val := predictions.val) is not None:
        scores = predictions.unknown and predictions.unknown.val
        scores = np.zeros(len(val.labels)) if scores is None else scores
        findings += model_findings(
            _held_rows(data, examples), pool(log_softmax(val.logits)), val.labels, scores
        )
    return ranked(findings)


def overlap(
    data: TrainingData, calibrator: Calibrator, predictions: Predictions, bins: int
) -> Metrics | None:
    """How many test examples have a copy or their group in training, and the others' figures."""
    if not data.test.is_grouped:
        return None
    is_copy, is_shared = (
        np.isin(data.test.numbers(kind), data.train.numbers(kind)) for kind in ("picture", "group")
    )
    found: Metrics = {"examples": is_shared.sum(), "copies": is_copy.sum(), "without": None}
    if is_shared.any() and not is_shared.all():
        logits, labels = predictions.test
        log_probs = calibrator.log_probs(logits[:, ~is_shared])
        found["without"] = headline_metrics(log_probs, labels[~is_shared], bins)
    return found


def example_rows(
    ensemble: Ensemble, inputs: TrainingData, examples: Examples, predictions: Predictions
) -> Iterator[list[str]]:
    """The header and a row an example. ``inputs`` is the data as the members read it."""
    said, confidence = np.zeros(len(examples.listed), int), np.zeros(len(examples.listed))
    is_held_out = np.zeros(len(said), bool)

    def note(rows: np.ndarray, logits: np.ndarray) -> None:
        probs = ensemble.calibrator.predict_proba(logits)
        said[rows], confidence[rows] = probs.argmax(axis=1), probs.max(axis=1)

    held = (
        (examples.rows_of("test"), predictions.test),
        (_held_rows(inputs, examples), predictions.val),
    )
    for rows, scored in held:
        if scored:
            note(rows, scored.logits)
            is_held_out[rows] = True
    if len(learnt := np.flatnonzero(~is_held_out)):
        note(learnt, judge(ensemble, inputs.train.take(learnt), "Training images").logits)

    yield list(_HEADER)
    names, labels, paths = examples.class_names, examples.listed.labels, examples.listed.inputs
    for row, split in enumerate(examples.split_names.tolist()):
        cells = [paths[row], split, names[labels[row]], names[said[row]]]
        yield [*cells, f"{confidence[row]:.6f}", str(is_held_out[row]).lower()]


def _held_rows(data: TrainingData, examples: Examples) -> np.ndarray:
    return examples.rows_of("val") if data.folds is None else np.flatnonzero(data.folds >= 0)
