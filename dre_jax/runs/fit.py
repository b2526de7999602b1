"""`fit`, `finish` and `distill`: one path for the command line, notebooks and tests."""

import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax import hosts, terminal, xla
from dre_jax.config.fields import ConfigLike, differences, flatten, given_fields, updated
from dre_jax.config.own_code import import_named
from dre_jax.data.dataset import TrainingData
from dre_jax.data.loading import materialised
from dre_jax.data.splitting.groups import History
from dre_jax.errors import FROM_PYTHON, UserError
from dre_jax.files import PathLike
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.prediction import each_answers
from dre_jax.models.adapters import OwnModule
from dre_jax.optional import reports
from dre_jax.runs import outputs
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.manifest import Manifest
from dre_jax.runs.narration import require_tensorboard
from dre_jax.runs.planning.checks import check_names, idle_settings
from dre_jax.runs.planning.plan import Plan, Teacher, make_plan, plan_for
from dre_jax.runs.planning.resolve import Requested, requested_config
from dre_jax.runs.run_data import own_splits
from dre_jax.runs.scoring import split_outputs
from dre_jax.runs.stages import Callback, run_stages
from dre_jax.training import checkpoints
from dre_jax.training.step import ExampleLoss
from dre_jax.training.trainer import CODE_FIELDS, OwnCode, OwnOptimizer

# The student keeps as many weights as all its teachers together.
_STUDENT = {
    "method.name": "edge_popup",
    "method.members": 1,
    "train.label_smoothing": 0,
    "train.loss": None,
    "train.minutes": None,
    "train.start_from": None,
}


@xla.in_32_bits
def fit(
    config: ConfigLike = None,
    workdir: PathLike | None = None,
    *,
    data: Any = None,
    module: OwnModule | None = None,
    optimizer: OwnOptimizer | None = None,
    loss: ExampleLoss | None = None,
    callback: Callback | None = None,
) -> Ensemble:
    """Train, calibrate and evaluate an ensemble.

    Args:
        config: A preset's name, a config file, a ConfigDict, or a dictionary of the fields to
            change, nested or dotted. One that names no method and no lams gets the default
            recipe: the preset ``photos`` for images of 64 pixels or more, and else ``auto``.
        workdir: The run folder. An unfinished run in it is resumed. A finished one is loaded, and
            calibrated or evaluated again if those settings changed. Without it no run file is
            written.
        data: In place of ``data.name``: a name or path, a pair ``(images, labels)``, a Grain
            data set of pairs or of dictionaries with ``image`` and ``label``, a DataFrame like a
            CSV, or a dictionary with the keys of a data ``.npz`` file.
            Colours are RGB, not OpenCV's BGR.
        module: Your own Flax module in place of ``model.name``, or a `SharedTrunk`. It is called
            as ``module(images, train=...)``, and its ``kernel`` parameters are masked.
        optimizer: An Optax optimiser in place of the config's, or a function from the number of
            steps to one. It sees a flat dictionary by path, such as ``"classifier/kernel"``.
        loss: ``loss(logits, targets)`` in place of the cross-entropy. Both have the shape
            (examples, classes), the targets as probabilities; it returns one loss an example.
        callback: Gets each epoch's metrics, as a line of ``metrics.jsonl`` holds them.
    """
    started = time.monotonic()
    folder = None if workdir is None else RunFolder(Path(workdir).expanduser())
    with _logged(folder):
        plan = _plan(
            given_fields(config), folder, materialised(data), OwnCode(module, optimizer, loss)
        )
        return _run(plan, folder, started, callback)


def _plan(given: Mapping[str, Any], folder: RunFolder | None, data: Any, code: OwnCode) -> Plan:
    begun = folder if folder and folder.is_claimed() else None
    for field, argument in zip(CODE_FIELDS, code, strict=True):
        given = (
            given
            if argument is None
            else {**given, field: argument if isinstance(argument, str) else FROM_PYTHON}
        )
    requested = requested_config(given, begun.read_choices() if begun else None, data)
    code = OwnCode(*(None if isinstance(each, str) else each for each in code))  # type: ignore[arg-type]
    if begun:
        begun.check_same_training(requested.config)
    plan = make_plan(requested, data, code, begun=begun)
    for note in idle_settings(requested.config, plan.chosen, plan.trainer):
        terminal.say(f"Note: {note}")
    return plan


@contextlib.contextmanager
def _logged(folder: RunFolder | None) -> Iterator[None]:
    """A finished run's folder is left as it is."""
    is_open = folder and hosts.is_first() and not folder.is_finished()
    with terminal.logged() as lines:
        yield
    if folder and is_open:
        with folder.log.open("a", encoding="utf-8") as log:
            print(*lines, sep="\n", file=log)


def _run(
    plan: Plan, folder: RunFolder | None, started: float, callback: Callback | None = None
) -> Ensemble:
    if plan.config.train.tensorboard:
        if folder is None:
            raise UserError("train.tensorboard writes into the run folder, so it needs a workdir.")
        require_tensorboard()
    if hosts.are_several() and not hosts.all_agree(ascii((plan.config, plan.fingerprints))):
        raise UserError("The processes of this run were given different configs or data.")
    return _shown(run_stages(plan, folder, started, callback), folder, plan)


