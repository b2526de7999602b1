"""The job of ``dre-jax calibrate``: pool, calibrate and report on logits from anywhere."""

from pathlib import Path

from dre_jax import terminal
from dre_jax.calibration.calibrator import Recipe
from dre_jax.errors import UserError, counted
from dre_jax.evaluation.assessment import assess, wrong_label_mode
from dre_jax.evaluation.predictions import read_predictions
from dre_jax.files import make_writable, to_plain, write_json, write_text
from dre_jax.report.console import show_results
from dre_jax.report.page import render
from dre_jax.report.sections import prediction_sections
from dre_jax.report.verdict import verdict

_OUTPUTS = ("calibrator.json", "report.html", "results.json")


def calibrate(
    source: Path,
    out: Path,
    *,
    bins: int,
    coverage: float,
    pooling: str,
    order: str | None,
    calibrator: str,
    discount_wrong_labels: bool,
) -> None:
    """Without an ``order``, pool and then calibrate if there is a validation split."""
    if (out / "results.json").exists() or (out / "config.json").exists():
        raise UserError(f"{out} already holds results. Choose another --out, or delete it.")
    predictions = read_predictions(source / "predictions.npz" if source.is_dir() else source)
    recipe = Recipe(
        pooling, order or ("pool_then_calibrate" if predictions.val else "pool"), calibrator
    )
    recipe.check(wrong_label_mode(discount_wrong_labels))
    if recipe.order != "pool" and predictions.val is None:
        raise UserError(f"--order {order} needs val_logits and val_labels, which {source} lacks.")
    make_writable(out)

    members, examples, classes = predictions.test.logits.shape
    terminal.say(
        f"{source}: {counted(members, 'member')}, {examples:,} test examples, {classes} classes"
    )
    assessment = assess(predictions, recipe, bins, coverage, discount_wrong_labels)
    results = to_plain(assessment.results)
    sections = list(prediction_sections(results, *predictions.test, assessment.calibrator))
    calibrator_file, report_file, results_file = (out / name for name in _OUTPUTS)
    assessment.calibrator.save(calibrator_file)
    write_text(report_file, render(source.resolve().name, verdict(results), sections))
    write_json(results_file, results)
    show_results(results, every_method=True)
    terminal.say(f"Report: {report_file}")
    terminal.say(f"In Python: dre_jax.calibration.load_calibrator({str(calibrator_file)!r})")
