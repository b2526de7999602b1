"""A model and its answers as plain data, in the one form that the page reads."""

from collections.abc import Sequence
from typing import Any

from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.prediction import Prediction


def description(ensemble: Ensemble, title: str) -> dict[str, Any]:
    form = ensemble.network.preprocess.form
    targets = [
        target.spec._asdict()
        | {"catches": [target.class_names[each.label] for each in target.decision.rule.catch]}
        for target in ensemble.targets
    ]
    return {"title": title, "targets": targets, **form._asdict()}


def answer(ensemble: Ensemble, batch: Sequence[Prediction], row: int) -> dict[str, Any]:
    """With several targets, each field but the detector's holds a value for each, by name."""

    def of_target(found: Prediction, classes: Sequence[str]) -> dict[str, Any]:
        flags = {"unsure": found.unsure, "flagged": found.flagged}
        return {
            "label": str(found.label[row]),
            "confidence": float(found.confidence[row]),
            "probs": dict(zip(classes, found.probs[row].tolist(), strict=True)),
        } | {name: bool(column[row]) for name, column in flags.items() if column is not None}

    each = {
        t.name: of_target(found, t.class_names)
        for t, found in zip(ensemble.targets, batch, strict=True)
    }
    fields = dict.fromkeys(name for own in each.values() for name in own)
    joined = {field: {n: own[field] for n, own in each.items() if field in own} for field in fields}
    detected: dict[str, Any] = {"unknown": None}
    if ensemble.detector:
        detected = {
            "unknown": bool(batch[0].unknown[row]),
            "unknown_score": float(batch[0].unknown_score[row]),
        }
    return (joined if len(each) > 1 else each.popitem()[1]) | detected
