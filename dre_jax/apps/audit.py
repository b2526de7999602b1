"""`audit`: what is amiss in a data set, image by image. It changes none of the user's files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dre_jax import terminal, xla
from dre_jax.apps.report.outline import Outline
from dre_jax.apps.report.run import finding_arrays
from dre_jax.calibration.stage import HeldOut
from dre_jax.config.fields import ConfigLike, given_fields, updated
from dre_jax.config.schema import Config
from dre_jax.data.corrections import DROP, Line, read_lines
from dre_jax.data.dataset import Dataset, TrainingData
from dre_jax.data.findings import Finding, find, summary
from dre_jax.data.loading import load_dataset, materialised
from dre_jax.data.splitting.groups import grouped
from dre_jax.data.splitting.splits import Splitter
from dre_jax.data.targets import UNKNOWN, rule_names
from dre_jax.errors import UserError
from dre_jax.files import PathLike, content_of, make_writable, write_csv
from dre_jax.runs.planning.plan import plan_for
from dre_jax.runs.planning.resolve import requested_config
from dre_jax.runs.scoring import by_target, calibration_data, out_of_fold
from dre_jax.training.heads import fold_probes
from dre_jax.training.loop import Hooks, train

_SHOWN = 2000  # Of each issue, since the page holds every picture itself.
_OF_LABELS = ("conflicting_labels", "suspect_label")
_JUDGES: dict[str, Any] = {
    "method.name": "sne",
    "method.members": 5,
    "method.robust_over": "examples",
    **dict.fromkeys(("eval.risk", "eval.catch", "eval.costs", "eval.guarantee")),
}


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
    """Find copies, conflicting and doubted labels, blank images, outliers and rare classes.

    Args:
        data: As in `fit`. All its splits are audited together.
        out: A folder for ``audit.html`` and ``audit.csv``. It must not hold them yet.
        config: As in `fit`, to name groups, another network or another image size. With
            ``data.corrections``, earlier decisions are applied and copied into the new CSV.
    """
    folder = None if out is None else Path(out).expanduser()
    if folder and (folder / "audit.csv").exists():
        raise UserError(
            f"{folder} holds an audit, which you may have edited. Choose another folder, and keep "
            f"its decisions with --corrections {folder / 'audit.csv'}."
        )
    data = materialised(data)
    requested = requested_config(given_fields(config), data=data)
    settings, dataset = load_dataset(requested.config, data)
    if folder:
        make_writable(folder)
    dataset = grouped(dataset)
    earlier = [e for *_, e in read_lines(settings.data.corrections) if e.action or e.is_retyped]
    parts = []
    rows: list[Row] = []
    lines: list[Sequence[str]] = [Line._fields]
    for at, (held, judged) in enumerate(_judged(updated(settings, _JUDGES), dataset)):
        alone = replace(dataset.of_target(at), class_names=rule_names(dataset.targets)[at])
        # What is amiss with a picture is said once, under the first target.
        found = [f for f in find(alone, held, judged) if not at or f.issue in _OF_LABELS]
        findings = _undecided(found, alone, earlier)
        own = list(_rows(findings, alone))
        rows += own
        lines += map(_line, own, findings)
        photos = finding_arrays(findings, alone, _SHOWN if folder else 0)
        parts.append((dataset.targets[at].name, summary(findings, alone, len(judged)), photos))
    outline = Outline("audit.jinja", parts=parts, has_table=folder and rows)
    outline.show(slice(1))
    if folder:
        outline.write(folder / "audit.html", f"Audit of {Path(settings.data.name).name}")
        write_csv(folder / "audit.csv", [*lines, *earlier])
    rare = [each for _, counts, _ in parts for each in counts["rare_classes"]]
    return Audit(rows, rare)


def _judged(config: Config, dataset: Dataset) -> list[tuple[HeldOut | None, np.ndarray]]:
    """For each target: the images by a model that never saw their group, and which those are."""
    whole = dataset.whole
    folds = Splitter(config.seed, config.data.names_groups).folds(whole, _JUDGES["method.members"])
    if folds is None:
        return [(None, np.arange(0))] * len(dataset.targets)
    none = whole.take(slice(0))
    data = TrainingData(
        dataset.class_names,
        train=whole,
        test=none,
        folds=folds,
        targets=dataset.targets,
        form=dataset.form,
    )
    plan = plan_for(config, data)
    trainer = plan.trainer
    views = [data.of_target(at) for at in range(len(data.targets))]
    if trainer.network.pretrained is not None:
        held = []
        for view, labels in zip(views, whole.label_columns, strict=True):
            features = trainer.features("train")[labels != UNKNOWN]
            own = folds[labels != UNKNOWN]
            clusters, logits = fold_probes(features, view.train, own, len(view.class_names))
            held.append(out_of_fold(clusters, logits, features, view.train, own))
    else:
        with terminal.progress("Training", trainer.timetable.steps) as advance:
            state = train(trainer, trainer.initial_state(), Hooks(advance))
        together = calibration_data(plan.ensemble(trainer.final_variables(state)), trainer)[1]
        held = by_target(together, data.calibration_split, data.targets)
    return [(each, view.calibration_rows) for each, view in zip(held, views, strict=True)]


def _undecided(findings: list[Finding], data: Dataset, earlier: list[Line]) -> list[Finding]:
    # With several targets, a decision on one's label is none on another's.
    own = [e for e in earlier if e.issue not in _OF_LABELS or e.label in data.class_names]
    decided = {(e.content or e.input, e.issue) for e in own}
    inputs = data.examples["input"]
    return [
        each
        for each in findings
        if not earlier
        or (content_of(inputs[each.row]) or inputs[each.row], each.issue) not in decided
    ]


def _rows(findings: Sequence[Finding], data: Dataset) -> Iterator[Row]:
    inputs = data.examples["input"]
    digests = data.examples["digest"]
    names = data.class_names
    for row, issue, score, twin, likelier, _ in findings:
        other = inputs[twin] if twin is not None else "" if likelier is None else names[likelier]
        # Two labels for nearly one picture may both be right: a defect can be tiny.
        is_dropped = twin is not None and ("duplicate" in issue or digests[row] == digests[twin])
        label = names[data.labels[row]]
        split = str(data.split_names[row])
        yield Row(inputs[row], label, issue, other, float(score), split, DROP * bool(is_dropped))


def _line(row: Row, finding: Finding) -> list[str]:
    chance = "" if finding.likelier_chance is None else f"{finding.likelier_chance:.4g}"
    return [*row[:4], f"{row.score:.4g}", *row[5:], chance, row.label, content_of(row.input)]
