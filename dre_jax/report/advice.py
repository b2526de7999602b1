"""What to change when a model ends miscalibrated."""

from dre_jax.report.tables import Results, uncalibrated

# A temperature fitted on n examples leaves a gap of up to about 0.45 / sqrt(n) by chance.
_ENOUGH_VAL_EXAMPLES = 1000


def direction(metrics: Results) -> int:
    """1 if clearly over-confident on average, -1 if under-confident, else 0."""
    low, high = metrics["intervals"]["confidence_gap"]
    return int(low > 0) - int(high < 0)


def advice(results: Results) -> str:
    """For the results of a run, or of ``dre-jax calibrate``, whose model is miscalibrated."""
    is_run = "training" in results
    steps = [_calibration_step(results, is_run), _training_step(results) if is_run else ""]
    return " ".join(["What to change:", *filter(None, steps)])


def _calibration_step(results: Results, is_run: bool) -> str:
    metrics, examples = results["test"]["ensemble"], results["val_examples"]
    prefix = "eval." if is_run else "--"
    where = "data.val_size" if is_run else "val_logits and val_labels"
    if not examples:
        return f"hold out validation examples ({where}), so that a temperature can be fitted."
    if metrics["order"] == "pool":
        return f"set {prefix}order=pool_then_calibrate."
    if results.get("out_of_fold") and direction(metrics) > 0:
        return (
            "the training photos seem easier than the test photos. Look for near-copies among "
            "them, or give a val folder that is drawn like the test photos."
        )
    if results.get("out_of_fold"):
        return (
            "the temperature was fitted on single members, out of fold. Add photos and look for "
            "wrong labels, or hold some out to calibrate the whole ensemble (data.val_size)."
        )
    if examples < _ENOUGH_VAL_EXAMPLES:
        shrink = (
            "" if metrics["calibrator"] == "shrunk_ts" else f", or {prefix}calibrator=shrunk_ts"
        )
        more = f"{where}, or data.out_of_fold=true" if is_run else where
        return (
            f"{examples:,} validation examples calibrate only roughly. Use more ({more}){shrink}."
        )
    if direction(metrics) > 0:
        return (
            "the validation examples seem easier than the test examples. Draw both from the same "
            "source, and keep near-copies of training images out of the validation split."
        )
    if direction(metrics) < 0:
        return (
            "the validation examples seem harder than the test examples. Draw both from the same "
            "source, and look for wrong labels in the validation split."
        )
    other = "irova_ts" if metrics["calibrator"] == "ets" else "ets"
    return (
        f"this calibrator does not suit all levels of confidence. Try {prefix}calibrator={other}."
    )


def _training_step(results: Results) -> str:
    side = direction(results["test"]["ensemble"])
    # If calibration caused the error, training is not to blame.
    if not side or side != direction(uncalibrated(results)):
        return ""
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
