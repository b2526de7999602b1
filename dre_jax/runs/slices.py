"""Metrics by slice, and what found slices say of shortcuts."""

from typing import Any

import numpy as np
import scipy

from dre_jax.calibration.decision import Decision
from dre_jax.calibration.stage import HeldOut
from dre_jax.data.slices import PARTS, Slicing

Entry = dict[str, Any]
_MOST_CELLS = 500
_PURE = 0.85  # The share of one class at which a slice all but predicts it.
_FEWEST_EXCEPTIONS = 8
_COVERED = 0.8  # The share of the examples that are in such slices.
# Of a cluster's exceptions, some only lie on the wrong side of its edge, and are answered well.
_MISLED = {"slices": 1 / 2, "clusters": 1 / 3}
_BY_CHANCE = 0.01


def slice_metrics(held: HeldOut, decision: Decision) -> dict[str, list[Entry]]:
    """Of each slice, and of each class within one. The least accurate come first."""
    if held.slices is None:
        return {"slices": [], "cells": []}
    is_right = held.is_right
    confidence = held.probs.max(axis=1)
    sets = decision.conformal.predict_sets(held.logits) if decision.conformal else None
    flagged = decision.catching and decision.catching.apply(held, decision.rule).flagged

    def measure(rows: np.ndarray, **identity: Any) -> Entry:
        right = held.share(is_right, rows)
        assert right is not None
        return identity | {
            "examples": right["of"],
            "accuracy": right["share"],
            "interval": right["interval"],
            "missed": right["of"] - right["count"],
            "confidence": confidence[rows].mean(),
            "coverage": None if sets is None else held.share(_of_label(sets, held), rows),
            "flagged": None if flagged is None else held.share(flagged, rows),
        }

    names, slices = np.unique(held.slices, return_inverse=True)
    by_slice = [measure(slices == at, name=str(name)) for at, name in enumerate(names)]
    cells, sizes = np.unique(np.c_[slices, held.labels], axis=0, return_counts=True)
    by_cell = [
        measure((slices == at) & (held.labels == label), name=str(names[at]), label=label)
        for at, label in cells[np.argsort(-sizes, kind="stable")[:_MOST_CELLS]]
    ]
    named = {"slices": by_slice, "cells": by_cell}
    return {key: sorted(each, key=lambda e: e["accuracy"]) for key, each in named.items()}


def shortcut(val: HeldOut) -> tuple[Entry, np.ndarray] | None:
    """Slices that all but predict the label, if the exceptions to them are mostly wrong.

    With the rows of those exceptions. Named slices are tried before found ones.
    """
    found = None if val.found_slices is None else val.found_slices // PARTS
    for kind, slices in (("slices", val.slices), ("clusters", found)):
        if slices is None:
            continue
        slices = np.unique(slices, return_inverse=True)[1]
        counts = Slicing.of(slices, val.labels, val.logits.shape[2]).counts
        usual = counts.argmax(axis=1)
        is_pure = counts.max(axis=1) >= _PURE * counts.sum(axis=1)
        # Where one class is that common everywhere, a slice tells nothing.
        is_pure &= len(set(usual[is_pure])) > 1
        is_exception = is_pure[slices] & (val.labels != usual[slices])
        is_misled = is_exception & (val.likeliest == usual[slices])
        is_common = is_pure[slices].mean() >= _COVERED and is_exception.sum() >= _FEWEST_EXCEPTIONS
        if is_common and is_misled.sum() > _MISLED[kind] * is_exception.sum():
            entry = {"kind": kind, "exceptions": is_exception.sum(), "wrong": is_misled.sum()}
            entry["purity"] = 1 - is_exception.sum() / is_pure[slices].sum()
            return entry, np.flatnonzero(is_misled)
    return None


def weak_slice(val: HeldOut) -> tuple[Entry, np.ndarray] | None:
    """The found slice that is most clearly less accurate than the rest, if any is, and its rows."""
    if val.found_slices is None:
        return None
    is_right = val.is_right
    found = val.found_slices
    names = np.unique(found)

    def chance(name: int) -> float:
        own = val.share(~is_right, found == name)
        assert own is not None
        wrong = np.floor(own["share"] * own["independent"] + 1e-9)
        return float(scipy.stats.binom.sf(wrong - 1, own["independent"], 1 - is_right.mean()))

    weakest = min(names, key=chance)
    if chance(weakest) * len(names) >= _BY_CHANCE:
        return None
    rows = val.found_slices == weakest
    entry = {"accuracy": val.share(is_right, rows), "of_others": val.share(is_right, ~rows)}
    return entry, np.flatnonzero(rows)


def robustness_cost(val: HeldOut) -> Entry | None:
    """The accuracy on the training mix, and what it would be if the slice could be used."""
    if val.trained_slices is None:
        return None
    slicing = Slicing.of(val.trained_slices, val.labels, val.logits.shape[2])
    informed = (val.log_probs + slicing.offsets[slicing.slices]).argmax(axis=1)
    return {"accuracy": val.is_right.mean(), "with_slices": np.mean(informed == val.labels)}


def _of_label(sets: np.ndarray, held: HeldOut) -> np.ndarray:
    return sets[np.arange(len(sets)), held.labels]
