"""What to change when a model ends miscalibrated."""

import math

from dre_jax.report.confidence import direction
from dre_jax.report.tables import Results, calibration_kind, uncalibrated

# A temperature fitted on n examples leaves a gap of up to about 0.45 / sqrt(n) by chance.
_ENOUGH_VAL_EXAMPLES = 1000


def advice(results: Results) -> str:
    """For the results of a run, or of ``dre-jax calibrate``, whose model is miscalibrated."""
    is_run = "training" in results
    metrics, examples = results["test"]["ensemble"], results["val_examples"]
    prefix = "eval." if is_run else "--"
    where = "data.val_size" if is_run else "val_logits and val_labels"
    if not examples:
        return f"hold out validation examples ({where}), so that a temperature can be fitted."
    if metrics["order"] == "pool":
        return f"set {prefix}order=pool_then_calibrate."
    if difference := _source_advice(results):
        return difference
    if results.get("out_of_fold"):
        if examples >= _ENOUGH_VAL_EXAMPLES:
            return "hold out images to calibrate the whole ensemble on (data.val_size)."
        return f"add images, since {examples:,} calibrate only roughly."
    if examples < _ENOUGH_VAL_EXAMPLES:
        shrink = (
            "" if metrics["calibrator"] == "shrunk_ts" else f", or {prefix}calibrator=shrunk_ts"
        )
        more = f"{where}, or data.out_of_fold=true" if is_run else where
        return (
            f"{examples:,} validation examples calibrate only roughly. Use more ({more}){shrink}."
        )
    if direction(metrics):
        return "calibrate on examples from the same source as the test examples."
    other = "irova_ts" if metrics["calibrator"] == "ets" else "ets"
    return (
        f"this calibrator does not suit all levels of confidence. Try {prefix}calibrator={other}."
    )


def _source_advice(results: Results) -> str:
    """If the test examples may come from elsewhere, and their accuracy differs beyond chance."""
    test, val = results["test"]["ensemble"], results.get("val_accuracy")
    if results.get("is_split_at_random") or not val:
        return ""
    ends = (test["intervals"]["accuracy"], val["interval"])
    gap = val["share"] - test["accuracy"]
    if abs(gap) <= math.hypot(*((high - low) / 2 for low, high in ends)):
        return ""
    return (
        f"the {calibration_kind(results)} examples are {'easier' if gap > 0 else 'harder'} than "
        f"the test examples: {val['share']:.0%} are right, against {test['accuracy']:.0%}. "
        "Calibrate on some that are drawn like the test examples"
        + (" (dre-jax calibrate RUN --data PATH)." if "training" in results else ".")
    )


def training_advice(results: Results) -> str:
    if "training" not in results:
        return ""
    side = direction(results["test"]["ensemble"])
    # If calibration caused the error, training is not to blame.
    if not side or side != direction(uncalibrated(results)):
        return ""
    if side > 0 and results["training"].get("is_pretrained"):
        return "Training left it over-confident, which more images or fewer train.epochs reduce."
    if side > 0:
        return (
            "Training left it over-confident, which more images, more augmentation (augment.pad, "
            "augment.flip) or fewer train.epochs reduce."
        )
    if any(float(member.get("lam", "inf")) < float("inf") for member in results["test"]["members"]):
        return (
            "The robust loss lowers confidence, which was not too high: raise method.lams, or use "
            "the preset auto."
        )
    return "Training left it under-confident, which more train.epochs reduce."
