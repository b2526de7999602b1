"""From logits to the metrics of results.json. Everything fitted sees validation data only."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dre_jax import metrics
from dre_jax.calibration import Calibrator, ConformalSets
from dre_jax.calibration.calibrator import fit_recipe
from dre_jax.calibration.decision import DETECTION, STAGES, Decision
from dre_jax.calibration.maps import MAPS
from dre_jax.calibration.stage import HeldOut, Recipe, Settings
from dre_jax.data.targets import Target, grade_number
from dre_jax.errors import collected_warnings
from dre_jax.metrics.sampling import (
    calibrated_eces,
    classwise_ece_if_calibrated,
    independent_count,
)
from dre_jax.pooling import POOLINGS, log_softmax, pool_transformed, softmax
from dre_jax.runs.folder import RESULTS_VERSION
from dre_jax.runs.predictions import Predictions
from dre_jax.runs.promises import broken_promises, catch_metrics, rule_metrics, threshold_metrics
from dre_jax.runs.slices import slice_metrics
from dre_jax.threads import side_by_side

Metrics = dict[str, Any]

_UNFITTED = tuple(Recipe(pooling, "pool") for pooling in POOLINGS)
_FITTED = (
    Recipe(order="calibrate_then_pool"),
    Recipe(order="joint"),
    *(Recipe(calibrator=calibrator) for calibrator in MAPS),
    *(Recipe(pooling) for pooling in POOLINGS if pooling != "prob_mean"),
)
_ENSEMBLE_SIZES = (1, 2, 4, 8, 15, 30)
_SUBSETS_PER_SIZE = 5


def decide(predictions: Predictions, settings: Settings, old: Decision | None = None) -> Decision:
    """All stages after the detector's, which stay those of ``old``."""
    members, _, classes = predictions.test.logits.shape
    unfitted = Calibrator(*settings.recipe, members, classes)
    decision = Decision(unfitted, **{n: getattr(old, n) for n in ("clusters", *DETECTION) if old})
    with collected_warnings():  # `assess` reports them.
        val = predictions.val
        return decision.fitted(val, settings, STAGES.keys() - DETECTION) if val else decision


def assess(predictions: Predictions, decision: Decision, bins: int) -> Metrics:
    """The decision on the test split, beside every other way to pool and calibrate."""
    test = decision.apply(predictions.test)
    val = predictions.val
    recipe = decision.calibrator.recipe
    recipes = {each.name: each for each in (*_UNFITTED, *(_FITTED if val else ()), recipe)}
    fitted = {}
    notes = {}
    method = recipe.name
    for name, each in recipes.items():
        with collected_warnings() as notes[name]:
            fitted[name] = fit_recipe(each, val.weighed() if val else test)
    # The plain method stays in the table beside it.
    if decision.calibrator.wrong_share:
        method += "_wrong_labels"
        fitted[method] = decision.calibrator
        notes[method] = []

    def measure(name: str) -> Metrics:
        calibrator = fitted[name]
        return (
            calibrator.recipe._asdict()
            | {"temperature": calibrator.temperature, "notes": notes[name]}
            | {"wrong_share": calibrator.wrong_share, "discounted": calibrator.is_discounted}
            | all_metrics(
                calibrator.log_probs(test.logits),
                test.labels,
                bins,
                intervals=True,
                groups=test.groups,
            )
        )

    methods = dict(zip(fitted, side_by_side(measure, fitted), strict=True))
    is_tested_on_val = bool(val and np.array_equal(val.member_logits, test.logits))
    with collected_warnings():  # They would be about parts of the ensemble, and mislead.
        by_size = _by_ensemble_size(predictions, recipe.pooling, bins)
        member_nlls = [] if is_tested_on_val or not val else _member_nlls(test, val, recipe)
    return {
        "format_version": RESULTS_VERSION,
        "bins": bins,
        "class_names": predictions.class_names,
        "method": method,
        "val_examples": len(val.labels) if val else 0,
        "out_of_fold": bool(val and val.out_of_fold),
        "val_accuracy": val and _accuracy(decision.apply(val)),
        "is_tested_on_val": is_tested_on_val,
        "test": split_metrics(test, methods[method], decision, bins, predictions.class_names)
        | {"best_member_nll": min(member_nlls) if member_nlls[1:] else None},
        "held_out_classes": held_out_classes(
            [test, decision.apply(val)] if val and not is_tested_on_val else [test]
        ),
        "methods": methods,
        "ensemble_size": by_size,
        "thresholds": threshold_metrics(decision, test),
    }