def _shown(ensemble: Ensemble, folder: RunFolder | None, plan: Plan) -> Ensemble:
    report = reports()
    if report:
        report.show_results(ensemble.results, folder and folder.path, plan.config.eval.verbose)
    return ensemble


@xla.in_32_bits
def finish(run: PathLike, *, data: Any = None, module: OwnModule | None = None) -> Ensemble:
    """Calibrate, evaluate and save a stopped run at its last checkpoint, without training.

    The checkpoint stays, so the run's own command can still take it to its end.

    Args:
        run: The run folder.
        data: The run's data, if it came from memory or has moved.
        module: The Flax module, if the run was trained on your own. As a name, it may follow that
            of a method of your own, after a comma.
    """
    folder = RunFolder(Path(run).expanduser())
    if not folder.config.exists():
        raise UserError(f"{run} is not the folder of a run.")
    for name in module.split(",") if isinstance(module, str) else ():
        module = None if import_named(name) == folder.read_config().method.name else name
    is_trained = folder.is_trained_in_full() and not folder.lost_stage()
    if is_trained and not folder.stale_stage():
        terminal.say(f"{folder.path} is finished already. It is left as it is.")
        return folder.read_model(module)
    # Nothing is trained, so the loss and the optimiser are not needed.
    config = folder.read_config()
    with folder.locked():
        plan = make_plan(
            Requested(config, frozenset()), data, OwnCode(module), begun=folder, trains=False
        )
        folder.check_same_code({"module": plan.fingerprints["module"]}, plan.trainer.network)
        if is_trained:
            outputs.redo(plan, folder, str(folder.stale_stage()))
            ensemble = folder.read_model(module)
        else:
            like = checkpoints.without_optimizer(plan.trainer.state_shapes)
            state = checkpoints.restore(folder.checkpoints, like)
            if state is None:
                raise UserError(
                    f"{run} stopped before its first checkpoint. Run its command again."
                )
            ensemble = outputs.finalize(plan, state, folder.read_epochs(), folder)
    return _shown(ensemble, folder, plan)


@xla.in_32_bits
def distill(
    run: PathLike,
    workdir: PathLike | None = None,
    *,
    config: Mapping[str, Any] | None = None,
    data: Any = None,
    module: OwnModule | None = None,
) -> Ensemble:
    """Train one sparse network to give a finished run's probabilities on its training images.

    Args:
        run: The teacher's run folder.
        workdir: The student's run folder, as in `fit`.
        config: Fields to change. The rest is the teacher's, with one edge-popup member.
        data: The teacher's data, if it came from memory or has moved.
        module: The Flax module, if the teacher was trained on your own.
    """
    started = time.monotonic()
    folder = RunFolder.finished(run)
    if workdir is not None and Path(workdir).expanduser().resolve() == folder.path.resolve():
        raise UserError("The student needs a folder of its own, not its teacher's.")
    teacher = folder.read_model(module)
    results = folder.read_results()
    student = None if workdir is None else RunFolder(Path(workdir).expanduser())
    # A student that has begun has its own record of its splits.
    origin = (
        student
        if student and student.is_claimed() and student.read_fingerprints()["teacher"]
        else folder
    )
    teachers = origin.read_config()
    optimizer = {"train.optimizer": teachers.train.optimizer.replace(FROM_PYTHON, "sgd")}
    students = updated(teachers, _STUDENT | optimizer | flatten(config or {}))
    if any(
        name.startswith("data.") or name == "seed"
        for name in differences(teachers, students, ["training"])
    ):
        raise UserError(
            "The student needs its teacher's data and splits, or it would be tested on images "
            "that the teacher learnt. Leave the seed and the data as they are."
        )
    found = own_splits(origin, students, data)
    splits = _with_validation(found.splits)
    check_names(found.config)
    plan = plan_for(found.config, splits, OwnCode(module))
    trainer = plan.trainer
    manifest = Manifest.of(splits, History(folder.read_manifest().digests("inherited")))

    def targets() -> Any:
        ours, theirs = (
            each.trunk and each.trunk.identity for each in (trainer.network, teacher.network)
        )
        images = (trainer.inputs if ours and ours == theirs else trainer.data).train
        logits, features = split_outputs(teacher, images, "Teacher")
        each = each_answers(teacher.targets, logits, features, ())
        return np.hstack([own.probs for own in each], dtype=np.float32)

    terminal.say(f"Teacher: {teacher!r}")
    teacher_metrics = {
        "run": str(run),
        "ensemble": results.get("targets", [results])[0]["test"]["ensemble"],
        "cost": results["cost"],
    }
    plan = dataclasses.replace(
        plan,
        manifest=manifest,
        source=found.source if origin is folder else origin.read_fingerprints()["data"],
        trainer=dataclasses.replace(plan.trainer, soft_targets=targets),
        teacher=Teacher(hashlib.sha256(folder.model.read_bytes()).hexdigest(), teacher_metrics),
    )
    return _run(plan, student, started)


def _with_validation(splits: TrainingData) -> TrainingData:
    """A teacher with folds has no validation split to pass on, so its fullest fold becomes one."""
    if splits.folds is None:
        return splits
    is_held = splits.folds == np.bincount(splits.folds[splits.folds >= 0]).argmax()
    return replace(
        splits, train=splits.train.take(~is_held), val=splits.train.take(is_held), folds=None
    )
