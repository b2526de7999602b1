"""``dre-jax calibrate``: of logits from anywhere, or of a model on images from where it is used."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax import terminal, xla
from dre_jax.apps.report.outline import Outline
from dre_jax.apps.report.run import show_results, write_page
from dre_jax.calibration.decision import Decision
from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import Answers, Settings
from dre_jax.config.fields import updated
from dre_jax.config.schema import Config
from dre_jax.data.dataset import Split
from dre_jax.data.loading import locate, name_of
from dre_jax.data.splitting.groups import grouped
from dre_jax.data.targets import NO_YES, Target, rule_names
from dre_jax.errors import UserError, abbreviated, collected_warnings, counted
from dre_jax.files import check_output, make_writable, to_plain, write_json
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.model_file import RUN_MODEL_NAME
from dre_jax.inference.prediction import PARTS, FittedTarget, queries
from dre_jax.models.network import Outputs
from dre_jax.runs.folder import RunFolder, load
from dre_jax.runs.manifest import Manifest
from dre_jax.runs.metrics import assess, decide, joined_results
from dre_jax.runs.planning.checks import check_rule
from dre_jax.runs.predictions import Predictions, read_labels, read_predictions
from dre_jax.runs.run_data import manifest_of, read_labelled, unseen
from dre_jax.runs.scoring import appearance_of, split_outputs

FEWEST_IMAGES = 10
_FOLDS = 5


def calibrate(
    source: Path, out: Path, rule: Mapping[str, Any], bins: int, order: str | None, **fields: Any
) -> None:
    """Without an ``order``, pool and then calibrate if there is a validation split."""
    if (out / "results.json").exists() or (out / "config.json").exists():
        raise UserError(f"{out} already holds results. Choose another --out, or delete it.")
    targets, parts = _read(source)
    order = order or ("pool_then_calibrate" if parts[0].val else "pool")
    settings = Settings.of(**{"wrong_labels": "keep"} | fields, order=order)
    asked = queries(targets, **rule)
    names = rule_names(targets)
    if order != "pool" and parts[0].val is None:
        raise UserError(f"--order {order} needs val_logits and val_labels, which {source} lacks.")
    make_writable(out)

    members, examples, classes = parts[0].test.logits.shape
    kinds = f"{classes} classes" if len(parts) == 1 else f"{len(parts)} targets"
    terminal.say(f"{source}: {counted(members, 'member')}, {examples:,} test examples, {kinds}")
    title = source.resolve().name
    each_result = []
    for at, predictions in enumerate(parts):
        decision = replace(decide(predictions, settings), rule=asked[at])
        decision.checked(Query(), names[at])
        results = to_plain(assess(predictions, decision, bins))
        each_result.append(results)
        place = out if len(parts) == 1 else out / PARTS / str(at)
        place.mkdir(parents=True, exist_ok=True)
        calibrator_file = place / "calibrator.json"
        decision.calibrator.save(calibrator_file)
        heading = title if len(parts) == 1 else f"{title}: {targets[at].name}"
        write_page(place / "report.html", heading, results, predictions.test, decision.calibrator)
    if len(parts) > 1:
        results = to_plain(joined_results(targets, each_result))
        Outline("targets.jinja", results=results).write(out / "report.html", title)
    write_json(out / "results.json", results)
    show_results(results, verbose=len(parts) == 1, every_method=True)
    terminal.say(f"Report: {out / 'report.html'}")
    terminal.say(f"In Python: dre_jax.calibration.load_calibrator({str(calibrator_file)!r})")


def _read(source: Path) -> tuple[list[Target], list[Predictions]]:
    if (source / PARTS).is_dir():
        folder = RunFolder.finished(source)
        stored = folder.read_results()["targets"]
        parts = folder.parts()
        targets = [
            Target(each["name"], tuple(each["class_names"]), each["kind"]) for each in stored
        ]
        return targets, [read_predictions(part.predictions) for part in parts]
    path = source / "predictions.npz" if source.is_dir() else source
    labels = read_labels(path)
    if labels:
        return [Target(name, NO_YES, "label") for name in labels], list(labels.values())
    predictions = read_predictions(path)
    return [Target("", predictions.class_names)], [predictions]


@xla.in_32_bits
def recalibrate(
    model: Path,
    data: str,
    out: Path | None,
    settings: Mapping[str, Any],
    rule: Mapping[str, Any],
    fields: Mapping[str, Any],
    module: str | None = None,
) -> Path:
    """``settings`` and ``rule`` replace the model's own. ``fields`` say how to read the data."""
    ensemble = load(model, module=module)
    source = locate(data)
    path = _new_file(out or Path(f"{model.resolve().stem}_{Path(source).stem}.safetensors"))
    rules = (
        queries(ensemble.targets, **rule) if rule else [t.decision.rule for t in ensemble.targets]
    )
    run = RunFolder(model)
    is_run = run.config.is_file()
    config = updated(run.read_config() if is_run else Config(), fields)
    manifest = manifest_of(run) if is_run else Manifest({})
    dataset = read_labelled(config, source, ensemble, spares_test=True)
    dataset = grouped(dataset.changed(lambda _, split: unseen(split, manifest, name_of(source))))
    settings = {"false_alarms": config.eval.false_alarms, **settings}
    for at, (own_rule, names) in enumerate(zip(rules, rule_names(ensemble.targets), strict=True)):
        _check_enough(dataset.of_target(at).whole, own_rule, names, name_of(source))
    ensemble = ensemble.remembering()
    targets: list[FittedTarget] = []
    for at, target in enumerate(ensemble.targets):
        if len(rules) > 1:
            terminal.say(f"\nTarget: {target.name}")
        chosen = Settings.of(**_settings_of(target.decision) | settings)
        decision, lines = _fitted(
            ensemble.with_targets([target]), dataset.of_target(at).whole, chosen
        )
        shared = (targets[0].decision if targets else decision).detector
        decision = replace(decision, rule=rules[at], detector=shared)
        decision.checked(Query(), rule_names(ensemble.targets)[at])
        targets.append(replace(target, decision=decision))
        terminal.say(lines)
    ensemble.with_targets(targets).save(path)
    terminal.say("This mends its confidence and flags. To make it more accurate, train on them.")
    return path