def joined_results(targets: Sequence[Target], results: Sequence[Metrics]) -> Metrics:
    """Of several targets, from each one's own."""
    named: list[Metrics] = [
        own | {"name": s.name, "kind": s.kind} for s, own in zip(targets, results, strict=True)
    ]
    labels = [each["test"]["classes"][1] for each in named if each["kind"] == "label"]
    tested = [each for each in labels if each["average_precision"] is not None]
    means = {
        f"mean_{key}": np.mean([each[key] for each in tested]) if tested else None
        for key in ("average_precision", "f1")
    }
    return {"format_version": RESULTS_VERSION, **means, "targets": named}


def split_metrics(
    held: HeldOut, ensemble: Metrics, decision: Decision, bins: int, names: Sequence[str]
) -> Metrics:
    """One labelled split's entry in results.json."""
    logits = held.logits
    labels = held.labels
    classes = class_metrics(held)
    members = side_by_side(
        lambda z: all_metrics(log_softmax(z.astype(np.float64)), labels, bins, groups=held.groups),
        logits,
    )
    member_probs = np.empty_like(logits)
    for index, member in enumerate(logits):
        member_probs[index] = softmax(member)
    return {
        "examples": len(labels),
        **slice_metrics(held, decision),
        "untested_classes": np.setdiff1d(range(logits.shape[2]), labels),
        "largest_class_share": np.bincount(labels).max() / len(labels),
        "ensemble": ensemble,
        "members": members,
        "disagreement": metrics.disagreement(member_probs),
        "mutual_information": metrics.mutual_information(member_probs).mean(),
        "deviation_decomposition": metrics.deviation_decomposition(member_probs, labels),
        "conformal": decision.conformal and _conformal_metrics(decision.conformal, held),
        "classes": classes,
        **({"grades": grade_metrics(held, names)} if held.ordered else {}),
        "catches": catch_metrics(decision.catching, held, classes) if decision.catching else [],
        "rule": rule_metrics(decision, held),
        "broken_promises": broken_promises(decision, held),
        "unknown_warning": (
            held.unknown is not None and decision.warning(held.unknown, held.drift_scores)
        )
        or None,
        "drift": decision.drift_of(held.drift_scores),
    }


def _accuracy(held: HeldOut) -> Metrics | None:
    return held.share(held.is_right)


def headline_metrics(log_probs: np.ndarray, labels: np.ndarray, bins: int) -> Metrics:
    probs = np.exp(log_probs)
    return {
        "accuracy": metrics.accuracy(probs, labels),
        "ece": metrics.ece(probs, labels, bins=bins),
        "nll": metrics.nll(probs, labels),
        "brier": metrics.brier(probs, labels),
    }


def all_metrics(
    log_probs: np.ndarray,
    labels: np.ndarray,
    bins: int,
    intervals: bool = False,
    groups: np.ndarray | None = None,
) -> Metrics:
    probs = np.exp(log_probs)
    if_calibrated = calibrated_eces(probs, bins, "equal_width", groups=groups)
    measured = headline_metrics(log_probs, labels, bins) | {
        "ece_if_calibrated": if_calibrated.mean(),
        "ece_if_calibrated_95": np.quantile(if_calibrated, 0.95),
        "ece_equal_mass": metrics.ece(probs, labels, bins=bins, binning="equal_mass"),
        "ece_equal_mass_if_calibrated": calibrated_eces(
            probs, bins, "equal_mass", 0, groups
        ).mean(),
        "classwise_ece": metrics.classwise_ece(probs, labels, bins=bins),
        "classwise_ece_if_calibrated": classwise_ece_if_calibrated(probs, bins, groups),
        "max_calibration_error": metrics.max_calibration_error(probs, labels, bins=bins),
        "confidence_gap": metrics.confidence_gap(probs, labels),
        "deviation_from_calibration": metrics.deviation_from_calibration(probs, labels),
        "top5_accuracy": metrics.top_k_accuracy(probs, labels),
        "entropy": metrics.entropy(probs).mean(),
        "aurc": metrics.aurc(probs, labels),
    }
    if intervals:
        measured["independent"] = len(labels) if groups is None else independent_count(groups)
        measured["intervals"] = metrics.bootstrap_intervals(probs, labels, bins=bins, groups=groups)
    return measured


def _conformal_metrics(conformal: ConformalSets, held: HeldOut) -> Metrics:
    by_kind: Metrics = {"target": conformal.coverage}
    counts = np.bincount(held.labels)
    for kind in conformal.limits:
        sets = conformal.predict_sets(held.logits, kind)
        holds = sets[np.arange(len(sets)), held.labels]
        by_kind[kind] = {
            "coverage": holds.mean(),
            "worst_class": np.min(np.bincount(held.labels, holds)[counts > 0] / counts[counts > 0]),
            "size": sets.sum(axis=-1).mean(),
            "empty": (~sets.any(axis=-1)).mean(),
        }
    return by_kind


