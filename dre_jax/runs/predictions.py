"""predictions.npz: an ensemble's logits on a test split, and maybe on a validation split."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dre_jax.calibration.stage import HeldOut
from dre_jax.data.listing.score_table import read_score_table
from dre_jax.data.targets import NO_YES
from dre_jax.errors import UserError
from dre_jax.files import check_version, open_npz, texts, write_npz
from dre_jax.metrics.inputs import (
    SMALLEST_PROBABILITY,
    checked_labels,
    checked_logits,
    checked_probs,
    refuse_probs,
)

FORMAT_VERSION = 1
_OPTIONAL = ("unknown_score", "groups", "slices", "found_slices", "trained_slices", "weights")


class Predictions(NamedTuple):
    test: HeldOut
    val: HeldOut | None
    class_names: tuple[str, ...]
    unknown_threshold: float | None = None


def write_predictions(predictions: Predictions, path: Path) -> None:
    test, val, class_names, threshold = predictions
    arrays: dict[str, Any] = {"class_names": class_names, "unknown_threshold": threshold}
    for prefix, held in (("", test), ("val_", val)):
        if held:
            arrays |= {
                prefix + name: getattr(held, name)
                for name in ("labels", "drift_scores", *_OPTIONAL)
            }
            arrays[prefix + "logits"] = held.member_logits
    arrays |= {
        "format_version": FORMAT_VERSION,
        "out_of_fold": (val and val.out_of_fold) or None,
        "ordered": test.ordered or None,
    }
    write_npz(path, {name: array for name, array in arrays.items() if array is not None})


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


def read_labels(path: Path) -> dict[str, Predictions]:
    """Each label's, if the file has a score and a yes or no for each of several. Else nothing."""
    if path.suffix.lower() != ".npz":
        return {}
    with open_npz(path) as stored:
        marks = stored.get("labels", np.zeros(0))
        if (
            marks.ndim != 2
            or marks.shape[1] < 2
            or marks.dtype.kind not in "biuf"
            or np.all(marks.sum(axis=1) == 1)
        ):
            return {}
        arrays = dict(stored)
    names = texts(arrays.pop("target_names", arrays.pop("class_names", np.arange(marks.shape[1]))))

    def of_label(at: int) -> Predictions:
        own = {"class_names": np.array(NO_YES)}
        for prefix in ("", "val_")[: 1 + ("val_labels" in arrays)]:
            name = _score_name(arrays, prefix)
            labels = arrays[prefix + "labels"]
            if arrays[name].shape[-2:] != labels.shape or labels.shape[1:] != (len(names),):
                raise UserError(
                    f"{name} and {prefix}labels need a column for each of {len(names)} labels."
                )
            is_known = labels[:, at] >= 0
            own[name] = arrays[name][..., is_known, at : at + 1]
            own[prefix + "labels"] = labels[is_known, at]
            own |= {
                key: arrays[key][is_known]
                for key in (prefix + "groups", prefix + "slices")
                if key in arrays
            }
        return _predictions(own)

    try:
        return {name: of_label(at) for at, name in enumerate(names)}
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _predictions(arrays: Mapping[str, np.ndarray]) -> Predictions:
    threshold = arrays.get("unknown_threshold")
    if threshold is not None and not (threshold.ndim == 0 and threshold.dtype.kind == "f"):
        raise UserError("unknown_threshold must be one floating-point number.")
    test = _held_out(arrays, "")
    has_val = any(f"val_{name}" in arrays for name in ("logits", "probs", "labels"))
    val = _held_out(arrays, "val_") if has_val else None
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
    if val and np.all(arrays.get("out_of_fold", False)) and (val.logits == val.logits[:1]).all():
        val = replace(val, logits=val.logits[:1], ensemble_size=members)
    return Predictions(test, val, texts(names), None if threshold is None else float(threshold))


def _score_name(arrays: Mapping[str, np.ndarray], prefix: str) -> str:
    names = [prefix + kind for kind in ("logits", "probs") if prefix + kind in arrays]
    if len(names) != 1 or prefix + "labels" not in arrays:
        raise UserError(
            f"it needs {prefix}labels and exactly one of {prefix}logits and {prefix}probs. It "
            f"holds: {', '.join(arrays) or 'nothing'}."
        )
    return names[0]


def _held_out(arrays: Mapping[str, np.ndarray], prefix: str) -> HeldOut:
    name = _score_name(arrays, prefix)
    scores = arrays[name]
    labels = arrays[prefix + "labels"]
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
    columns: dict[str, Any] = {name: arrays.get(prefix + name) for name in _OPTIONAL}
    for name, column in columns.items():
        if column is not None and column.shape != labels.shape:
            raise UserError(
                f"{prefix}{name} needs one value for each of the {len(labels):,} examples."
            )
    score = columns["unknown_score"]
    if score is not None and not (score.dtype.kind in "fiu" and np.isfinite(score).all()):
        raise UserError(f"{prefix}unknown_score must hold finite numbers.")
    if "unknown_threshold" in arrays and score is not None:
        columns["unknown"] = score > arrays["unknown_threshold"]
    return HeldOut(
        scores if ndim == 3 else scores[None],
        labels=labels,
        ordered=bool(np.all(arrays.get("ordered", False))),
        drift_scores=arrays.get(prefix + "drift_scores"),
        **columns,
    )
