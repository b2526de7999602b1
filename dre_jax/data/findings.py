"""What is amiss in a data set: copies, conflicting and doubted labels, outliers, rare classes."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dre_jax.calibration.decision import Decision
from dre_jax.calibration.held_out import HeldOut
from dre_jax.calibration.stage import Recipe, Settings
from dre_jax.data.dataset import Dataset
from dre_jax.errors import collected_warnings

ISSUES = ("conflicting_labels", "duplicate", "near_duplicate", "suspect_label", "outlier")
_JUDGING = Settings(Recipe("logit_mean", calibrator="shrunk_ts"), wrong_labels="discount")
_USUAL_WRONG_SHARE = 0.02  # Assumed of labels that show no share of their own.
_SUSPECT_CHANCE = 0.25  # Looking at a right label costs less than missing a wrong one.
_OUTLIER_SCORE = 4.0
_FEWEST_IN_CLASS, _RARE_SHARE = 10, 0.1  # Of the median class.


class Finding(NamedTuple):
    row: int
    issue: str
    # The size of a set of copies, the chance that a label is wrong, or the detector's score.
    score: float
    twin: int | None = None
    likelier: int | None = None


def find(data: Dataset, held: HeldOut | None, rows: np.ndarray) -> list[Finding]:
    """By issue, and the worst first. ``rows`` are the held-out examples' in the table."""

    def place(each: Finding) -> tuple[float, ...]:
        # Copies of one picture stay side by side.
        return ISSUES.index(each.issue), -each.score, max(each.row, each.twin or 0)

    return sorted(
        [*_copy_findings(data), *(_model_findings(held, rows) if held else ())], key=place
    )


def _copy_findings(data: Dataset) -> Iterator[Finding]:
    """Of each picture's copies, the last is taken for the original, so test images stay."""
    pictures, digests = data.examples["picture"], data.examples["digest"]
    if not pictures.all():
        return
    order = np.argsort(pictures, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(pictures[order])) + 1):
        by_label = {data.labels[row]: row for row in rows}
        by_digest = {digests[row]: row for row in rows}
        for row in rows.tolist():
            if len(by_label) > 1:
                twin = next(other for label, other in by_label.items() if label != data.labels[row])
                yield Finding(row, "conflicting_labels", len(rows), twin)
            elif by_digest[digests[row]] != row:
                yield Finding(row, "duplicate", len(rows), by_digest[digests[row]])
            elif row != rows[-1]:
                yield Finding(row, "near_duplicate", len(rows), rows[-1])


def _model_findings(held: HeldOut, rows: np.ndarray) -> Iterator[Finding]:
    labels, classes = held.labels, held.logits.shape[2]
    with collected_warnings():
        decision = Decision.unfitted(held.members, classes).fitted(
            held, _JUDGING, ("detector", "calibrator")
        )
    held, share = decision.apply(held), decision.calibrator.wrong_share or _USUAL_WRONG_SHARE
    # Bayes' rule, if labels err at random.
    given, said = held.probs[np.arange(len(labels)), labels], held.log_probs.argmax(axis=1)
    wrong = share * (1 - given) / (classes - 1)
    chances = wrong / (wrong + (1 - share) * given)
    for place in np.flatnonzero((chances > _SUSPECT_CHANCE) & (said != labels)):
        yield Finding(rows[place], "suspect_label", chances[place], likelier=said[place])
    if held.unknown_score is not None:
        for place in np.flatnonzero(held.unknown_score > _OUTLIER_SCORE):
            yield Finding(rows[place], "outlier", held.unknown_score[place])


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
        "has_sought_copies": bool(data.examples["picture"].all()),
        "counts": {issue: counts[issue] for issue in ISSUES},
        "rare_classes": _rare_classes(data.labels, data.class_names),
    }
