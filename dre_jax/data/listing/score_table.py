"""Predictions in a CSV: a row an example, with its label and a column for each class."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from dre_jax import terminal
from dre_jax.data.listing.cells import label_names
from dre_jax.data.listing.csv_files import LABEL_HEADERS, SPLIT_HEADERS
from dre_jax.data.listing.csv_table import (
    PATH_HEADERS,
    Row,
    header_key,
    is_header,
    read_rows,
    rows_below,
)
from dre_jax.data.targets import SPLIT_NAMES
from dre_jax.errors import UserError, abbreviated

_TRUTH_HEADERS = (
    {"truelabel", "trueclass", "ytrue", "true", "truth", "groundtruth", "actual"},
    *LABEL_HEADERS,
)
_ANY_TRUTH = frozenset().union(*_TRUTH_HEADERS)
_NO_CLASS = re.compile(r"|unnamed0|index|idx|row|input|confidence|y?pred(ict\w*|label|class)?")
_SCORE = re.compile(r"(?:(logit)s?|(p|proba?|probs|probability)|score)(?:[\W_]+(.+)|(\d*))", re.I)
_SUM_TOLERANCE = 0.01


def read_score_table(path: Path) -> dict[str, np.ndarray]:
    """The arrays that a predictions.npz would hold."""
    rows = read_rows(path, _ANY_TRUTH)
    start = next((at for at, row in enumerate(rows) if is_header(row, _ANY_TRUTH)), len(rows))
    below = rows[start + 1 :] and rows_below(path, rows[start], rows[start + 1 :])
    if not below:
        raise UserError(f"{path} needs a header with 'label' and each class, and rows below it.")
    try:
        return _arrays(rows[start].cells, below)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _arrays(header: list[str], rows: list[Row]) -> dict[str, np.ndarray]:
    keys = list(map(header_key, header))
    label = next(keys.index(key) for names in _TRUTH_HEADERS for key in keys if key in names)
    if keys[:3] == ["input", "label", "confidence"] and label == 1:
        raise UserError("its column label is the model's own answer. Add a column true_label.")
    spelt = label_names({row.cell(label) for row in rows})
    given = [spelt[row.cell(label)] or row.cell(label) for row in rows]
    columns, names, said = _class_columns(header, label, set(given))
    scores = np.array([[_number(row, c, header[c]) for c in columns] for row in rows])
    kind = _kind(scores, said)
    if len(names) == 1:
        names = ["0", "1"]
    elif len(set(map(str.casefold, names))) == len(names):  # Headers are often capitalised.
        as_labelled = {label.casefold(): label for label in given}
        names = [as_labelled.get(name.casefold(), name) for name in names]
    labels = _numbered(given, names, rows)
    if kind == "logits" and said is None and (idle := np.setdiff1d(range(len(names)), labels)).size:
        raise UserError(
            f"no label is {abbreviated(names[place] for place in idle)}, so that may be no class. "
            "Remove the column, or start each class's header with logit_."
        )
    terminal.say(f"Columns: {header[label]}, and the {kind} of {abbreviated(names)}")
    is_val = _is_val(keys, rows)
    arrays = {kind: scores[~is_val], "labels": labels[~is_val], "class_names": np.array(names)}
    return arrays | (
        {f"val_{kind}": scores[is_val], "val_labels": labels[is_val]} if any(is_val) else {}
    )


def _class_columns(
    header: list[str], label: int, labels: Collection[str]
) -> tuple[list[int], list[str], str | None]:
    """With the classes' names, and whether the headers say "logits" or "probs"."""
    known = _ANY_TRUTH | SPLIT_HEADERS | PATH_HEADERS

    def is_class(cell: str) -> bool:
        return cell in labels or not (
            header_key(cell) in known or _NO_CLASS.fullmatch(header_key(cell))
        )

    columns = [c for c, cell in enumerate(header) if c != label and is_class(cell)]
    marked = {c: match for c in columns if (match := _SCORE.fullmatch(header[c]))}
    said = None
    if marked and not any(header[column] in labels for column in columns):
        columns = list(marked)
        names = [match[3] or match[4] for match in marked.values()]
        kinds = {"logits" if m[1] else "probs" if m[2] else None for m in marked.values()}
        said = kinds.pop() if len(kinds) == 1 else None
    else:
        names = [header[column] for column in columns]
    if not columns or len(set(names)) < len(names):
        raise UserError("it needs one column for each class, such as p_cat or logit_cat.")
    return columns, names, said


def _number(row: Row, column: int, title: str) -> float:
    try:
        return float(row.cell(column).replace(",", ".").replace("−", "-"))
    except ValueError:
        raise UserError(
            f"line {row.line} has {row.cell(column)!r} under {title!r}, which is no number."
        ) from None


def _kind(scores: np.ndarray, said: str | None) -> str:
    if said or not np.all(scores >= 0):
        return said or "logits"
    sums = scores.sum(axis=1)
    if scores.shape[1] > 1 and np.allclose(sums, 1, atol=_SUM_TOLERANCE):
        return "probs"
    if (
        scores.max() <= 1
        or np.mean(abs(sums - 1) < _SUM_TOLERANCE) > 0.5
        or np.allclose(sums, 100, atol=1)
    ):
        raise UserError(
            "its scores look like probabilities, but not every row sums to 1. Mend them, or start "
            "each class's header with p_ or logit_ to say what they are."
        )
    return "logits"


def _numbered(given: Sequence[str], names: Sequence[str], rows: Sequence[Row]) -> np.ndarray:
    """Labels are the classes' names or, if no name is a number, may be their places."""
    places = {name: place for place, name in enumerate(names)}
    if places.keys().isdisjoint(given) and not any(map(str.isdecimal, names)):
        places = {str(place): place for place in places.values()}
    for row, label in zip(rows, given, strict=True):
        if label not in places:
            raise UserError(
                f"line {row.line} has the label {label!r}, which is none of {abbreviated(names)}."
            )
    return np.array([places[label] for label in given])


def _is_val(keys: list[str], rows: Sequence[Row]) -> np.ndarray:
    column = next((c for c, key in enumerate(keys) if key in SPLIT_HEADERS), None)
    if column is None:
        return np.zeros(len(rows), bool)
    splits = [SPLIT_NAMES.get(row.cell(column).lower()) for row in rows]
    for row, split in zip(rows, splits, strict=True):
        if split not in ("val", "test"):
            raise UserError(f"line {row.line} has the split {row.cell(column)!r}, not val or test.")
    if "test" not in splits:
        raise UserError("it has no rows of the test split.")
    return np.array(splits) == "val"
