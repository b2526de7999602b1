"""What the figures mean, in plain words."""

from dre_jax.report.advice import advice, direction
from dre_jax.report.tables import Results, calibration_kind, method_title, uncalibrated

_SLIGHT_ECE = 0.02
_FEW_EXAMPLES = 200


def verdict(results: Results) -> list[str]:
    """How accurate, how calibrated, what calibration changed, and what to change if need be."""
    test = results["test"]
    is_guessing = test["ensemble"]["intervals"]["accuracy"][0] <= 1 / len(results["class_names"])
    stop = results.get("training", {}).get("stopped_at")
    return [
        *(
            [f"Training was stopped after {stop['step']:,} of {stop['of']:,} steps."]
            if stop
            else []
        ),
        accuracy_sentences(test) + (" This is no better than guessing." if is_guessing else ""),
        confidence_sentences(test["ensemble"]),
        _calibration_sentences(results),
        *([advice(results)] if _is_miscalibrated(test["ensemble"], _SLIGHT_ECE) else []),
    ]


def accuracy_sentences(split: Results) -> str:
    figures, own = split["ensemble"], [member["accuracy"] for member in split["members"]]
    low, high = figures["intervals"]["accuracy"]
    text = (
        f"The {'ensemble' if len(own) > 1 else 'model'} is right on {figures['accuracy']:.1%} of "
        f"{split['examples']:,} test examples (95% interval {low:.1%} to {high:.1%})."
    )
    if len(own) > 1:
        text += f" Alone, its {len(own)} members reach {min(own):.1%} to {max(own):.1%}."
    if split["examples"] < _FEW_EXAMPLES:
        text += " With so few examples, all figures and intervals are rough."
    return text


def confidence_state(figures: Results) -> str:
    if not _is_miscalibrated(figures):
        return "calibrated, as far as these examples can tell"
    degree = "slightly " if figures["ece"] < _SLIGHT_ECE else ""
    if not direction(figures):
        return f"right on average but {degree}off at some levels of confidence"
    return degree + ("over-confident" if direction(figures) > 0 else "under-confident")


def _is_miscalibrated(figures: Results, least_ece: float = 0.0) -> bool:
    # A gap that all bins share shows sooner in the mean than in the ECE.
    limit = figures["ece_if_calibrated" if direction(figures) else "ece_if_calibrated_95"]
    return bool(figures["ece"] > max(limit, least_ece))


def confidence_sentences(figures: Results) -> str:
    return (
        f"It is {confidence_state(figures)}: its mean confidence is "
        f"{figures['accuracy'] + figures['confidence_gap']:.1%}, and its calibration error (ECE) "
        f"is {figures['ece']:.2%}, where a perfectly calibrated model would show "
        f"{figures['ece_if_calibrated']:.2%}."
    )


def _calibration_sentences(results: Results) -> str:
    after, before = results["test"]["ensemble"], uncalibrated(results)
    if not results["val_examples"]:
        mend = (
            "Set data.val_size to hold one out"
            if "training" in results
            else "Add val_logits (or val_probs) and val_labels, from held-out examples, to the file"
        )
        return (
            f"Nothing was calibrated, since there is no validation split. {mend} to get the fitted "
            "methods and prediction sets."
        )
    if after["order"] == "pool":
        return "No calibrator is applied, as asked. The table shows what each would have given."
    if after["notes"] and after["nll"] == before["nll"]:
        return " ".join(after["notes"])
    better = [after[key] < before[key] for key in ("ece", "nll")]
    outcome = "helped" if all(better) else "had mixed effects" if any(better) else "did not help"
    title = method_title(after, len(results["test"]["members"]))
    return " ".join(
        [
            f"Calibration ({title}; fitted on {results['val_examples']:,} "
            f"{calibration_kind(results)} examples) {outcome}: ECE went from "
            f"{before['ece']:.2%} to {after['ece']:.2%}, and NLL from "
            f"{before['nll']:.4f} to {after['nll']:.4f}. Before, it was "
            f"{confidence_state(before)}.",
            *after["notes"],
        ]
    )
