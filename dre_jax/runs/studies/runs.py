"""The distinct runs of a study: where they live, what they cost, and carrying one out."""

import dataclasses
import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dre_jax import terminal
from dre_jax.calibration.stage import HeldOut
from dre_jax.config import own_code
from dre_jax.config.fields import differences, updated, values_of
from dre_jax.config.own_code import is_code
from dre_jax.config.schema import Config, DataConfig
from dre_jax.data.dataset import Split
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.loading import locate, locate_shift, read_dataset
from dre_jax.data.named.catalogue import SOURCES, stand_in
from dre_jax.data.transforms.shifts import SYNTHETIC, mixed_corruptions, stored_shift
from dre_jax.errors import UserError
from dre_jax.files import open_npz, write_npz
from dre_jax.runs.evaluate import Evaluation, Options, fingerprint, record
from dre_jax.runs.fit import fit
from dre_jax.runs.folder import OtherData, RunFolder
from dre_jax.runs.narration import training_multiply_adds
from dre_jax.runs.planning.own_code import code_fingerprints
from dre_jax.runs.planning.plan import Plan, make_plan
from dre_jax.runs.planning.resolve import requested_config
from dre_jax.runs.run_data import own_splits
from dre_jax.runs.scoring import answered
from dre_jax.runs.studies.file import Study


class Run(NamedTuple):
    title: str
    config: Config
    folder: RunFolder


def distinct_runs(study: Study, workdir: Path) -> dict[Config, Run]:
    """By config with its seed set, and seed by seed, so that a first table comes early."""
    runs: dict[Config, Run] = {}
    for seed in study.seeds:
        for row in study.rows:
            for number, config in enumerate(row.configs, 1):
                part = f" (part {number})" if len(row.configs) > 1 else ""
                seeded = dataclasses.replace(config, seed=seed)
                folder = RunFolder(workdir / "runs" / _folder_name(config) / f"seed_{seed}")
                runs.setdefault(seeded, Run(f"{row.name}{part}, seed {seed}", seeded, folder))
    return runs


@terminal.silenced()
def dry_plan(run: Run) -> Plan:
    """The run's plan, with blank images in place of a named set so that nothing is downloaded."""
    try:
        requested = requested_config(values_of(run.config))
        data = requested.config.data
        if data.name not in SOURCES:
            return make_plan(requested)
        # Measuring large blank images would take seconds a run.
        levels = {"data.mean": data.mean or (0.0,), "data.std": data.std or (1.0,)}
        config = updated(requested.config, levels)
        return make_plan(requested._replace(config=config), stand_in(data))
    except UserError as error:
        raise UserError(f"{run.title}: {error}") from None


def show_plan(study: Study, runs: list[Run]) -> None:
    rows = []
    total = 0
    for index, run in enumerate(runs):
        plan = dry_plan(run)
        trainer = plan.trainer
        work = training_multiply_adds(plan)
        is_done = is_complete(study, run)
        total += 0 if is_done else work
        model = (
            f"{trainer.config.method.members} x {plan.backbone.name if plan.backbone else 'own'}"
        )
        cells = [
            model,
            str(len(trainer.timetable.epochs)),
            f"{2 * work:.1e}",
            "done" if is_done else "to do",
        ]
        rows.append([f"{index}. {run.title}", *cells])
    terminal.show_table(("Run", "Model", "Epochs", "FLOP", ""), rows)
    terminal.say(
        f"{len(runs)} runs (--index 0 to {len(runs) - 1}) for {len(study.rows)} rows; "
        f"{2 * total:.1e} floating-point operations of training remain."
    )


def check_unchanged(study: Study, run: Run) -> None:
    """A run's folder is named after its data's path, which may hold other images by now."""
    if not run.folder.is_trained_in_full():
        return
    try:
        with terminal.silenced():
            if run.config.data.name not in SOURCES:
                own_splits(run.folder, run.folder.read_config())
            if any(is_code(values_of(run.config)[name]) for name in own_code.FIELDS):
                trainer = dry_plan(run).trainer
                run.folder.check_same_code(code_fingerprints(trainer), trainer.network)
            part = run.folder.parts()[0]
            if (
                study.open_set
                and study.open_set not in SOURCES
                and _path(study, "unknown", part).exists()
            ):
                current = fingerprint([_images(study, "unknown", _evaluation(study, run, part))])
                with open_npz(_path(study, "unknown", part)) as arrays:
                    if arrays.get("fingerprint", current) != current:
                        raise OtherData(f"{study.open_set} has changed since it was scored.")
    except OtherData as error:
        raise UserError(
            f"{run.title}: {error} The runs in this folder describe the old data. Choose another "
            "--workdir."
        ) from None


