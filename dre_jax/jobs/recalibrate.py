"""``dre-jax calibrate MODEL --data``: the decision fitted again where the model is used."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax import terminal, xla
from dre_jax.calibration.decision import Decision
from dre_jax.calibration.held_out import Answers
from dre_jax.calibration.stage import Settings
from dre_jax.config.fields import updated
from dre_jax.config.schema import Config
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.locating import locate, name_of
from dre_jax.data.splitting.groups import grouped
from dre_jax.data.splitting.learnt import with_copies
from dre_jax.errors import UserError, abbreviated, collected_warnings
from dre_jax.files import check_output
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.model_file import RUN_MODEL_NAME
from dre_jax.inference.targets import Target, queries
from dre_jax.jobs.load import load
from dre_jax.jobs.other_data import read_labelled, unseen
from dre_jax.models.network import Outputs
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.own_data import own_sketches
from dre_jax.runs.scoring import split_outputs

FEWEST_IMAGES, _FOLDS = 10, 5


@xla.in_32_bits
def recalibrate(
    model: Path,
    data: str,
    out: Path | None,
    settings: Mapping[str, Any],
    rule: Mapping[str, Any],
    fields: Mapping[str, Any],
) -> Path:
    """``settings`` and ``rule`` replace the model's own. ``fields`` say how to read the data."""
    ensemble, source = load(model), locate(data)
    path = _new_file(out or Path(f"{model.resolve().stem}_{Path(source).stem}.safetensors"))
    rules = queries(ensemble.specs, **rule) if rule else [t.decision.rule for t in ensemble.targets]
    ensemble, targets = ensemble.remembering(), list[Target]()
    for target, own_rule in zip(ensemble.targets, rules, strict=True):
        if len(rules) > 1:
            terminal.say(f"\nTarget: {target.name}")
        alone = ensemble.with_targets([target])
        split = _labelled(alone, RunFolder(model), source, fields)
        decision = _fitted(
            alone, split, Settings.of(**_settings_of(target.decision) | dict(settings))
        )
        shared = (targets[0].decision if targets else decision).detector
        targets.append(target._replace(decision=replace(decision, rule=own_rule, detector=shared)))
    ensemble.with_targets(targets).save(path)
    terminal.say("This mends its confidence and flags. To make it more accurate, train on them.")
    return path


def _fitted(ensemble: Ensemble, split: Split, chosen: Settings) -> Decision:
    """It says what changes."""
    outputs = split_outputs(ensemble, split, "Calibrating")

    def refitted(rows: np.ndarray) -> Decision:
        groups = None if split.groups is None else split.groups[rows]
        logits, features = (part[:, rows] for part in outputs)
        return ensemble.decision.refitted(logits, features, split.labels[rows], groups, chosen)

    folds = np.unique(split.examples["group"], return_inverse=True)[1] % _FOLDS
    with collected_warnings():  # They would be about parts of the images.
        after = [
            _answers(refitted(np.flatnonzero(folds != fold)), outputs, folds == fold)
            for fold in np.unique(folds)
        ]
    right = outputs.logits.mean(axis=0).argmax(axis=1) == split.labels
    terminal.say(f"On these {len(split):,} images, it is right on {right.mean():.0%}.")
    terminal.say(f"Before: {_state(_answers(ensemble.decision, outputs, folds >= 0))}.")
    terminal.say(f"After, judging each image by the others: {_state(Answers.joined(after))}.")
    return refitted(np.arange(len(split)))


def _new_file(out: Path) -> Path:
    path = out.expanduser() if out.suffix == ".safetensors" else out.expanduser() / RUN_MODEL_NAME
    if path.exists():
        raise UserError(f"{path} exists already. Name another with --out.")
    check_output(path, is_replaceable=False)
    return path


def _settings_of(decision: Decision) -> dict[str, Any]:
    """With a prior on the temperature, since the images are usually few."""
    fields = {"pooling": decision.calibrator.recipe.pooling, "calibrator": "shrunk_ts"}
    fields |= {"wrong_labels": "discount" if decision.calibrator.is_discounted else "keep"}
    return fields | ({"coverage": decision.conformal.coverage} if decision.conformal else {})


def _labelled(ensemble: Ensemble, run: RunFolder, source: Any, fields: Mapping[str, Any]) -> Split:
    form, is_run = ensemble.network.preprocess.form, run.config.is_file()
    reading = {f"data.{name}": value for name, value in form._asdict().items() if name != "shape"}
    config = updated(run.read_config() if is_run else Config(), reading | dict(fields))
    split = read_labelled(config, source, form.shape, ensemble.specs[0], spares_test=True)[1]
    if is_run and (seen := run.learnt.read_seen()) is not None:
        split, _ = unseen(split, with_copies(seen, own_sketches(run), split), name_of(source))
    split = grouped(Dataset(ensemble.class_names, split))[0].whole
    if (count := len(set(split.examples["group"]))) < FEWEST_IMAGES:
        raise UserError(
            f"Calibrating takes at least {FEWEST_IMAGES} independent labelled images, and better "
            f"50. {name_of(source)} has {count}."
        )
    if absent := [n for at, n in enumerate(ensemble.class_names) if at not in split.labels]:
        terminal.say(f"Note: no image is of {abbreviated(absent)}.")
    return split


def _answers(decision: Decision, outputs: Outputs, rows: np.ndarray) -> Answers:
    return decision.apply(decision.observe(*(part[:, rows] for part in outputs)))


def _state(answers: Answers) -> str:
    text = f"{answers.probs.max(axis=1).mean():.0%} sure on average"
    return text if answers.unknown is None else f"{text}, and {answers.unknown.mean():.0%} unknown"
