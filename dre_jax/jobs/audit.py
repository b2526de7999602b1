"""`audit`: what is amiss in a data set, image by image. It changes none of the user's files."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dre_jax import terminal, xla
from dre_jax.calibration import Calibrator
from dre_jax.calibration.unknown import LogitsAndScores
from dre_jax.config.fields import updated
from dre_jax.config.loading import ConfigLike, given_fields
from dre_jax.config.schema import Config
from dre_jax.data.corrections import DROP
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.examples import Examples
from dre_jax.data.findings import Finding, copy_findings, model_findings, ranked, summary
from dre_jax.data.splitting.groups import grouped
from dre_jax.errors import UserError
from dre_jax.files import PathLike, make_writable, write_text
from dre_jax.inference.ensemble import Ensemble
from dre_jax.report.galleries import audit_sentences, finding_arrays, finding_sections
from dre_jax.report.page import render
from dre_jax.report.prediction_rows import write_csv
from dre_jax.runs.planning.datasets import load_dataset
from dre_jax.runs.planning.plan import Plan, make_plan
from dre_jax.runs.planning.resolve import Requested, requested_config
from dre_jax.runs.scoring import scored
from dre_jax.training.heads import pretrained_features
from dre_jax.training.judges import probed
from dre_jax.training.loop import Hooks, train

_SHOWN = 60  # Of each issue, on the page.
_FOLDS = 5
# Every image is judged out of fold, as it is.
_ALL_IMAGES = {
    "data.out_of_fold": True,
    "data.keep_copies_together": True,
    **dict.fromkeys(("data.train_size", "data.val_size", "data.test_size", "data.corrections")),
    **dict.fromkeys(("data.example_weights", "train.start_from")),
    "eval.soften_unfamiliar": False,
    "data.imbalance": 1.0,
    "data.label_noise": 0.0,
}
_HOW_TO_ACT = (
    "audit.csv lists them all. In its column action, write drop, keep, or relabel to take the "
    "class in the column other. Copies are set to drop, and the rest is left to you. Then train "
    "with --corrections audit.csv."
)


class Row(NamedTuple):
    """A line of audit.csv."""

    input: str
    label: str
    issue: str
    other: str  # The twin's path, or the likelier class.
    score: float
    split: str
    action: str


class Audit(NamedTuple):
    rows: list[Row]  # By issue, the worst first.
    rare_classes: list[tuple[str, int]]  # With their numbers of images, the rarest first.


@xla.in_32_bits
def audit(data: Any, out: PathLike | None = None, *, config: ConfigLike = None) -> Audit:
    """Find copies, conflicting and doubted labels, outliers and rare classes.

    Args:
        data: As in `fit`. All its splits are audited together.
        out: A folder for ``audit.html`` and ``audit.csv``. It must not hold them yet.
        config: As in `fit`, to name groups, another network or another image size.
    """
    folder = None if out is None else Path(out).expanduser()
    if folder and (folder / "audit.csv").exists():
        raise UserError(f"{folder} holds an audit, which you may have edited. Choose another.")
    requested = requested_config(given_fields(config), data=data)
    settings, dataset = load_dataset(requested.config, data)
    if folder:
        make_writable(folder)
    examples = Examples(dataset.class_names, grouped(dataset)[0].splits())
    judged, doubts = _doubts(settings, examples)
    findings = ranked([*copy_findings(examples.listed), *doubts])
    found, rows = summary(findings, examples, judged), list(_rows(findings, examples))
    paragraphs = [audit_sentences(found), *([_HOW_TO_ACT] if rows else [])]
    terminal.say(" ".join(paragraphs if folder else paragraphs[:1]))
    if folder:
        sections = list(finding_sections(found, finding_arrays(findings, examples, _SHOWN)))
        title = f"Audit of {Path(settings.data.name).name}"
        write_text(folder / "audit.html", render(title, paragraphs, sections))
        lines = ([*row[:4], f"{row.score:.4g}", *row[5:]] for row in rows)
        write_csv(folder / "audit.csv", [Row._fields, *lines])
    return Audit(rows, found["rare_classes"])


def _doubts(config: Config, examples: Examples) -> tuple[int, list[Finding]]:
    """How many images a model could judge, and what it found."""
    whole = _one_split(examples.splits)
    fields: dict[str, Any] = _ALL_IMAGES | {"method.name": "sne", "method.members": _FOLDS}
    # A plan wants a test split, which nothing here reads.
    dataset = Dataset(tuple(examples.class_names), whole, None, whole.take(slice(1)))
    plan = make_plan(Requested(updated(config, fields), frozenset()), dataset)
    if (folds := plan.trainer.data.folds) is None:
        return 0, []
    rows, (logits, scores) = np.flatnonzero(folds >= 0), _judged(plan, folds)
    return len(rows), list(model_findings(rows, logits[0], whole.labels[rows], scores))


def _judged(plan: Plan, folds: np.ndarray) -> LogitsAndScores:
    trainer, network, data = plan.trainer, plan.trainer.network, plan.trainer.data
    if network.pretrained is not None:
        features = pretrained_features(network, trainer.inputs.train)
        return probed(features, data.train.labels, folds, network.classes)
    with terminal.progress("Training", trainer.timetable.steps) as advance:
        members = trainer.final_variables(train(trainer, trainer.initial_state(), Hooks(advance)))
    unfitted = Calibrator(plan.recipe, len(members), network.classes)
    _, found = scored(
        Ensemble(network, plan.backbone, members, data.class_names, unfitted), trainer
    )
    assert found.val and found.unknown and found.unknown.val is not None  # noqa: PT018
    return LogitsAndScores(found.val.logits, found.unknown.val)


def _one_split(splits: Mapping[str, Split]) -> Split:
    first, *_ = parts = list(splits.values())
    labels, tags = (np.concatenate([getattr(s, key) for s in parts]) for key in ("labels", "tags"))
    # Files are decoded into one store, which may be too large to copy.
    if all(part.store is first.store for part in parts):
        return Split(first.store, np.concatenate([part.rows for part in parts]), labels, tags=tags)
    return dataclasses.replace(
        Split.of(np.concatenate([s.images() for s in parts]), labels), tags=tags
    )


def _rows(findings: Sequence[Finding], examples: Examples) -> Iterator[Row]:
    inputs, labels, names = examples.listed.inputs, examples.listed.labels, examples.class_names
    for row, issue, score, twin, likelier in findings:
        other = inputs[twin] if twin is not None else "" if likelier is None else names[likelier]
        split, action = str(examples.split_names[row]), "" if twin is None else DROP
        yield Row(inputs[row], names[labels[row]], issue, other, float(score), split, action)
