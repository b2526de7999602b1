"""After the last epoch: predict, calibrate, measure, and write the run's files."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dre_jax import metrics, terminal
from dre_jax.calibration import Calibrator
from dre_jax.data.dataset import Split
from dre_jax.deploy.ensemble import Ensemble
from dre_jax.deploy.model_file import save_model
from dre_jax.errors import TrainingError
from dre_jax.experiment.assessment import Figures, assess
from dre_jax.experiment.plan import Plan
from dre_jax.experiment.predictions import Predictions, Scored, write_predictions
from dre_jax.experiment.reporting import write_mistakes, write_report
from dre_jax.experiment.run_folder import RunFolder
from dre_jax.files import to_plain, write_json
from dre_jax.models.network import Variables


def finish(
    plan: Plan,
    members: Sequence[Variables],
    history: list[dict[str, Any]],
    folder: RunFolder | None,
) -> Ensemble:
    config, data, network = plan.trainer.config, plan.trainer.data, plan.trainer.network
    unfitted = Calibrator(plan.recipe, len(members), network.classes)
    ensemble = Ensemble(network, plan.backbone, members, data.class_names, unfitted)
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
        if config.method.name == "dre":
            member["lam"] = config.method.lams[slot]
    results["training"] = {
        "examples": len(data.train),
        "epochs": plan.trainer.epochs,
        "seconds": round(sum(record["seconds"] for record in history), 1),
    }
    results["sparsity"] = _sparsity(ensemble)
    results = to_plain(results)
    ensemble = dataclasses.replace(
        ensemble, calibrator=calibrator, conformal=conformal, results=results
    )
    if folder:
        write_predictions(predictions, folder.predictions)
        save_model(ensemble, folder.model)
        write_mistakes(folder, data.test, calibrator.predict_proba(predictions.test.logits))
        write_report(folder, results, calibrator)
        write_json(folder.results, results)
    return ensemble


def score(ensemble: Ensemble, split: Split, label: str) -> Scored:
    with terminal.progress(label, len(split)) as advance:
        logits = ensemble.split_logits(split, advance)
    if (failed := np.flatnonzero(~np.isfinite(logits).all(axis=(1, 2)))).size:
        raise TrainingError(f"Member {failed[0]} predicts non-finite logits.")
    return Scored(logits, split.labels)


def _sparsity(ensemble: Ensemble) -> Figures:
    layers = [
        {
            "name": path.removesuffix("/kernel"),
            "weights": ensemble.members[0].params[path].size,
            "kept": [np.count_nonzero(member.params[path]) for member in ensemble.members],
            "multiply_adds": multiply_adds,
        }
        for path, multiply_adds in ensemble.network.multiply_adds.items()
    ]
    masks = [
        np.concatenate(
            [np.ravel(member.params[path] != 0) for path in ensemble.network.multiply_adds]
        )
        for member in ensemble.members
    ]
    return {
        "density": sum(map(np.mean, masks)),
        "mask_overlap": metrics.mask_overlap(masks),
        "layers": layers,
    }
