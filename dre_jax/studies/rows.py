"""A row's metrics, from the logits that its runs saved."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dre_jax import metrics
from dre_jax.calibration.decision import Decision
from dre_jax.calibration.held_out import HeldOut
from dre_jax.calibration.stage import Recipe, Settings
from dre_jax.config.resolved import Resolved
from dre_jax.config.study import Row, Study
from dre_jax.data.locating import locate_shift
from dre_jax.errors import UserError, collected_warnings
from dre_jax.evaluation.assessment import Metrics, headline_metrics
from dre_jax.evaluation.predictions import read_predictions
from dre_jax.pooling import softmax
from dre_jax.runs.planning.plan import Plan
from dre_jax.studies.runs import Run, corrupted_logits, refitted_logits, unknown_logits


class Draw(NamedTuple):
    measured: Metrics
    warnings: list[str]  # Of fitting the calibrator.
    probs: np.ndarray
    labels: np.ndarray
    bins: int
    unknown_probs: np.ndarray | None


def check_row(row: Row, plans: Sequence[Plan]) -> None:
    """Refuse, before anything is trained, a row that its runs cannot give."""
    if len(plans[0].trainer.data.targets) > 1:
        raise UserError(f"Row {row.name!r} has several targets, and a study compares one.")
    members = sum(plan.config.method.members for plan in plans)
    held = plans[0].trainer.data.calibration_examples
    recipe = _settings(row, plans[0].config).recipe
    last, available = max(row.members or [row.member or 0]), len(row.members) or members
    if last >= members or (row.size or 0) > available:
        raise UserError(f"Row {row.name!r} asks for more members than the {members} of its runs.")
    if recipe.order != "pool" and (row.val_size or 1) > held:
        raise UserError(f"Row {row.name!r} needs a larger validation split: set data.val_size.")
    if row.refit and not (held and row.order == "pool" and plans[0].config.data.names_slices):
        raise UserError(
            f"Row {row.name!r} refits, which needs slices, held-out data and order=pool."
        )
    if len({plan.trainer.config.data for plan in plans}) > 1:
        raise UserError(f"Row {row.name!r} joins runs whose data fields differ.")


def draws(study: Study, row: Row, runs: Sequence[Run]) -> Iterator[Draw]:
    """The row's draws for one seed."""
    config, results = runs[0].folder.read_config(), [run.folder.read_results() for run in runs]
    if len({run.folder.read_fingerprints()["data"] for run in runs}) > 1:
        raise UserError(f"Row {row.name!r} joins runs that were trained on different data.")
    stored, bins = [read_predictions(run.folder.predictions) for run in runs], config.eval.bins
    test = _joined([each.test for each in stored])
    val = _joined([each.val for each in stored if each.val]) if stored[0].val else test
    if len(stored) == 1 and stored[0].val:
        val = stored[0].val  # Folds stay folds, for the pool's temperature.
    if row.refit:
        test = replace(test, logits=np.concatenate([refitted_logits(run) for run in runs]))
    unknown = np.concatenate([unknown_logits(study, r) for r in runs]) if study.open_set else None
    corrupted = _joined([corrupted_logits(study, run) for run in runs]) if study.corrupted else None
    costs, random = (
        np.concatenate(list(map(_member_costs, results))),
        np.random.default_rng(config.seed),
    )
    places = row.members or range(len(test.logits))
    singles = places if row.each_member else [row.member]
    is_whole_run = (
        len(runs) == 1 and singles == [None] and not (row.members or row.size or row.val_size)
    )

    for single, _ in itertools.product(singles, range(row.draws)):
        members = np.sort(random.permutation(places)[: row.size])
        members = members if single is None else np.array([single])
        held = val.of_members(members).take(random.permutation(len(val.labels))[: row.val_size])
        with collected_warnings() as warned:
            unfitted = Decision.unfitted(len(members), held.logits.shape[2])
            calibrator = unfitted.fitted(held, _settings(row, config), ["calibrator"]).calibrator
        log_probs = calibrator.log_probs(test.logits[members])
        probs, unknown_probs = np.exp(log_probs), None
        measured = headline_metrics(log_probs, test.labels, bins) | {
            "ece_if_calibrated": metrics.ece_if_calibrated(probs, bins=bins),
            "confidence_gap": metrics.confidence_gap(probs, test.labels),
            "disagreement": metrics.disagreement(softmax(test.logits[members])),
        }
        keys = ("parameters", "multiply_adds", "training_seconds")
        measured |= dict(zip(keys, costs[members].sum(axis=0), strict=True))
        if stored[0].val and not row.refit:
            val_probs = calibrator.predict_proba(val.member_logits[members])
            measured["val_nll"] = metrics.nll(val_probs, val.labels)
        if (slices := stored[0].test.slices) is not None:
            measured |= _slice_measures(probs, test.labels, slices, stored[0].val)
        if corrupted:
            damaged = calibrator.predict_proba(corrupted.logits[members])
            measured["corrupted_accuracy"] = metrics.accuracy(damaged, corrupted.labels)
            measured["corrupted_ece"] = metrics.ece(damaged, corrupted.labels, bins=bins)
        if unknown is not None:
            unknown_probs = calibrator.predict_proba(unknown[members])
            measured["auroc"] = metrics.auroc(-probs.max(axis=-1), -unknown_probs.max(axis=-1))
            measured["entropy_gap"] = metrics.median_entropy_gap(probs, unknown_probs)
        if study.shift and is_whole_run and calibrator.recipe == config.eval.settings.recipe:
            mean = results[0]["shift"][locate_shift(study.shift)]["mean"]
            measured |= {"shift_accuracy": mean["accuracy"], "shift_ece": mean["ece"]}
        yield Draw(measured, warned, probs, test.labels, bins, unknown_probs)