def _fitted(ensemble: Ensemble, split: Split, chosen: Settings) -> tuple[Decision, str]:
    """With what changes, in words."""
    outputs = split_outputs(ensemble, split, "Calibrating")
    looks = appearance_of(split)
    chosen = chosen._replace(has_subjects=all(split.examples["subject"]))

    def refitted(rows: np.ndarray) -> Decision:
        groups = None if split.groups is None else split.groups[rows]
        logits, features = (part[:, rows] for part in outputs)
        columns = {"labels": split.labels[rows], "groups": groups, "appearance": looks[rows]}
        return ensemble.decision.refitted(logits, features, chosen, **columns)

    folds = np.unique(split.examples["group"], return_inverse=True)[1] % _FOLDS
    with collected_warnings():  # They would be about parts of the images.
        after = [
            _answers(refitted(np.flatnonzero(folds != fold)), outputs, folds == fold)
            for fold in np.unique(folds)
        ]
    right = outputs.logits.mean(axis=0).argmax(axis=1) == split.labels
    return refitted(np.arange(len(split))), (
        f"On these {len(split):,} images, it is right on {right.mean():.0%}.\n"
        f"Before: {_state(_answers(ensemble.decision, outputs, folds >= 0))}.\n"
        f"After, judging each image by the others: {_state(Answers.joined(after))}."
    )


def _new_file(out: Path) -> Path:
    path = out.expanduser() if out.suffix == ".safetensors" else out.expanduser() / RUN_MODEL_NAME
    if path.exists():
        raise UserError(f"{path} exists already. Name another with --out.")
    check_output(path, is_replaceable=False)
    return path


def _settings_of(decision: Decision) -> dict[str, Any]:
    """With a prior on the temperature, since the images are usually few."""
    fields = {"pooling": decision.calibrator.pooling, "calibrator": "shrunk_ts"}
    fields |= {"wrong_labels": "discount" if decision.calibrator.is_discounted else "keep"}
    return fields | ({"coverage": decision.conformal.coverage} if decision.conformal else {})


def _check_enough(split: Split, rule: Query, names: Sequence[str], source: str) -> None:
    count = len(set(split.examples["group"]))
    if count < FEWEST_IMAGES:
        raise UserError(
            f"Calibrating takes at least {FEWEST_IMAGES} independent labelled images, and better "
            f"50. {source} has {count}."
        )
    check_rule(rule, split, names)
    absent = [name for at, name in enumerate(names) if at not in split.labels]
    if absent:
        terminal.say(f"Note: no image is of {abbreviated(absent)}.")


def _answers(decision: Decision, outputs: Outputs, rows: np.ndarray) -> Answers:
    return decision.apply(decision.observe(*(part[:, rows] for part in outputs)))


def _state(answers: Answers) -> str:
    text = f"{answers.probs.max(axis=1).mean():.0%} sure on average"
    return text if answers.unknown is None else f"{text}, and {answers.unknown.mean():.0%} unknown"
