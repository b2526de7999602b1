"""The distinct runs of a study: where they live, what they cost, and carrying one out."""

import dataclasses
import hashlib
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dre_jax import terminal
from dre_jax.calibration.held_out import HeldOut
from dre_jax.config.fields import differences, updated, values_of
from dre_jax.config.schema import Config
from dre_jax.config.study import Study
from dre_jax.data.dataset import Split
from dre_jax.data.locating import locate_shift
from dre_jax.data.named.catalogue import SOURCES, stand_in
from dre_jax.data.slices import Slicing
from dre_jax.data.transforms.shifts import mixed_corruptions
from dre_jax.errors import UserError
from dre_jax.files import open_npz, write_npz
from dre_jax.inference.ensemble import Ensemble
from dre_jax.jobs.evaluate import Evaluation, Options, fingerprint, record
from dre_jax.jobs.fit import fit
from dre_jax.runs.folder import OtherData, RunFolder
from dre_jax.runs.narration import training_multiply_adds
from dre_jax.runs.own_data import own_splits
from dre_jax.runs.planning.plan import Plan, make_plan
from dre_jax.runs.planning.resolve import requested_config
from dre_jax.runs.scoring import answered, member_outputs
from dre_jax.training.encoding import encoded
from dre_jax.training.probes import linear_probe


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
    rows, total = [], 0
    for index, run in enumerate(runs):
        trainer = (plan := dry_plan(run)).trainer
        work, is_done = training_multiply_adds(plan), is_complete(study, run)
        total += 0 if is_done else work
        model = f"{trainer.config.method.members} x {plan.backbone and plan.backbone.name}"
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
            if study.open_set and study.open_set not in SOURCES and not _lacks_unknown(study, run):
                with open_npz(_unknown_path(study, run)) as arrays:
                    current = fingerprint([_unknown(study, run)[1]])
                    if arrays.get("fingerprint", current) != current:
                        raise OtherData(f"{study.open_set} has changed since it was scored.")
    except OtherData as error:
        raise UserError(
            f"{run.title}: {error} The runs in this folder describe the old data. Choose another "
            "--workdir."
        ) from None


def is_complete(study: Study, run: Run) -> bool:
    lacks = (_lacks_shift, _lacks_unknown, _lacks_corrupted)
    is_trained = run.folder.is_trained_in_full() and run.folder.predictions.exists()
    return is_trained and not any(each(study, run) for each in lacks)


def complete(study: Study, run: Run) -> None:
    if not run.folder.is_trained_in_full() or run.folder.lost_stage():
        fit(values_of(run.config) | {"eval.verbose": True}, run.folder.path)
    if _lacks_shift(study, run):
        record(_evaluation(run, Options(shift=study.shift)))
    if _lacks_unknown(study, run):
        ensemble, unknown = _unknown(study, run)
        logits = answered(ensemble, unknown, "Unknown classes").logits
        arrays = {"format_version": 1, "logits": logits, "fingerprint": fingerprint([unknown])}
        write_npz(_unknown_path(study, run), arrays)
    if _lacks_corrupted(study, run):
        evaluation = _evaluation(run, Options(test_size=study.corrupted))
        corrupted = mixed_corruptions(evaluation.test_split, run.config.seed)
        logits = answered(evaluation.ensemble, corrupted, "Corrupted images").logits
        arrays = {"format_version": 1, "logits": logits, "labels": corrupted.labels}
        write_npz(_corrupted_path(study, run), arrays)


def unknown_logits(study: Study, run: Run) -> np.ndarray:
    with open_npz(_unknown_path(study, run)) as arrays:
        return arrays["logits"]


def corrupted_logits(study: Study, run: Run) -> HeldOut:
    with open_npz(_corrupted_path(study, run)) as arrays:
        return HeldOut(arrays["logits"], labels=arrays["labels"])


def refitted_logits(run: Run) -> np.ndarray:
    """Of the test split, by heads fitted on even slices of held-out examples."""
    if not (path := run.folder.path / "refitted.npz").exists():
        config, ensemble = run.folder.read_config(), run.folder.read_model()
        data = encoded(own_splits(run.folder, config), ensemble.network, config.data)
        classes, logits = len(data.class_names), []
        for slot in range(len(ensemble.members)):
            held = data.val or data.train.take(np.flatnonzero(data.folds == slot))
            slices = np.unique(held.examples["slice"], return_inverse=True)[1]
            weights = Slicing.of(slices, held.labels, classes).weights
            known, new = (
                member_outputs(ensemble, slot, s, "Refitting")[1] for s in (held, data.test)
            )
            logits.append(linear_probe(known, held.labels, classes, weights=weights)(new))
        write_npz(path, {"format_version": 1, "logits": np.array(logits)})
    with open_npz(path) as arrays:
        return arrays["logits"]


def _unknown(study: Study, run: Run) -> tuple[Ensemble, Split]:
    evaluation = _evaluation(run, Options(open_set_classes=study.open_set_classes))
    return evaluation.ensemble, evaluation.unknown(study.open_set)


def _evaluation(run: Run, options: Options) -> Evaluation:
    # Where the data lives may have changed since the run was trained.
    stored = run.folder.read_config()
    config = dataclasses.replace(
        stored, data=dataclasses.replace(stored.data, dir=run.config.data.dir)
    )
    return Evaluation(run.folder, run.folder.read_model(), config, options)


def _lacks_shift(study: Study, run: Run) -> bool:
    return bool(study.shift) and locate_shift(study.shift) not in run.folder.read_results().get(
        "shift", {}
    )


def _lacks_unknown(study: Study, run: Run) -> bool:
    return bool(study.open_set) and not _unknown_path(study, run).exists()


def _lacks_corrupted(study: Study, run: Run) -> bool:
    return bool(study.corrupted) and not _corrupted_path(study, run).exists()


def _corrupted_path(study: Study, run: Run) -> Path:
    return run.folder.path / f"corrupted_{study.corrupted}.npz"


def _unknown_path(study: Study, run: Run) -> Path:
    return (
        run.folder.path / f"unknown_{_digest((study.open_set, tuple(study.open_set_classes)))}.npz"
    )


def _folder_name(config: Config) -> str:
    # Only fields off their default count, so a field added later renames nothing.
    changed = sorted((name, new) for name, (_, new) in differences(Config(), config).items())
    readable = re.sub(
        r"\W+", "_", f"{Path(config.data.name).stem}_{config.method.name}", flags=re.ASCII
    )
    return f"{readable}_{_digest((config.data.name, changed))}"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]
