"""`fit`: one path for the command line, notebooks and tests."""

import contextlib
import dataclasses
import operator
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dre_jax import hosts, terminal, xla
from dre_jax.config.fields import differences
from dre_jax.config.loading import ConfigLike, given_fields
from dre_jax.core.algorithm import State
from dre_jax.errors import UserError
from dre_jax.files import PathLike, to_plain
from dre_jax.inference.ensemble import Ensemble
from dre_jax.jobs import evaluate
from dre_jax.models.adapters import OwnModule
from dre_jax.report.console import show_results
from dre_jax.runs import outputs
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.narration import announce, epoch_line
from dre_jax.runs.planning.budget import fitted_to_budget
from dre_jax.runs.planning.idle_settings import idle_settings
from dre_jax.runs.planning.own_code import OwnCode
from dre_jax.runs.planning.plan import Plan, make_plan
from dre_jax.runs.planning.resolve import requested_config
from dre_jax.runs.planning.warm_start import warmed_state
from dre_jax.training import checkpoints, tensorboard
from dre_jax.training.loop import Hooks, train
from dre_jax.training.step import ExampleLoss
from dre_jax.training.trainer import OwnOptimizer

Callback = Callable[[dict[str, Any]], object]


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
        data: In place of ``data.name``: a name or path, a pair ``(images, labels)``, or a
            dictionary with the keys of a data ``.npz`` file.
        module: Your own Flax module in place of ``model.name``, or a `SharedTrunk`. It is called
            as ``module(images, train=...)``, and its ``kernel`` parameters are masked.
        optimizer: An Optax optimiser in place of the config's, or a function from the number of
            steps to one. It sees a flat dictionary by path, such as ``"classifier/kernel"``.
        loss: ``loss(logits, targets)`` in place of the cross-entropy. Both have the shape
            (examples, classes), the targets as probabilities; it returns one loss an example.
        callback: Gets each epoch's figures, as a line of ``metrics.jsonl`` holds them.
    """
    started = time.monotonic()
    folder = None if workdir is None else RunFolder(Path(workdir).expanduser())
    plan = plan_run(given_fields(config), folder, data, OwnCode(module, optimizer, loss))
    return run_stages(plan, folder, started, data, callback)


def plan_run(
    given: Mapping[str, Any],
    folder: RunFolder | None,
    data: Any,
    own: OwnCode,
    teacher: RunFolder | None = None,
) -> Plan:
    stored = folder.read_stored_config() if folder else None
    has_own_code = own.module is not None or own.optimizer is not None
    requested = requested_config(given, stored, data, has_own_code)
    if folder and stored:
        folder.check_same_training(requested.config)
    plan = make_plan(requested, data, own, begun=folder if stored else teacher)
    # A student's config is mostly its teacher's, and not the user's.
    for note in [] if teacher else idle_settings(requested.config, plan):
        terminal.say(f"Note: {note}")
    return plan


def run_stages(
    plan: Plan,
    folder: RunFolder | None,
    started: float,
    data: Any = None,
    callback: Callback | None = None,
) -> Ensemble:
    """Do those stages of the plan that the folder lacks. ``started`` is for a time budget."""
    config = plan.config
    _check_ready(plan, folder)
    state = None
    is_new = not hosts.on_first(lambda: bool(folder and folder.is_claimed()))
    # These two can still refuse the run, and should before its folder is made.
    if is_new and (config.train.minutes or config.train.start_from):
        if folder:
            folder.check_empty()
        state = _first_state(plan)
        if config.train.minutes:
            plan = fitted_to_budget(plan, state, started + 60 * config.train.minutes)
    ensemble = (
        _train(plan, None, state, callback)
        if folder is None
        else _advance(plan, folder, state, callback)
    )
    assert ensemble.results is not None
    show_results(ensemble.results)
    if folder and config.eval.after_training:
        options = evaluate.requested_by(config, ensemble.results)
        if options.shift or options.open_set:
            evaluation = evaluate.Evaluation(folder, ensemble, config, options, data)
            hosts.on_first(lambda: to_plain(evaluate.record(evaluation)))
        return dataclasses.replace(ensemble, results=folder.read_results())
    return ensemble


def _check_ready(plan: Plan, folder: RunFolder | None) -> None:
    config, network = plan.config, plan.trainer.network
    for name in ("train.tensorboard", "eval.after_training"):
        if folder is None and operator.attrgetter(name)(config):
            raise UserError(f"{name} writes into the run folder, so it needs a workdir.")
    if config.train.tensorboard:
        tensorboard.require()
    if config.eval.after_training:
        evaluate.check_available(config, network.preprocess.image_shape, network.classes)
    if hosts.are_several() and not hosts.all_agree(ascii((config, plan.fingerprints))):
        raise UserError("The processes of this run were given different configs or data.")


def _advance(
    plan: Plan, folder: RunFolder, state: State | None, callback: Callback | None
) -> Ensemble:
    with contextlib.ExitStack() as held:
        stage = hosts.on_first(lambda: _claim(plan, folder, held))
        if hosts.largest(not folder.config.exists()):
            raise UserError(f"All processes of a run must share its folder, {folder.path}.")
        if stage == "training":
            return _train(plan, folder, state, callback)
        if stage is None:
            terminal.say(f"{folder.path} holds this run, finished. It is left as it is.")
        else:
            terminal.say(f"{folder.path} holds this run, trained. Only its {stage} is done again.")
            hosts.on_first(lambda: outputs.redo(plan, folder, stage))
        return folder.read_model(plan.own.module)


def _claim(plan: Plan, folder: RunFolder, held: contextlib.ExitStack) -> str | None:
    """Make the folder this run's, and tell the first stage that is left to do."""

    def first_stage() -> str | None:
        if not folder.is_claimed():
            folder.check_empty()
            return "training"
        folder.check_same_training(plan.config)
        folder.check_same_data(plan.fingerprints["data"])
        folder.check_same_code(plan.fingerprints, plan.trainer.network)
        if not folder.is_trained_in_full():
            return "training"
        return folder.lost_stage() or outputs.stale_stage(plan, folder)

    # A finished run is not locked, so that it stays untouched and may be read-only.
    if folder.is_finished() and first_stage() is None:
        return None
    held.enter_context(folder.locked())
    stage = first_stage()
    if not folder.is_claimed():
        folder.release()
        folder.write_learnt(plan.trainer.data, plan.learnt)
        folder.write_config(plan.config, plan.chosen, plan.fingerprints)
    elif differences(folder.read_config(), plan.config):
        folder.write_config(plan.config, plan.chosen, plan.fingerprints)
    return stage


