"""predictions.npz: an ensemble's logits on a test split, and maybe on a validation split."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dre_jax.errors import UserError
from dre_jax.evaluation.score_table import read_score_table
from dre_jax.files import check_version, open_npz, texts, write_npz
from dre_jax.metrics.inputs import (
    SMALLEST_PROBABILITY,
    checked_labels,
    checked_logits,
    checked_probs,
    refuse_probs,
)

FORMAT_VERSION = 1


class LabelledLogits(NamedTuple):
    logits: np.ndarray  # (members, examples, classes)
    labels: np.ndarray


class UnknownScores(NamedTuple):
    test: np.ndarray
    val: np.ndarray | None
    threshold: float


class Predictions(NamedTuple):
    test: LabelledLogits
    val: LabelledLogits | None
    class_names: tuple[str, ...]
    # Whether val holds training examples, each with the logits of the member that left it out.
    out_of_fold: bool = False
    unknown: UnknownScores | None = None


def write_predictions(predictions: Predictions, path: Path) -> None:
    arrays = predictions.test._asdict() | {"class_names": np.array(predictions.class_names)}
    if predictions.val is not None:
        arrays |= {"val_logits": predictions.val.logits, "val_labels": predictions.val.labels}
    if predictions.out_of_fold:
        arrays["out_of_fold"] = np.array(True)
    if scores := predictions.unknown:
        arrays |= {"unknown_score": scores.test, "unknown_threshold": np.array(scores.threshold)}
        arrays |= {} if scores.val is None else {"val_unknown_score": scores.val}
    write_npz(path, {"format_version": np.array(FORMAT_VERSION), **arrays})


def read_predictions(path: Path) -> Predictions:
    is_table = path.suffix.lower() in (".csv", ".tsv", ".txt")
    with contextlib.nullcontext(read_score_table(path)) if is_table else open_npz(path) as arrays:
        # Files that users make need no version.
        if "format_version" in arrays:
            check_version(path, arrays["format_version"].tolist(), FORMAT_VERSION)
        try:
            return _predictions(arrays)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None


def _predictions(arrays: Mapping[str, np.ndarray]) -> Predictions:
    test = _scored(arrays, "")
    has_val = any(f"val_{name}" in arrays for name in ("logits", "probs", "labels"))
    val = _scored(arrays, "val_") if has_val else None
    members, _, classes = test.logits.shape
    if val is not None and val.logits.shape[::2] != (members, classes):
        raise UserError(
            f"{_score_name(arrays, 'val_')} has {val.logits.shape[0]} members and "
            f"{val.logits.shape[2]} classes, but {_score_name(arrays, '')} has {members} and "
            f"{classes}."
        )
    names = arrays.get("class_names", np.arange(classes))
    if names.shape != (classes,):
        raise UserError(f"class_names has shape {names.shape}, but there are {classes} classes.")
    is_folded = bool(np.all(arrays.get("out_of_fold", False)))
    return Predictions(test, val, texts(names), is_folded, _unknown_scores(arrays, test, val))


def _unknown_scores(
    arrays: Mapping[str, np.ndarray], test: LabelledLogits, val: LabelledLogits | None
) -> UnknownScores | None:
    if "unknown_threshold" not in arrays:
        return None
    for name, scored in (("unknown_score", test), ("val_unknown_score", val)):
        if scored and np.shape(arrays.get(name, ())) != scored.labels.shape:
            raise UserError(f"{name} needs one value an example. Or drop unknown_threshold.")
    threshold = float(arrays["unknown_threshold"])
    return UnknownScores(arrays["unknown_score"], val and arrays["val_unknown_score"], threshold)


def _score_name(arrays: Mapping[str, np.ndarray], prefix: str) -> str:
    names = [prefix + kind for kind in ("logits", "probs") if prefix + kind in arrays]
    if len(names) != 1 or prefix + "labels" not in arrays:
        raise UserError(
            f"it needs {prefix}labels and exactly one of {prefix}logits and {prefix}probs. It "
            f"holds: {', '.join(arrays) or 'nothing'}."
        )
    return names[0]


def _scored(arrays: Mapping[str, np.ndarray], prefix: str) -> LabelledLogits:
    name = _score_name(arrays, prefix)
    scores, labels = arrays[name], arrays[prefix + "labels"]
    if scores.ndim == 1 and scores.shape == labels.shape:
        scores = scores[:, None]
    ndim = 3 if scores.ndim > 2 else 2
    if name.endswith("probs"):
        scores = checked_probs(scores, name, ndim)
        scores = np.log(np.maximum(scores, SMALLEST_PROBABILITY, out=scores), out=scores)
    scores = checked_logits(scores, name, ndim)
    if "format_version" not in arrays:  # A run's logits are what its module gave.
        refuse_probs(scores, name)
    labels = checked_labels(labels, scores, prefix + "labels", name)
    return LabelledLogits(scores if ndim == 3 else scores[None], labels)