def _slice_measures(
    probs: np.ndarray, labels: np.ndarray, slices: np.ndarray, val: HeldOut | None
) -> Metrics:
    """Of the worst class within a slice, and of a mix of them like the calibration examples'."""
    is_right = probs.argmax(axis=1) == labels
    cells = {
        cell: (slices == cell[0]) & (labels == cell[1])
        for cell in set(zip(slices, labels, strict=True))
    }
    accuracy = {cell: is_right[rows].mean() for cell, rows in sorted(cells.items())}
    worst = min(accuracy, key=accuracy.__getitem__)
    gap = probs[cells[worst]].max(axis=1).mean() - accuracy[worst]
    measured = {"worst_slice_accuracy": accuracy[worst], "worst_slice_gap": gap}
    if val is None or val.slices is None:
        return measured
    usual = [accuracy[cell] for cell in zip(val.slices, val.labels, strict=True) if cell in cells]
    return measured | {"usual_mix_accuracy": np.mean(usual)}


def _settings(row: Row, config: Resolved) -> Settings:
    settings = config.eval.settings
    recipe = {name: getattr(row, name) or getattr(settings.recipe, name) for name in Recipe._fields}
    # A row that names its method gets it as it was published.
    return Settings.of("ignore" if row.order or row.calibrator else settings.wrong_labels, **recipe)


def _joined(parts: Sequence[HeldOut]) -> HeldOut:
    logits = np.concatenate([part.member_logits for part in parts])
    return HeldOut(logits, labels=parts[0].labels, weights=parts[0].weights)


def _member_costs(results: Metrics) -> np.ndarray:
    """For each member: kept parameters, kept multiply-adds, and its share of the training time."""
    layers = results["sparsity"]["layers"]
    kept = np.array([layer["kept"] for layer in layers])
    unmasked = results["cost"]["parameters"]["dense"] - sum(layer["weights"] for layer in layers)
    uses = np.array([layer["multiply_adds"] // layer["weights"] for layer in layers])
    seconds = np.full(kept.shape[1], results["training"]["seconds"] / kept.shape[1])
    return np.column_stack([kept.sum(axis=0) + unmasked, uses @ kept, seconds])
