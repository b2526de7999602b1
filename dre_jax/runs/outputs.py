"""After the last epoch: predict, calibrate, measure, and write the run's files."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.calibration import Calibrator
from dre_jax.calibration.abstention import Abstention
from dre_jax.data.dataset import Split
from dre_jax.errors import TrainingError
from dre_jax.evaluation.figures import assess
from dre_jax.evaluation.predictions import Predictions, Scored, write_predictions
from dre_jax.files import to_plain, write_json
from dre_jax.inference.cost import cost, sparsity
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.model_file import save_model
from dre_jax.methods.table import used_lams
from dre_jax.models.network import Variables
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.plan import Plan
from dre_jax.runs.report_file import write_mistakes, write_report


def finish(
    plan: Plan,
    members: Sequence[Variables],
    history: list[dict[str, Any]],
    folder: RunFolder | None,
) -> Ensemble:
    config, data, network = plan.trainer.config, plan.trainer.data, plan.trainer.network
    unfitted = Calibrator(plan.recipe, len(members), network.classes)
    ensemble = Ensemble(network, plan.backbone, members, data.class_names, unfitted, engine="xla")
    predictions = Predictions(
        score(ensemble, data.test, "Testing"),
        None if data.val is None else score(ensemble, data.val, "Validating"),
        data.class_names,
    )
    results, calibrator, conformal = assess(
        predictions, plan.recipe, config.eval.bins, config.eval.coverage
    )
    for slot, member in enumerate(results["test"]["members"]):
        member["member"] = config.method.first_member + slot
        if lams := used_lams(config.method):
            member["lam"] = lams[slot]
    results["training"] = {
        "examples": len(data.train),
        "epochs": plan.trainer.epochs,
        "seconds": round(sum(record["seconds"] for record in history), 1),
    }
    val = predictions.val
    abstention = val and Abstention.fit(calibrator.predict_proba(val.logits), val.labels)
    ensemble = Ensemble(
        network, plan.backbone, members, data.class_names, calibrator, conformal, abstention
    )
    results |= {"sparsity": sparsity(ensemble), "cost": cost(ensemble)}
    results = to_plain(results | ({"teacher": plan.teacher.figures} if plan.teacher else {}))
    if folder:
        write_predictions(predictions, folder.predictions)
        save_model(ensemble, folder.model)
        write_mistakes(folder, data.test, calibrator.predict_proba(predictions.test.logits))
        write_report(folder, results, calibrator)
        write_json(folder.results, results)
    return dataclasses.replace(ensemble, results=results)


def score(ensemble: Ensemble, split: Split, label: str) -> Scored:
    with terminal.progress(label, len(split)) as advance:
        logits = ensemble.split_logits(split, advance)
    if (failed := np.flatnonzero(~np.isfinite(logits).all(axis=(1, 2)))).size:
        raise TrainingError(f"Member {failed[0]} predicts non-finite logits.")
    return Scored(logits, split.labels)
