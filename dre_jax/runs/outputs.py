"""The stages after training: predict, calibrate, measure, and write the run's files."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.calibration.decision import Decision
from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import HeldOut
from dre_jax.core.algorithm import State
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.data.findings import find, summary
from dre_jax.data.loading import SMALLEST_PHOTO
from dre_jax.data.targets import columns, qualified_names, rule_names
from dre_jax.errors import UserError
from dre_jax.files import to_plain, write_csv, write_json
from dre_jax.inference.cost import cost, sparsity
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.model_file import save_model
from dre_jax.inference.prediction import FittedTarget, queries
from dre_jax.methods.table import is_robust, member_lams, method_entry
from dre_jax.models.backbones import Backbone
from dre_jax.optional import reports
from dre_jax.runs.choosing import kept_members
from dre_jax.runs.folder import RECORDED, RunFolder
from dre_jax.runs.metrics import Metrics, assess, decide, headline_metrics, joined_results
from dre_jax.runs.planning.plan import Plan
from dre_jax.runs.predictions import Predictions, read_predictions, write_predictions
from dre_jax.runs.scoring import answered, scored
from dre_jax.runs.slices import robustness_cost, shortcut, weak_slice

_EVALUATIONS = ("evaluations", "shift", "open_set")  # What `evaluate` adds to the results.
_OF_TRAINING = ("training", "sparsity", "cost", "teacher")
_HEADER = ("input", "split", "label", "prediction", "confidence", "held_out")


def finalize(
    plan: Plan, state: State, history: list[dict[str, Any]], folder: RunFolder | None
) -> Ensemble:
    """The ensemble of a state, which may be from before the last step."""
    trainer = plan.trainer
    data = plan.trainer.data
    table = plan.trainer.timetable
    begun = table.epochs[: -(-int(state.step) // table.steps_per_epoch)]
    trained = {slot for epoch in begun for slot in table.slots(epoch.phase)}
    count = len(trained) if state.step < table.steps else None
    members, kept = kept_members(plan, trainer.final_variables(state)[:count])
    ensemble = plan.ensemble(members)
    is_rebuilt = folder and folder.is_trained_in_full() and not folder.stale_stage(plan.config)
    detection, predictions = scored(ensemble, trainer)
    ensemble = _decided(plan, ensemble, detection, predictions)
    if folder:  # Before anything that is only for the report.
        _write_predictions(folder, predictions)
        save_model(ensemble, folder.model)
    training = {
        "examples": len(data.train),
        "epochs": len(begun),
        "kept": kept,
        "is_pretrained": plan.config.model.pretrained is not None,
        "seconds": round(sum(record["seconds"] for record in history), 1),
    }
    is_photos = min(data.train.image_shape[:2]) >= SMALLEST_PHOTO
    if is_photos and isinstance(plan.backbone, Backbone) and "model.name" in plan.chosen:
        training["photos_from_scratch"] = True
    if state.step < table.steps:
        training["stopped_at"] = {"step": state.step, "of": table.steps}
    of_run = {"training": training, "sparsity": sparsity(ensemble), "cost": cost(ensemble)}
    of_run |= {"teacher": plan.teacher.metrics} if plan.teacher else {}
    results = _finished(plan, folder, ensemble, predictions, of_run, bool(is_rebuilt))
    return dataclasses.replace(ensemble, results=results)


def redo(plan: Plan, folder: RunFolder, stage: str) -> None:
    """From that stage on, with the members or the logits that the run saved."""
    ensemble = folder.read_model(plan.trainer.code.module)
    old = folder.read_results()
    is_rebuilt = folder.stale_stage(plan.config) is None
    if stage == "scoring":
        decision, predictions = scored(plan.ensemble(ensemble.members), plan.trainer)
        _write_predictions(folder, predictions)
    else:
        decision = ensemble.targets[0].decision
        predictions = [read_predictions(part.predictions) for part in folder.parts()]
    ensemble = _decided(plan, ensemble, decision, predictions)
    of_run = {key: old[key] for key in _OF_TRAINING if key in old}
    if stage != "evaluation":
        save_model(ensemble, folder.model)
        of_run["cost"]["file_bytes"] = folder.model.stat().st_size
    _finished(plan, folder, ensemble, predictions, of_run, is_rebuilt, stage != "evaluation")


def _write_predictions(folder: RunFolder, predictions: Sequence[Predictions]) -> None:
    for part, each in zip(folder.parts(len(predictions)), predictions, strict=True):
        part.predictions.parent.mkdir(parents=True, exist_ok=True)
        write_predictions(each, part.predictions)


def _decided(
    plan: Plan, ensemble: Ensemble, detection: Decision, predictions: Sequence[Predictions]
) -> Ensemble:
    """With each target's stages after the detector's fitted."""
    settings = plan.config.eval
    targets = plan.trainer.data.targets
    fitted = []
    chosen = settings.settings._replace(has_subjects=plan.config.data.names_groups)
    rules = queries(targets, **settings.rule)
    names = rule_names(targets)
    for at, (target, own, place) in enumerate(
        zip(targets, predictions, columns(targets), strict=True)
    ):
        decision = _with_rule(decide(own, chosen, detection), rules[at], names[at])
        fitted.append(FittedTarget(**target.description, decision=decision, start=place.start))
    return ensemble.with_targets(fitted)


def _measured(plan: Plan, at: int, decision: Decision, predictions: Predictions) -> Metrics:
    settings = plan.config.eval
    method = plan.config.method
    data = plan.trainer.data.of_target(at)
    results = assess(predictions, decision, settings.bins)
    test = decision.apply(predictions.test)
    results["settings"] = {name: getattr(settings, name) for name in RECORDED}
    for slot, member in enumerate(results["test"]["members"]):
        member["member"] = method.first_member + slot
        if is_robust(method) or method_entry(method).lists_mean_loss:
            member["lam"] = member_lams(method)[slot]
    results["has_named_groups"] = plan.config.data.names_groups
    results["is_split_at_random"] = data.is_split_at_random
    results["largest_group"] = _largest_group(data.test)
    results["overlap"] = overlap(data, test, settings.bins)
    detector = decision.detector
    if detector and test.unknown is not None:
        results["unknown"] = {
            "threshold": detector.threshold,
            "false_alarms": detector.false_alarms,
            "flagged": np.mean(test.unknown),
            "is_held_out": predictions.val is not None,
        }
    return results


def _with_rule(decision: Decision, rule: Query, classes: Sequence[str]) -> Decision:
    """Only now is it known whether a risk can be guaranteed, and a trained model must be kept."""
    try:
        dataclasses.replace(decision, rule=rule).checked(Query(), classes)
    except UserError as error:
        terminal.say(f"Warning: the model stores no risk. {error}")
        rule = rule._replace(risk=None, guarantee=None)
    return dataclasses.replace(decision, rule=rule)


def _finished(
    plan: Plan,
    folder: RunFolder | None,
    ensemble: Ensemble,
    parts: Sequence[Predictions],
    of_run: Metrics,
    evaluations_hold: bool,
    lists_examples: bool = True,
) -> Metrics:
    """The results. They are written last, after the files that show them."""
    targets = plan.trainer.data.targets
    each_result = []
    places = folder.parts(len(parts)) if folder else [None]
    ensemble = ensemble.remembering() if len(parts) > 1 else ensemble
    for at, (target, predictions) in enumerate(zip(ensemble.targets, parts, strict=True)):
        place = places[at] if folder else None
        results = _measured(plan, at, target.decision, predictions)
        results |= of_run if len(parts) == 1 else {"training": of_run["training"]}
        if place and place.is_finished():
            results |= _later_evaluations(place.read_results(), evaluations_hold)
        alone = ensemble.with_targets([target])
        each_result.append(_described(plan, at, place, results, alone, predictions, lists_examples))
    results = each_result[0]
    if len(parts) > 1:
        of_run = of_run | {"class_names": qualified_names(targets)}
        results = to_plain(joined_results(targets, each_result) | of_run)
    if folder:
        if len(parts) > 1 and (report := reports()):
            report.write_joint_report(folder, results)
        write_json(folder.results, results)
    return results


def _later_evaluations(old: Metrics, still_hold: bool) -> Metrics:
    """Those of another model or other bins are kept, but no longer shown."""
    if still_hold:
        return {key: old[key] for key in (*_EVALUATIONS, "superseded") if key in old}
    superseded = old.get("superseded", [])
    outdated = {key: old[key] for key in _EVALUATIONS if key in old}
    if outdated:
        terminal.say(
            "Note: what dre-jax evaluate added is out of date, and has moved to 'superseded' in "
            "results.json. Run it again."
        )
        superseded = [*superseded, {key: old[key] for key in ("method", "bins")} | outdated]
    return {"superseded": superseded} if superseded else {}


def _described(
    plan: Plan,
    at: int,
    folder: RunFolder | None,
    results: Metrics,
    ensemble: Ensemble,
    predictions: Predictions,
    lists_examples: bool,
) -> Metrics:
    """One target's results with their audit, and the files that show them."""
    data = plan.trainer.data.of_target(at)
    decision = ensemble.decision
    findings = find(data, predictions.val, data.calibration_rows)
    results = results | {"audit": summary(findings, data, data.calibration_examples)}
    val = predictions.val and decision.apply(predictions.val)
    shown = {}
    if val:
        results["robustness"] = robustness_cost(val)
        # Training over slices is the remedy, and leaves no more to advise.
        misled = None if results["robustness"] else shortcut(val)
        for key, found in (("shortcut", misled), ("weak_slice", weak_slice(val))):
            if found:
                results[key] = found[0]
                shown[key] = found[1]
    results = to_plain(results | ({"name": data.targets[0].name} if data.targets[0].name else {}))
    if folder:
        test = decision.apply(predictions.test)
        if lists_examples:
            inputs = plan.trainer.inputs.of_target(at)
            write_csv(folder.examples, example_rows(ensemble, inputs, test, val))
        report = reports()
        if report:
            report.write_mistakes(folder, data, test, val, findings, shown)
            report.write_report(folder, results, ensemble.calibrator)
    return results


def _largest_group(test: Split) -> Metrics | None:
    if not test or test.groups is None:
        return None
    subjects = test.examples["subject"][test.groups == np.bincount(test.groups).argmax()]
    return {"images": len(subjects), "subjects": len(set(subjects) - {None})}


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
    said = np.zeros(len(inputs.labels), int)
    confidence = np.zeros(len(inputs.labels))

    def note(rows: np.ndarray, held: HeldOut) -> None:
        said[rows] = held.likeliest
        confidence[rows] = held.probs.max(axis=1)

    note(inputs.tested_rows, test)
    is_held_out = inputs.split_names == "test"
    if val:
        note(inputs.calibration_rows, val)
        is_held_out[inputs.calibration_rows] = True
    learnt = np.flatnonzero(~is_held_out)
    if len(learnt):
        note(learnt, answered(ensemble, inputs.train.take(learnt), "Training images"))

    yield list(_HEADER)
    names = inputs.class_names
    labels = inputs.labels
    paths = inputs.examples["input"]
    for row, split in enumerate(inputs.split_names.tolist()):
        cells = [paths[row], split, names[labels[row]], names[said[row]]]
        yield [*cells, f"{confidence[row]:.6f}", str(is_held_out[row]).lower()]
