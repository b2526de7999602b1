"""What the metrics mean, in plain words."""

from collections.abc import Iterator

from dre_jax.errors import abbreviated
from dre_jax.report.advice import advice, direction
from dre_jax.report.tables import Results, calibration_kind, method_title, uncalibrated

_SLIGHT_ECE = 0.02
_FEW_EXAMPLES = 200


def verdict(results: Results) -> list[str]:
    """How accurate, how calibrated, what calibration changed, and what to change if need be."""
    test = results["test"]
    stop = results.get("training", {}).get("stopped_at")
    return [
        *(
            [f"Training was stopped after {stop['step']:,} of {stop['of']:,} steps."]
            if stop
            else []
        ),
        *_scope_sentences(results),
        accuracy_sentences(test),
        *([_overlap_sentences(results)] if (results.get("overlap") or {}).get("examples") else []),
        confidence_sentences(test["ensemble"]),
        _calibration_sentences(results),
        *filter(None, [_wrong_label_sentences(results) or _advice(results)]),
        *([_unknown_sentences(results["unknown"])] if "unknown" in results else []),
    ]


def _scope_sentences(results: Results) -> Iterator[str]:
    if untested := [results["class_names"][c] for c in results["test"].get("untested_classes", ())]:
        yield (
            f"No test example is of {abbreviated(untested)}, so what follows says nothing about "
            f"{'that class' if len(untested) == 1 else 'those classes'}. A class needs several "
            "images, from more than one group, to be tested."
        )
    if results.get("training", {}).get("photos_from_scratch"):
        yield (
            "This is a small network that was trained from scratch. On photos a pretrained one is "
            "usually far more accurate: --config photos."
        )


def threshold_sentences(results: Results) -> str:
    kind, guarantee = calibration_kind(results), results["thresholds"][0]["guarantee"]
    return (
        f"To be wrong at most so often, answer only at or above a threshold of confidence"
        f"{', and never an unknown image' if 'unknown' in results else ''}. The estimate met the "
        f"risk on the {kind} examples. The guarantee bounds it with {guarantee:.0%} confidence"
        f"{' (out of fold, only approximately)' if results['out_of_fold'] else ''}, or needs more "
        "such examples. The shares are of the test examples."
    )


def accuracy_sentences(split: Results) -> str:
    metrics, alone = split["ensemble"], [member["accuracy"] for member in split["members"]]
    low, high = metrics["intervals"]["accuracy"]
    text = (
        f"The {'ensemble' if len(alone) > 1 else 'model'} is right on {metrics['accuracy']:.1%} of "
        f"{split['examples']:,} test examples (95% interval {low:.1%} to {high:.1%})."
    )
    if (largest := split.get("largest_class_share")) is not None and largest < 1:
        text += f" Always naming the largest class would score {largest:.1%}"
        text += "." if low > largest else ", so this is no better than guessing."
    if len(alone) > 1:
        text += f" Alone, its {len(alone)} members reach {min(alone):.1%} to {max(alone):.1%}."
    if split["examples"] < _FEW_EXAMPLES:
        text += " With so few examples, all metrics and intervals are rough."
    return text


def confidence_state(metrics: Results) -> str:
    if not _is_miscalibrated(metrics):
        return "calibrated, as far as these examples can tell"
    degree = "slightly " if metrics["ece"] < _SLIGHT_ECE else ""
    if not direction(metrics):
        return f"right on average but {degree}off at some levels of confidence"
    return degree + ("over-confident" if direction(metrics) > 0 else "under-confident")


def _is_miscalibrated(metrics: Results, least_ece: float = 0.0) -> bool:
    # A gap that all bins share shows sooner in the mean than in the ECE.
    limit = metrics["ece_if_calibrated" if direction(metrics) else "ece_if_calibrated_95"]
    return bool(metrics["ece"] > max(limit, least_ece))


def confidence_sentences(metrics: Results) -> str:
    return (
        f"It is {confidence_state(metrics)}: its mean confidence is "
        f"{metrics['accuracy'] + metrics['confidence_gap']:.1%}, and its calibration error (ECE) "
        f"is {metrics['ece']:.2%}, where a perfectly calibrated model would show "
        f"{metrics['ece_if_calibrated']:.2%}."
    )


def _overlap_sentences(results: Results) -> str:
    overlap, total = results["overlap"], results["test"]["examples"]
    shared = "a copy" if overlap["copies"] == overlap["examples"] else "a copy or the same group"
    text = (
        f"For {overlap['examples']:,} of those test examples ({overlap['examples'] / total:.1%}), "
        f"{shared} is among the training images."
    )
    if (without := overlap["without"]) is None:
        return f"{text} So these metrics say nothing about new images."
    return (
        f"{text} On the other {total - overlap['examples']:,} it is right on "
        f"{without['accuracy']:.1%}, with an ECE of {without['ece']:.2%}. Trust those metrics."
    )


def _advice(results: Results) -> str:
    return advice(results) if _is_miscalibrated(results["test"]["ensemble"], _SLIGHT_ECE) else ""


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
    if not (_is_miscalibrated(before) or _is_miscalibrated(after)):
        text = f"Calibration {fitted} had nothing clear to mend: {change}"
    elif not _is_miscalibrated(before):
        text = f"Calibration {fitted} was not needed for these test examples: {change}"
    else:
        outcome = (
            "helped" if all(better) else "had mixed effects" if any(better) else "did not help"
        )
        text = (
            f"Calibration {fitted} {outcome}: {change} Before, it was {confidence_state(before)}."
        )
    return " ".join([text, *after["notes"]])
