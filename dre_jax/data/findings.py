"""What is amiss in a data set: copies, doubted labels, blank images, outliers, rare classes."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dre_jax.calibration.decision import Decision
from dre_jax.calibration.stage import HeldOut, Recipe, Settings
from dre_jax.data.dataset import Dataset
from dre_jax.data.decoding.formats import UnreadableImage, read_header
from dre_jax.data.splitting.copies import Thumbnails, sharpness
from dre_jax.errors import collected_warnings
from dre_jax.pooling import softmax

ISSUES = ("conflicting_labels", "duplicate", "near_duplicate", "blank", "suspect_label", "outlier")
_JUDGING = Settings(Recipe("logit_mean", calibrator="shrunk_ts"), wrong_labels="discount")
_USUAL_WRONG_SHARE = 0.02  # Assumed of labels that show no share of their own.
_SUSPECT_CHANCE = 0.25  # Looking at a right label costs less than missing a wrong one.
_FOUND_SHARE = 0.25
_OUTLIER_SCORE = 4.0
_BLANK_RANGE = 6  # Grey levels in a thumbnail, which averages a sensor's noise away.
# Of the median class.
_FEWEST_IN_CLASS = 10
_RARE_SHARE = 0.1


class Finding(NamedTuple):
    row: int
    issue: str
    # The size of a set of copies, how even an image is, the chance that a label is wrong, or the
    # detector's score.
    score: float
    twin: int | None = None
    likelier: int | None = None
    likelier_chance: float | None = None


def find(data: Dataset, held: HeldOut | None, rows: np.ndarray) -> list[Finding]:
    """By issue, and the worst first. ``rows`` are the held-out examples' in the table."""

    def place(each: Finding) -> tuple[float, ...]:
        # Copies of one picture stay side by side.
        return ISSUES.index(each.issue), -each.score, max(each.row, each.twin or 0)

    of_pixels = [*_copy_findings(data), *_blank_findings(data)] if _is_searched(data) else []
    return sorted([*of_pixels, *(_model_findings(held, rows) if held else ())], key=place)


def _is_searched(data: Dataset) -> bool:
    return bool(data.examples["picture"].all())


def _copy_findings(data: Dataset) -> Iterator[Finding]:
    """Of a picture's copies the best stays, and among equals the last, which favours the test's."""
    pictures = data.examples["picture"]
    digests = data.examples["digest"]
    labels = data.labels
    order = np.argsort(pictures, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(pictures[order])) + 1):
        rows = places.tolist()
        if len(set(digests[rows])) > 1:
            rows.sort(key=lambda row: _quality(data, row))
        by_label = {labels[row]: row for row in rows}
        exact = {(digests[row], labels[row]): row for row in rows}
        for row in rows:
            others = [label for label in by_label if label != labels[row]]
            if others:
                same = (exact[digests[row], n] for n in others if (digests[row], n) in exact)
                yield Finding(row, "conflicting_labels", len(rows), next(same, by_label[others[0]]))
            elif (twin := exact[digests[row], labels[row]]) != row:
                yield Finding(row, "duplicate", len(rows), twin)
            elif row != rows[-1]:
                yield Finding(row, "near_duplicate", len(rows), rows[-1])


def _quality(data: Dataset, row: int) -> tuple[float, ...]:
    try:
        path = data.examples["input"][row]
        header = read_header(path)
    except UnreadableImage:  # It came as an array.
        image = next(data.images([row]))
        return 0, sharpness(image, min(image.shape[:2]))
    return header.height * header.width, Path(path).stat().st_size


def _blank_findings(data: Dataset) -> Iterator[Finding]:
    greys = Thumbnails.of(b for split in data.splits().values() for b in split.blocks()).greys
    ranges = np.ptp(greys, axis=(1, 2))
    for row in np.flatnonzero(ranges <= _BLANK_RANGE).tolist():
        yield Finding(row, "blank", 1 - ranges[row] / 255)


def _model_findings(held: HeldOut, rows: np.ndarray) -> Iterator[Finding]:
    labels = held.labels
    classes = held.logits.shape[2]
    held = held.of_members([0]) if held.out_of_fold else held  # No pool judges them.
    with collected_warnings():
        decision = Decision.unfitted(held.members, classes).fitted(
            held, _JUDGING, ("detector", "calibrator")
        )
    held = decision.apply(held)
    share = decision.calibrator.wrong_share or _USUAL_WRONG_SHARE
    # Bayes' rule, if labels err at random. The classes count as equally common, or the wrong labels
    # of a common one would seem to outnumber all of a rare one.
    counts = np.bincount(labels, minlength=classes)
    probs = softmax(held.log_probs - np.log(counts + 1)[None])
    given = probs[np.arange(len(labels)), labels]
    said = probs.argmax(axis=1)
    wrong = share * (1 - given) / (classes - 1)
    chances = wrong / (wrong + (1 - share) * given)
    # A model that cannot find a class is no judge of it.
    found = np.bincount(labels, said == labels, classes)
    is_judged = (counts >= _FEWEST_IN_CLASS) & (found >= _FOUND_SHARE * counts)
    scores = np.zeros(len(labels)) if held.unknown_score is None else held.unknown_score
    is_doubted = (chances > _SUSPECT_CHANCE) & (said != labels) & is_judged[labels]
    for place in np.flatnonzero(is_doubted & (scores <= _OUTLIER_SCORE)):
        of_likelier = chances[place] * probs[place].max() / (1 - given[place])
        yield Finding(rows[place], "suspect_label", chances[place], None, said[place], of_likelier)
    for place in np.flatnonzero(scores > _OUTLIER_SCORE):
        yield Finding(rows[place], "outlier", scores[place])


def _rare_classes(labels: np.ndarray, class_names: Sequence[str]) -> list[tuple[str, int]]:
    counts = np.bincount(labels, minlength=len(class_names))
    enough = max(_FEWEST_IN_CLASS, _RARE_SHARE * np.median(counts))
    rarest = np.argsort(counts, kind="stable")
    return [(class_names[label], int(counts[label])) for label in rarest if counts[label] < enough]


def summary(findings: Sequence[Finding], data: Dataset, judged: int) -> dict[str, Any]:
    """``judged`` examples had a held-out prediction."""
    counts = collections.Counter(each.issue for each in findings)
    return {
        "examples": len(data.examples),
        "judged": judged,
        "has_sought_copies": _is_searched(data),
        "counts": {issue: counts[issue] for issue in ISSUES},
        "rare_classes": _rare_classes(data.labels, data.class_names),
    }
