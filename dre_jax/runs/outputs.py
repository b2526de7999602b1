"""The stages after training: predict, calibrate, measure, and write the run's files."""

import dataclasses
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.calibration import Calibrator
from dre_jax.calibration.abstention import Abstention
from dre_jax.core.algorithm import State
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.errors import TrainingError
from dre_jax.evaluation.figures import Figures, assess
from dre_jax.evaluation.predictions import Predictions, Scored, read_predictions, write_predictions
from dre_jax.files import to_plain, write_json
from dre_jax.inference.cost import cost, sparsity
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.model_file import save_model
from dre_jax.methods.table import METHODS, is_robust, member_lams
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.plan import Plan
from dre_jax.runs.report_file import write_mistakes, write_report

_EVALUATIONS = ("evaluations", "shift", "open_set")  # What `evaluate` adds to the results.
_OF_TRAINING = ("training", "sparsity", "cost", "teacher")


def conclude(
    plan: Plan, state: State, history: list[dict[str, Any]], folder: RunFolder | None
) -> Ensemble:
    """The ensemble of a state, which may be from before the last step."""
    trainer, data, table = plan.trainer, plan.trainer.data, plan.trainer.timetable
    begun = table.epochs[: -(-int(state.step) // table.steps_per_epoch)]
    trained = {slot for epoch in begun for slot in table.slots(epoch.phase)}
    members = trainer.final_variables(state)[: len(trained)]
    unfitted = Calibrator(plan.recipe, len(members), trainer.network.classes)
    ensemble = Ensemble(trainer.network, plan.backbone, members, data.class_names, unfitted)
    in_xla = dataclasses.replace(ensemble, engine="xla")
    inputs, is_folded = trainer.inputs, data.folds is not None
    test = score(in_xla, inputs.test, "Testing")
    val = None if inputs.val is None else score(in_xla, inputs.val, "Validating")
    val = _out_of_fold(in_xla, inputs) if is_folded else val
    predictions = Predictions(test, val, data.class_names, is_folded)
    ensemble, results = _assessed(plan, ensemble, predictions)
    results["training"] = {
        "examples": len(data.train),
        "epochs": len(begun),
        "seconds": round(sum(record["seconds"] for record in history), 1),
    }
    if state.step < table.steps:
        results["training"]["stopped_at"] = {"step": state.step, "of": table.steps}
    results |= {"sparsity": sparsity(ensemble), "cost": cost(ensemble)}
    results = to_plain(results | ({"teacher": plan.teacher.figures} if plan.teacher else {}))
    if folder:
        if folder.is_finished():
            results |= _set_aside(folder.read_results())
        write_predictions(predictions, folder.predictions)
        save_model(ensemble, folder.model)
        _write_figures(plan, folder, results, ensemble, predictions)
    return dataclasses.replace(ensemble, results=results)


def stale_stage(plan: Plan, folder: RunFolder) -> str | None:
    """The first stage of a finished run whose settings the plan changes."""
    # The config is written first and the results last, so a kill leaves one of them differing.
    stored, results, wanted = folder.read_config().eval, folder.read_results(), plan.config.eval
    coverage = (results["test"]["conformal"] or {}).get("target", wanted.coverage)
    is_same = all(
        getattr(stored, name) == getattr(wanted, name)
        for name in ("pooling", "order", "calibrator", "coverage")
    )
    if not is_same or (results["method"], coverage) != (plan.recipe.name, wanted.coverage):
        return "calibration"
    return None if stored.bins == results["bins"] == wanted.bins else "evaluation"


def redo(plan: Plan, folder: RunFolder, stage: str) -> None:
    """Calibrate or evaluate again, from the logits that the run saved."""
    predictions, old = read_predictions(folder.predictions), folder.read_results()
    ensemble, results = _assessed(plan, folder.read_model(plan.own.module), predictions)
    results |= {key: old[key] for key in _OF_TRAINING if key in old} | _set_aside(old)
    if stage == "calibration":
        save_model(ensemble, folder.model)
        results["cost"]["file_bytes"] = folder.model.stat().st_size
    _write_figures(plan, folder, to_plain(results), ensemble, predictions)


def score(ensemble: Ensemble, split: Split, label: str) -> Scored:
    with terminal.progress(label, len(split)) as advance:
        logits = ensemble.split_logits(split, advance)
    if (failed := np.flatnonzero(~np.isfinite(logits).all(axis=(1, 2)))).size:
        raise TrainingError(f"Member {failed[0]} predicts non-finite logits.")
    return Scored(logits, split.labels)


def _out_of_fold(ensemble: Ensemble, data: TrainingData) -> Scored:
    """Each example's logits from the member that left it out, which stands in for every member."""
    assert data.folds is not None
    logits, done = np.zeros((len(data.train), len(data.class_names)), np.float32), 0
    with terminal.progress("Out of fold", data.calibration_examples) as advance:
        for slot, member in enumerate(ensemble.members):
            if fold := data.train.take(data.folds == slot):
                logits[data.folds == slot] = ensemble.network.split_logits([member], fold)[0]
                advance(done := done + len(fold))
    stacked = np.stack([logits[data.folds >= 0]] * len(ensemble.members))
    return Scored(stacked, data.train.labels[data.folds >= 0])


def _assessed(plan: Plan, ensemble: Ensemble, predictions: Predictions) -> tuple[Ensemble, Figures]:
    settings, method, val = plan.config.eval, plan.config.method, predictions.val
    results, calibrator, sets = assess(predictions, plan.recipe, settings.bins, settings.coverage)
    for slot, member in enumerate(results["test"]["members"]):
        member["member"] = method.first_member + slot
        if is_robust(method) or METHODS[method.name].lists_mean_loss:
            member["lam"] = member_lams(method)[slot]
    abstention = val and Abstention.fit(calibrator.predict_proba(val.logits), val.labels)
    fitted: dict[str, Any] = {"calibrator": calibrator, "conformal": sets, "abstention": abstention}
    return dataclasses.replace(ensemble, **fitted), results


def _set_aside(old: Figures) -> Figures:
    """Later evaluations describe the old model or bins. They are kept, but no longer shown."""
    superseded = old.get("superseded", [])
    if outdated := {key: old[key] for key in _EVALUATIONS if key in old}:
        terminal.say(
            "Note: what dre-jax evaluate added is out of date, and has moved to 'superseded' in "
            "results.json. Run it again."
        )
        superseded = [*superseded, {key: old[key] for key in ("method", "bins")} | outdated]
    return {"superseded": superseded} if superseded else {}


def _write_figures(
    plan: Plan, folder: RunFolder, results: Figures, ensemble: Ensemble, predictions: Predictions
) -> None:
    probs = ensemble.calibrator.predict_proba(predictions.test.logits)
    write_mistakes(folder, plan.trainer.data.test, probs)
    write_report(folder, results, ensemble.calibrator)
    write_json(folder.results, results)
