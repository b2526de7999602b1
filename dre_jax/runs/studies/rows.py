"""A row's metrics, from the logits that its runs saved."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dre_jax import metrics
from dre_jax.calibration.calibrator import Calibrator
from dre_jax.calibration.stage import HeldOut, Recipe, Settings
from dre_jax.config.schema import Resolved
from dre_jax.data.loading import locate_shift
from dre_jax.errors import UserError, collected_warnings
from dre_jax.pooling import pool_transformed, softmax
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.metrics import Metrics, headline_metrics
from dre_jax.runs.planning.plan import Plan
from dre_jax.runs.predictions import read_predictions
from dre_jax.runs.studies.file import Row, Study
from dre_jax.runs.studies.runs import Run, other_logits, other_sets

_COSTS = ("parameters", "multiply_adds", "training_seconds", "file_bytes")


class Draw(NamedTuple):
    measured: Metrics
    warnings: list[str]  # Of fitting the calibrator.
    probs: np.ndarray
    labels: np.ndarray
    bins: int
    unknown_probs: np.ndarray | None


def check_row(row: Row, plans: Sequence[Plan]) -> None:
    """Refuse, before anything is trained, a row that its runs cannot give."""
    members = sum(plan.config.method.members for plan in plans)
    held = plans[0].trainer.data.calibration_examples
    recipe = _settings(row, plans[0].config).recipe
    last = max(row.members or [row.member or 0])
    available = len(row.members) or members
    if last >= members or (row.size or 0) > available:
        raise UserError(f"Row {row.name!r} asks for more members than the {members} of its runs.")
    if recipe.order != "pool" and (row.val_size or 1) > held:
        raise UserError(f"Row {row.name!r} needs a larger validation split: set data.val_size.")
    if len({plan.trainer.config.data for plan in plans}) > 1:
        raise UserError(f"Row {row.name!r} joins runs whose data fields differ.")


def draws(study: Study, row: Row, runs: Sequence[Run]) -> Iterator[Draw]:
    """The row's draws for one seed. Metrics are means over the targets, and plots the first's."""
    if len({run.folder.read_fingerprints()["data"] for run in runs}) > 1:
        raise UserError(f"Row {row.name!r} joins runs that were trained on different data.")
    parts = zip(*(run.folder.parts() for run in runs), strict=True)
    for each in zip(*(_target_draws(study, row, folders) for folders in parts), strict=True):
        shared = [key for key in each[0].measured if all(key in draw.measured for draw in each)]
        measured = {key: np.mean([draw.measured[key] for draw in each]) for key in shared}
        yield each[0]._replace(measured=measured)


def _target_draws(study: Study, row: Row, folders: Sequence[RunFolder]) -> Iterator[Draw]:
    config = folders[0].read_config()
    bins = config.eval.bins
    stored = [read_predictions(folder.predictions) for folder in folders]
    test = _joined([each.test for each in stored])
    val = _joined([each.val for each in stored if each.val]) if stored[0].val else test
    others = {
        name: _joined([other_logits(study, name, f) for f in folders]) for name in other_sets(study)
    }
    costs = np.concatenate(
        [_member_costs(RunFolder(folder.path).read_results()) for folder in folders]
    )
    random = np.random.default_rng(config.seed)
    places = row.members or range(len(test.logits))
    singles = places if row.each_member else [row.member]
    is_whole_run = (
        len(folders) == 1 and singles == [None] and not (row.members or row.size or row.val_size)
    )

    for single, _ in itertools.product(singles, range(row.draws)):
        members = np.sort(random.permutation(places)[: row.size])
        members = members if single is None else np.array([single])
        held = val.of_members(members).take(random.permutation(len(val.labels))[: row.val_size])
        with collected_warnings() as warned:
            calibrator = Calibrator.fit(held, _settings(row, config))
        log_probs = calibrator.log_probs(test.logits[members])
        probs = np.exp(log_probs)
        measured = headline_metrics(log_probs, test.labels, bins) | {
            "ece_if_calibrated": metrics.ece_if_calibrated(probs, bins=bins),
            "confidence_gap": metrics.confidence_gap(probs, test.labels),
            "disagreement": metrics.disagreement(softmax(test.logits[members])),
        }
        plain = metrics.ece(
            np.exp(pool_transformed(test.logits[members], calibrator.pooling)),
            test.labels,
            bins=bins,
        )
        measured |= {} if calibrator.order == "pool" else {"uncalibrated_ece": plain}
        measured |= dict(zip(_COSTS, costs[members].sum(axis=0), strict=True))
        if stored[0].val:
            measured["val_nll"] = metrics.nll(
                calibrator.predict_proba(val.member_logits[members]), val.labels
            )
        if test.slices is not None:
            measured |= _slice_measures(probs, test.labels, test.slices, stored[0].val)
        seen = {
            name: calibrator.predict_proba(each.logits[members]) for name, each in others.items()
        }
        if "corrupted" in seen:
            damaged = headline_metrics(
                np.log(seen["corrupted"] + 1e-300), others["corrupted"].labels, bins
            )
            measured |= {f"corrupted_{key}": damaged[key] for key in ("accuracy", "ece", "nll")}
        if "unknown" in seen:
            measured["auroc"] = metrics.auroc(-probs.max(axis=-1), -seen["unknown"].max(axis=-1))
            measured["entropy_gap"] = metrics.median_entropy_gap(probs, seen["unknown"])
        if study.shift and is_whole_run and calibrator.recipe == config.eval.settings.recipe:
            mean = folders[0].read_results()["shift"][locate_shift(study.shift)]["mean"]
            measured |= {"shift_accuracy": mean["accuracy"], "shift_ece": mean["ece"]}
        yield Draw(measured, warned, probs, test.labels, bins, seen.get("unknown"))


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
    """One run's folds stay folds, for the pool's temperature."""
    if len(parts) == 1:
        return parts[0]
    return replace(
        parts[0], logits=np.concatenate([part.member_logits for part in parts]), ensemble_size=None
    )


def _member_costs(results: Metrics) -> np.ndarray:
    """For each member: kept parameters, kept multiply-adds, and its share of the time and file."""
    layers = results["sparsity"]["layers"]
    kept = np.array([layer["kept"] for layer in layers])
    unmasked = results["cost"]["parameters"]["dense"] - sum(layer["weights"] for layer in layers)
    uses = np.array([layer["multiply_adds"] // layer["weights"] for layer in layers])
    shared = np.full(
        (kept.shape[1], 2), [results["training"]["seconds"], results["cost"]["file_bytes"]]
    )
    return np.column_stack([kept.sum(axis=0) + unmasked, uses @ kept, shared / kept.shape[1]])