def _first_state(plan: Plan) -> State:
    if not (old := plan.config.train.start_from):
        return plan.trainer.initial_state()
    return warmed_state(plan.trainer, RunFolder.finished(old), plan.backbone is not None)


def _train(
    plan: Plan, folder: RunFolder | None, state: State | None, callback: Callback | None
) -> Ensemble:
    trainer, table = plan.trainer, plan.trainer.timetable
    announce(plan)
    if folder and folder.is_trained_in_full():
        terminal.say(f"{folder.model} is missing or damaged, and is rebuilt from the checkpoint.")
    if folder and (restored := checkpoints.restore(folder.checkpoints, trainer.state_shapes)):
        terminal.say(f"Resuming after step {restored.step:,} of {table.steps:,}")
        state = restored
    state = state or _first_state(plan)
    written = folder if hosts.is_first() else None
    if written:
        written.keep_epochs(int(state.step) // table.steps_per_epoch)
    history = hosts.on_first(folder.read_epochs) if folder else []

    def epoch_done(record: dict[str, Any]) -> None:
        history.append(to_plain(record))
        if written:
            written.append_epoch(record)
            if plan.config.train.tensorboard:
                tensorboard.log_epoch(written.tensorboard, history[-1])
        terminal.say(epoch_line(record, len(table.epochs)))
        if callback and hosts.is_first():
            callback(to_plain(record))

    saving = (
        checkpoints.background_saving(folder.checkpoints) if folder else contextlib.nullcontext()
    )
    with saving as save, terminal.progress("Training", table.steps) as advance:
        state = train(trainer, state, Hooks(advance, epoch_done, save))
    ensemble = outputs.finalize(plan, state, history, written)
    hosts.largest(0)  # No process returns before the files are there.
    return ensemble
