"""The job of ``dre-jax calibrate``: pool, calibrate and report on logits from anywhere."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dre_jax import terminal
from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import Settings
from dre_jax.errors import UserError, counted
from dre_jax.evaluation.assessment import assess, decide
from dre_jax.evaluation.predictions import read_predictions
from dre_jax.files import make_writable, to_plain, write_json, write_text
from dre_jax.report.console import show_results
from dre_jax.report.page import render
from dre_jax.report.sections import prediction_sections
from dre_jax.report.verdict import verdict

_OUTPUTS = ("calibrator.json", "report.html", "results.json")


def calibrate(
    source: Path, out: Path, rule: Mapping[str, Any], bins: int, order: str | None, **fields: Any
) -> None:
    """Without an ``order``, pool and then calibrate if there is a validation split."""
    if (out / "results.json").exists() or (out / "config.json").exists():
        raise UserError(f"{out} already holds results. Choose another --out, or delete it.")
    predictions = read_predictions(source / "predictions.npz" if source.is_dir() else source)
    order = order or ("pool_then_calibrate" if predictions.val else "pool")
    settings, test = Settings.of(**{"wrong_labels": "keep"} | fields, order=order), predictions.test
    query = Query.of(predictions.class_names, **rule)
    if order != "pool" and predictions.val is None:
        raise UserError(f"--order {order} needs val_logits and val_labels, which {source} lacks.")
    make_writable(out)

    members, examples, classes = predictions.test.logits.shape
    terminal.say(
        f"{source}: {counted(members, 'member')}, {examples:,} test examples, {classes} classes"
    )
    decision = replace(decide(predictions, settings), rule=query)
    decision.checked(Query(), predictions.class_names)
    results = to_plain(assess(predictions, decision, bins))
    sections = list(prediction_sections(results, test, decision.calibrator))
    calibrator_file, report_file, results_file = (out / name for name in _OUTPUTS)
    decision.calibrator.save(calibrator_file)
    write_text(report_file, render(source.resolve().name, verdict(results), sections))
    write_json(results_file, results)
    show_results(results, verbose=True, every_method=True)
    terminal.say(f"Report: {report_file}")
    terminal.say(f"In Python: dre_jax.calibration.load_calibrator({str(calibrator_file)!r})")
