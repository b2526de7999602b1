"""The job of ``dre-jax calibrate``: pool, calibrate and report on logits from anywhere."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dre_jax import terminal
from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import Settings
from dre_jax.data.targets import NO_YES, Spec
from dre_jax.errors import UserError, counted
from dre_jax.evaluation.assessment import assess, decide, joined_results
from dre_jax.evaluation.predictions import Predictions, read_labels, read_predictions
from dre_jax.files import make_writable, to_plain, write_json, write_text
from dre_jax.inference.targets import PARTS, queries, rule_names
from dre_jax.report.console import show_results
from dre_jax.report.page import render
from dre_jax.report.sections import prediction_sections
from dre_jax.report.targets import joint_verdict, target_section
from dre_jax.report.verdict import verdict
from dre_jax.runs.folder import RunFolder


def calibrate(
    source: Path, out: Path, rule: Mapping[str, Any], bins: int, order: str | None, **fields: Any
) -> None:
    """Without an ``order``, pool and then calibrate if there is a validation split."""
    if (out / "results.json").exists() or (out / "config.json").exists():
        raise UserError(f"{out} already holds results. Choose another --out, or delete it.")
    specs, parts = _read(source)
    order = order or ("pool_then_calibrate" if parts[0].val else "pool")
    settings = Settings.of(**{"wrong_labels": "keep"} | fields, order=order)
    asked, names = queries(specs, **rule), rule_names(specs)
    if order != "pool" and parts[0].val is None:
        raise UserError(f"--order {order} needs val_logits and val_labels, which {source} lacks.")
    make_writable(out)

    members, examples, classes = parts[0].test.logits.shape
    kinds = f"{classes} classes" if len(parts) == 1 else f"{len(parts)} targets"
    terminal.say(f"{source}: {counted(members, 'member')}, {examples:,} test examples, {kinds}")
    title, each_result = source.resolve().name, []
    for at, predictions in enumerate(parts):
        decision = replace(decide(predictions, settings), rule=asked[at])
        decision.checked(Query(), names[at])
        each_result.append(results := to_plain(assess(predictions, decision, bins)))
        place = out if len(parts) == 1 else out / PARTS / str(at)
        place.mkdir(parents=True, exist_ok=True)
        decision.calibrator.save(calibrator_file := place / "calibrator.json")
        sections = list(prediction_sections(results, predictions.test, decision.calibrator))
        heading = title if len(parts) == 1 else f"{title}: {specs[at].name}"
        write_text(place / "report.html", render(heading, verdict(results), sections))
    if len(parts) > 1:
        results = to_plain(joined_results(specs, each_result))
        page = render(title, joint_verdict(results), [target_section(results)])
        write_text(out / "report.html", page)
    write_json(out / "results.json", results)
    show_results(results, verbose=len(parts) == 1, every_method=True)
    terminal.say(f"Report: {out / 'report.html'}")
    terminal.say(f"In Python: dre_jax.calibration.load_calibrator({str(calibrator_file)!r})")


def _read(source: Path) -> tuple[list[Spec], list[Predictions]]:
    if (source / PARTS).is_dir():
        folder = RunFolder.finished(source)
        targets, parts = folder.read_results()["targets"], folder.parts()
        specs = [Spec(each["name"], tuple(each["class_names"]), each["kind"]) for each in targets]
        return specs, [read_predictions(part.predictions) for part in parts]
    path = source / "predictions.npz" if source.is_dir() else source
    if labels := read_labels(path):
        return [Spec(name, NO_YES, "label") for name in labels], list(labels.values())
    predictions = read_predictions(path)
    return [Spec("", predictions.class_names)], [predictions]