def fetch_other_sets(study: Study, run: Run) -> None:
    """Now, since their absence would else fail every run after its training."""
    reading = ReadOptions(DataConfig(dir=run.config.data.dir))
    source = locate(study.open_set)
    if isinstance(source, str) and source in SOURCES:
        read_dataset(source, reading)
    if study.shift not in (None, SYNTHETIC):
        classes = len(dry_plan(run).trainer.data.targets[0].class_names)
        stored_shift(locate_shift(study.shift), reading, classes)


def other_sets(study: Study) -> list[str]:
    """Those whose logits each run stores, beside its test split's."""
    return [
        name
        for name, is_asked in (("unknown", study.open_set), ("corrupted", study.corrupted))
        if is_asked
    ]


def is_complete(study: Study, run: Run) -> bool:
    return run.folder.is_trained_in_full() and all(
        part.predictions.exists() and not _lacking(study, part) for part in run.folder.parts()
    )


def complete(study: Study, run: Run) -> None:
    if not run.folder.is_trained_in_full() or run.folder.lost_stage():
        fit(values_of(run.config), run.folder.path)
    for part in run.folder.parts():
        for name in _lacking(study, part):
            evaluation = _evaluation(study, run, part)
            if name == "shift":
                record(replace(evaluation, options=Options(shift=study.shift)))
                continue
            images = _images(study, name, evaluation)
            logits = answered(evaluation.ensemble, images, f"{name.title()} images").logits
            arrays = {
                "logits": logits,
                "labels": images.labels,
                "fingerprint": fingerprint([images]),
            }
            write_npz(_path(study, name, part), {"format_version": 1} | arrays)


def other_logits(study: Study, name: str, folder: RunFolder) -> HeldOut:
    with open_npz(_path(study, name, folder)) as arrays:
        return HeldOut(arrays["logits"], labels=arrays.get("labels", np.zeros(0)))


def _lacking(study: Study, folder: RunFolder) -> list[str]:
    has_shift = not study.shift or locate_shift(study.shift) in folder.read_results().get(
        "shift", {}
    )
    return ["shift"] * (not has_shift) + [
        name for name in other_sets(study) if not _path(study, name, folder).exists()
    ]


def _images(study: Study, name: str, evaluation: Evaluation) -> Split:
    if name == "unknown":
        return evaluation.unknown(study.open_set)
    return mixed_corruptions(
        replace(evaluation, options=Options(test_size=study.corrupted)).test_split,
        evaluation.config.seed,
    )


def _evaluation(study: Study, run: Run, folder: RunFolder) -> Evaluation:
    # Where the data lives may have changed since the run was trained.
    config = updated(folder.read_config(), {"data.dir": run.config.data.dir})
    ensemble = folder.read_model(run.config.model.name if is_code(run.config.model.name) else None)
    options = Options(open_set_classes=study.open_set_classes, open_set_share=study.open_set_share)
    return Evaluation(
        folder, ensemble.with_targets([ensemble.targets[folder.part or 0]]), config, options
    )


def _path(study: Study, name: str, folder: RunFolder) -> Path:
    which = (
        study.corrupted
        if name == "corrupted"
        else _digest((study.open_set, study.open_set_classes, study.open_set_share))
    )
    return folder.predictions.with_name(f"{name}_{which}.npz")


def _folder_name(config: Config) -> str:
    # Only fields off their default count, so a field added later renames nothing.
    changed = sorted((name, new) for name, (_, new) in differences(Config(), config).items())
    readable = re.sub(
        r"\W+",
        "_",
        f"{Path(config.data.name).stem}_{config.method.name.rpartition(':')[2]}",
        flags=re.ASCII,
    )
    source = config.data.name, config.data.images, config.data.corrections
    return f"{readable}_{_digest((source, changed))}"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]
