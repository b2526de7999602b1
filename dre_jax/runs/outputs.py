"""The stages after training: predict, calibrate, measure, and write the run's files."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.calibration.decision import Decision
from dre_jax.calibration.query import Query
from dre_jax.config.default_recipe import SMALLEST_PHOTO
from dre_jax.core.algorithm import State
from dre_jax.data.findings import find, summary
from dre_jax.data.targets import columns, qualified_names
from dre_jax.errors import UserError, collected_warnings
from dre_jax.evaluation.assessment import Metrics, assess, decide, joined_results
from dre_jax.evaluation.predictions import Predictions, read_predictions, write_predictions
from dre_jax.evaluation.slices import robustness_cost, shortcut, weak_slice
from dre_jax.files import to_plain, write_json
from dre_jax.inference.cost import cost, sparsity
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.model_file import save_model
from dre_jax.inference.targets import Target, queries, rule_names
from dre_jax.methods.table import METHODS, is_robust, member_lams
from dre_jax.models.backbones import Backbone
from dre_jax.report.prediction_rows import write_csv
from dre_jax.runs.choosing import heads_alone, kept_members
from dre_jax.runs.examples import example_rows, overlap
from dre_jax.runs.folder import RECORDED, RunFolder
from dre_jax.runs.planning.plan import Plan
from dre_jax.runs.report_file import (
    held_out_gallery,
    write_joint_report,
    write_mistakes,
    write_report,
)
from dre_jax.runs.scoring import scored

_EVALUATIONS = ("evaluations", "shift", "open_set")  # What `evaluate` adds to the results.
_OF_TRAINING = ("training", "sparsity", "cost", "teacher")


def save_first_model(plan: Plan, folder: RunFolder) -> None:
    """The heads that members on a pretrained network start from, calibrated."""
    trainer, config = plan.trainer, plan.config
    if not (config.model.pretrained and config.model.depth) or config.train.minutes or plan.teacher:
        return
    with terminal.silenced(), collected_warnings():
        ensemble = plan.ensemble(heads_alone(trainer))
        ensemble = _decided(plan, ensemble, *scored(ensemble, trainer))
    save_model(ensemble, folder.first_model)
    terminal.say(
        f"A first model, of heads alone, can be used until the run ends: {folder.first_model}"
    )


def finalize(
    plan: Plan, state: State, history: list[dict[str, Any]], folder: RunFolder | None
) -> Ensemble:
    """The ensemble of a state, which may be from before the last step."""
    trainer, data, table = plan.trainer, plan.trainer.data, plan.trainer.timetable
    begun = table.epochs[: -(-int(state.step) // table.steps_per_epoch)]
    trained = {slot for epoch in begun for slot in table.slots(epoch.phase)}
    members, kept = kept_members(plan, trainer.final_variables(state)[: len(trained)])
    ensemble = plan.ensemble(members)
    is_rebuilt = folder and folder.is_trained_in_full() and not folder.stale_stage(plan.config)
    detection, predictions = scored(ensemble, trainer)
    ensemble = _decided(plan, ensemble, detection, predictions)
    if folder:  # Before anything that is only for the report.
        _write_predictions(folder, predictions)
        save_model(ensemble, folder.model)
        folder.first_model.unlink(missing_ok=True)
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
    ensemble, old = folder.read_model(plan.code.module), folder.read_results()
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
    settings, specs, targets = plan.config.eval, plan.trainer.data.specs, []
    rules, names = queries(specs, **settings.rule), rule_names(specs)
    for at, (spec, own, place) in enumerate(zip(specs, predictions, columns(specs), strict=True)):
        decision = _with_rule(decide(own, settings.settings, detection), rules[at], names[at])
        targets.append(Target(spec.class_names, decision, spec.name, spec.kind, place.start))
    return ensemble.with_targets(targets)


def _measured(plan: Plan, at: int, decision: Decision, predictions: Predictions) -> Metrics:
    settings, method, data = plan.config.eval, plan.config.method, plan.trainer.data.of_target(at)
    results, test = assess(predictions, decision, settings.bins), decision.apply(predictions.test)
    results["settings"] = {name: getattr(settings, name) for name in RECORDED}
    for slot, member in enumerate(results["test"]["members"]):
        member["member"] = method.first_member + slot
        if is_robust(method) or METHODS[method.name].lists_mean_loss:
            member["lam"] = member_lams(method)[slot]
    results["has_named_groups"] = bool(plan.config.data.group_by or plan.config.data.group_pattern)
    results["is_split_at_random"] = data.is_split_at_random
    results["overlap"] = overlap(data, test, settings.bins)
    if (detector := decision.detector) and test.unknown is not None:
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
    specs, each_result = plan.trainer.data.specs, []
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
        of_run = of_run | {"class_names": qualified_names(specs)}
        results = to_plain(joined_results(specs, each_result) | of_run)
    if folder:
        if len(parts) > 1:
            write_joint_report(folder, results)
        write_json(folder.results, results)
    return results


def _later_evaluations(old: Metrics, still_hold: bool) -> Metrics:
    """Those of another model or other bins are kept, but no longer shown."""
    if still_hold:
        return {key: old[key] for key in (*_EVALUATIONS, "superseded") if key in old}
    superseded = old.get("superseded", [])
    if outdated := {key: old[key] for key in _EVALUATIONS if key in old}:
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
    data, decision = plan.trainer.data.of_target(at), ensemble.decision
    findings = find(data, predictions.val, data.calibration_rows)
    results = results | {"audit": summary(findings, data, data.calibration_examples)}
    val, shown = predictions.val and decision.apply(predictions.val), {}
    if val:
        results["robustness"] = robustness_cost(val)
        # Training over slices is the remedy, and leaves no more to advise.
        misled = None if results["robustness"] else shortcut(val)
        for key, found in (("shortcut", misled), ("weak_slice", weak_slice(val))):
            if found:
                results[key], shown[key] = found[0], held_out_gallery(data, val, found[1])
    results = to_plain(results | ({"name": data.specs[0].name} if data.targets else {}))
    if folder:
        test = decision.apply(predictions.test)
        if lists_examples:
            inputs = plan.trainer.inputs.of_target(at)
            write_csv(folder.examples, example_rows(ensemble, inputs, test, val))
        write_mistakes(folder, data, test.probs, findings, shown)
        write_report(folder, results, ensemble.calibrator)
    return results