def _by_ensemble_size(predictions: Predictions, pooling: str, bins: int) -> Metrics:
    """For pooling with and without a temperature: each size's mean and deviation over subsets."""
    test = predictions.test
    val = predictions.val
    members = len(test.logits)
    sizes = [*(size for size in _ENSEMBLE_SIZES if size < members), members]
    recipes = [Recipe(pooling, "pool"), *([Recipe(pooling)] if val else [])]

    def measure(subset: list[int] | slice) -> list[Metrics]:
        pooled = [pool_transformed(test.logits[subset], pooling)]
        if val:
            pooled.append(fit_recipe(recipes[1], val.of_members(subset).weighed()).after(pooled[0]))
        return [headline_metrics(log_probs, test.labels, bins) for log_probs in pooled]

    def summary(size: int, runs: list[Metrics]) -> Metrics:
        columns = {name: [run[name] for run in runs] for name in runs[0]}
        spread = {f"{name}_deviation": np.std(values) for name, values in columns.items()}
        return {"size": size} | {name: np.mean(v) for name, v in columns.items()} | spread

    by_size = {size: side_by_side(measure, _subsets(members, size)) for size in sizes}
    return {
        recipe.name: [summary(size, [run[at] for run in runs]) for size, runs in by_size.items()]
        for at, recipe in enumerate(recipes)
    }


def _subsets(members: int, size: int) -> list[list[int] | slice]:
    if size == members:
        return [slice(None)]
    if math.comb(members, size) <= _SUBSETS_PER_SIZE + 1:
        return [list(subset) for subset in itertools.combinations(range(members), size)]
    random = np.random.default_rng(size)
    return [random.permutation(members)[:size].tolist() for _ in range(_SUBSETS_PER_SIZE)]


def class_metrics(held: HeldOut) -> list[dict[str, Any]]:
    """A figure that these examples cannot give is None."""
    said = held.likeliest
    classes = held.log_probs.shape[1]

    def measure(label: int) -> dict[str, Any]:
        is_own = held.labels == label
        is_said = said == label
        scores = held.log_probs[:, label]
        auroc = _auroc(scores, is_own)
        others = np.bincount(said[is_own & ~is_said], minlength=classes)
        return {
            "recall": held.share(is_said, is_own),
            "precision": held.share(is_own, is_said),
            "auroc": auroc,
            "average_precision": None
            if auroc is None
            else metrics.average_precision(scores[~is_own], scores[is_own]),
            "f1": 2 * np.sum(is_own & is_said) / max(1, is_own.sum() + is_said.sum()),
            "taken_for": [others.argmax(), others.max()] if others.any() else None,
        }

    return [measure(label) for label in range(classes)]


def held_out_classes(parts: Sequence[HeldOut]) -> list[Metrics]:
    """Over all held-out examples, since a rare class has few in any one split."""
    labels = np.concatenate([part.labels for part in parts])
    log_probs = np.concatenate([part.log_probs for part in parts])
    scores = [part.unknown_score for part in parts]
    said = log_probs.argmax(axis=1)
    return [
        {
            "label": label,
            "of": np.sum(labels == label),
            "found": np.sum(said[labels == label] == label),
            "auroc": _auroc(log_probs[:, label], labels == label),
            "unknown_auroc": None
            if scores[-1] is None
            else _auroc(np.concatenate(scores), labels == label),
        }
        for label in range(log_probs.shape[1])
    ]


def _member_nlls(test: HeldOut, val: HeldOut, recipe: Recipe) -> list[float]:
    """Of each alone, calibrated as the pool is."""
    alone = (fit_recipe(recipe, val.of_members([at]).weighed()) for at in range(len(test.logits)))
    return [
        metrics.nll(np.exp(calibrator.log_probs(logits[None])), test.labels)
        for calibrator, logits in zip(alone, test.logits, strict=True)
    ]


def grade_metrics(held: HeldOut, names: Sequence[str]) -> dict[str, float]:
    """By the grades' numbers, in their smallest step. Kappa is Cohen's, with quadratic weights."""
    values = np.array([grade_number(name) or 0 for name in names])
    values = (
        values / np.diff(values).min() if np.all(np.diff(values) > 0) else np.arange(len(names))
    )
    said = values[held.likeliest]
    labels = values[held.labels]
    by_chance = said.var() + labels.var() + (said.mean() - labels.mean()) ** 2
    return {
        "mean_absolute_error": np.mean(abs(said - labels)),
        "within_one": np.mean(abs(said - labels) < 1.001),
        "kappa": 1 - np.mean((said - labels) ** 2) / (by_chance or 1),
    }


def _auroc(scores: np.ndarray, is_own: np.ndarray) -> float | None:
    has_both = is_own.any() and not is_own.all()
    return metrics.auroc(scores[~is_own], scores[is_own]) if has_both else None
