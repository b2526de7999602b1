"""What the metrics mean, for someone who reads the tables."""

from dre_jax.report.advice import advice, training_advice
from dre_jax.report.confidence import can_tell, confidence_state, is_clearly_off, is_miscalibrated
from dre_jax.report.tables import (
    Results,
    calibration_kind,
    method_title,
    shown_members,
    uncalibrated,
)


def details(results: Results) -> list[str]:
    """How calibrated it is, what calibration changed, and what to change if need be."""
    paragraphs = [
        _member_sentences(results),
        confidence_sentences(results["test"]["ensemble"]),
        _calibration_sentences(results),
        _wrong_label_sentences(results) or _advice(results),
        _unknown_sentences(results["unknown"]) if "unknown" in results else "",
    ]
    return [*filter(None, paragraphs)]


def confidence_sentences(metrics: Results) -> str:
    return (
        f"It is {confidence_state(metrics)}: its mean confidence is "
        f"{metrics['accuracy'] + metrics['confidence_gap']:.1%}, and its calibration error (ECE) "
        f"is {metrics['ece']:.2%}, where a perfectly calibrated model would show "
        f"{metrics['ece_if_calibrated']:.2%}."
    )


def _member_sentences(results: Results) -> str:
    if not (alone := [member["accuracy"] for member in shown_members(results)]):
        return ""
    return (
        f"Alone, its {len(alone)} members reach {min(alone):.1%} to {max(alone):.1%}. Two members "
        f"disagree on {results['test']['disagreement']:.2%} of the test examples."
    )


def _advice(results: Results) -> str:
    steps = [advice(results), training_advice(results)] if is_clearly_off(results) else []
    return " ".join(["What to change:", *filter(None, steps)]) if any(steps) else ""


def _wrong_label_sentences(results: Results) -> str:
    metrics = results["test"]["ensemble"]
    if not metrics.get("wrong_share"):
        return ""
    flag = "eval.discount_wrong_labels=true" if "training" in results else "--discount-wrong-labels"
    meaning = (
        "The probabilities describe the true class, so they look over-confident against test "
        "labels that are as often wrong."
        if metrics["discounted"]
        else "The probabilities describe the labels as given, so they look under-confident "
        f"against correct test labels; {flag} makes them describe the true class."
    )
    return (
        f"About {metrics['wrong_share']:.0%} of the {calibration_kind(results)} labels seem "
        f"wrong: even the surest answers disagree with them about that often. {meaning} Errors "
        "that favour one class cannot be seen this way, and a model that is often sure and wrong "
        "looks the same."
    )


def _unknown_sentences(unknown: Results) -> str:
    text = (
        f"The detector of unknown inputs flags {unknown['flagged']:.1%} of the test images, where "
        f"{unknown['false_alarms']:.1%} is expected of images like the training ones."
    )
    if unknown["is_held_out"]:
        return text
    return f"{text} Its threshold is from images that were trained on, and so may be too low."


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
    title = method_title(after, len(results["test"]["members"]))
    fitted = (
        f"({title}; fitted on {results['val_examples']:,} {calibration_kind(results)} examples)"
    )
    change = (
        f"ECE went from {before['ece']:.2%} to {after['ece']:.2%}, and NLL from "
        f"{before['nll']:.4f} to {after['nll']:.4f}."
    )
    better = [after[key] < before[key] for key in ("ece", "nll")]
    if not (can_tell(before) or can_tell(after)):
        text = (
            f"With calibration {fitted}, {change} The test is too small to tell if that is chance."
        )
    elif not (is_miscalibrated(before) or is_miscalibrated(after)):
        text = f"Calibration {fitted} had nothing clear to mend: {change}"
    elif not is_miscalibrated(before):
        outcome = "lowered the ECE" if better[0] else "made it worse on these test examples"
        text = f"Calibration {fitted} {outcome}: {change}"
    else:
        outcome = (
            "helped" if all(better) else "had mixed effects" if any(better) else "did not help"
        )
        text = (
            f"Calibration {fitted} {outcome}: {change} Before, it was {confidence_state(before)}."
        )
    return " ".join([text, *after["notes"]])
