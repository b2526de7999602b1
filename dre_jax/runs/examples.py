"""A run example by example: examples.csv, and the overlap of its splits."""

from collections.abc import Iterator

import numpy as np

from dre_jax.calibration.held_out import HeldOut
from dre_jax.data.dataset import TrainingData
from dre_jax.evaluation.assessment import Metrics, headline_metrics
from dre_jax.inference.ensemble import Ensemble
from dre_jax.runs.scoring import answered

_HEADER = ("input", "split", "label", "prediction", "confidence", "held_out")


def overlap(data: TrainingData, test: HeldOut, bins: int) -> Metrics | None:
    """How many test examples have a copy or their group in training, and the others' metrics."""
    if not data.test or data.test.groups is None:
        return None
    subjects = set(data.train.examples["subject"]) - {None}
    is_copy = np.isin(data.test.examples["picture"], data.train.examples["picture"])
    is_shared = is_copy | [subject in subjects for subject in data.test.examples["subject"]]
    counts: Metrics = {"examples": is_shared.sum(), "copies": is_copy.sum(), "without": None}
    if is_shared.any() and not is_shared.all():
        counts["without"] = headline_metrics(
            test.log_probs[~is_shared], test.labels[~is_shared], bins
        )
    return counts


def example_rows(
    ensemble: Ensemble, inputs: TrainingData, test: HeldOut, val: HeldOut | None
) -> Iterator[list[str]]:
    """The header and a row an example. ``inputs`` is the data as the members read it."""
    said, confidence = np.zeros(len(inputs.labels), int), np.zeros(len(inputs.labels))

    def note(rows: np.ndarray, held: HeldOut) -> None:
        said[rows], confidence[rows] = held.probs.argmax(axis=1), held.probs.max(axis=1)

    note(inputs.tested_rows, test)
    is_held_out = inputs.split_names == "test"
    if val:
        note(inputs.calibration_rows, val)
        is_held_out[inputs.calibration_rows] = True
    if len(learnt := np.flatnonzero(~is_held_out)):
        note(learnt, answered(ensemble, inputs.train.take(learnt), "Training images"))

    yield list(_HEADER)
    names, labels, paths = inputs.class_names, inputs.labels, inputs.examples["input"]
    for row, split in enumerate(inputs.split_names.tolist()):
        cells = [paths[row], split, names[labels[row]], names[said[row]]]
        yield [*cells, f"{confidence[row]:.6f}", str(is_held_out[row]).lower()]
