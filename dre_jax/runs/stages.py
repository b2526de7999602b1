"""Taking a plan through the stages that its folder lacks: training, and what follows it."""

import contextlib
from collections.abc import Callable
from typing import Any

from dre_jax import hosts, terminal
from dre_jax.config.fields import differences
from dre_jax.core.algorithm import State
from dre_jax.errors import UserError
from dre_jax.files import append_json_line, to_plain, write_npz
from dre_jax.inference.ensemble import Ensemble
from dre_jax.runs import outputs
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.narration import announce, epoch_line, log_to_tensorboard
from dre_jax.runs.planning.budget import fitted_to_budget
from dre_jax.runs.planning.plan import Plan
from dre_jax.runs.planning.warm_start import warmed_state
from dre_jax.training import checkpoints
from dre_jax.training.loop import Hooks, train

Callback = Callable[[dict[str, Any]], object]


def run_stages(
    plan: Plan, folder: RunFolder | None, started: float, callback: Callback | None = None
) -> Ensemble:
    """``started`` is for a time budget."""
    config = plan.config
    state = None
    is_new = not hosts.on_first(lambda: bool(folder and folder.is_claimed()))
    # These two can still refuse the run, and should before its folder is made.
    if is_new and (config.train.minutes or config.train.start_from):
        if folder:
            folder.check_empty()
        state = _first_state(plan)
        if config.train.minutes:
            plan = fitted_to_budget(plan, state, started + 60 * config.train.minutes)
            if config.model.pretrained and not config.train.start_from:
                state = plan.trainer.initial_state(heads_of=state)  # Scores depend on the steps.
    return (
        _advance(plan, folder, state, callback) if folder else _train(plan, None, state, callback)
    )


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
        return folder.read_model(plan.trainer.code.module)


def _claim(plan: Plan, folder: RunFolder, held: contextlib.ExitStack) -> str | None:
    """Make the folder this run's, and tell the first stage that is left to do."""

    def first_stage() -> str | None:
        if not folder.is_claimed():
            folder.check_empty()
            return "training"
        folder.check_same_training(plan.config)
        folder.check_same_code(plan.fingerprints, plan.trainer.network)
        if not folder.is_trained_in_full():
            return "training"
        return folder.lost_stage() or folder.stale_stage(plan.config)

    # A finished run is not locked, so that it stays untouched and may be read-only.
    if folder.is_finished() and first_stage() is None:
        return None
    held.enter_context(folder.locked())
    stage = first_stage()
    is_new = not folder.is_claimed()
    if is_new:
        folder.release()
        assert plan.manifest is not None
        write_npz(folder.manifest, plan.manifest.arrays)
    if is_new or differences(folder.read_config(), plan.config):
        folder.write_config(plan.config, plan.chosen, plan.fingerprints, plan.trainer.precision)
    return stage


def _first_state(plan: Plan) -> State:
    old = plan.config.train.start_from
    if not old:
        return plan.trainer.initial_state()
    return warmed_state(plan.trainer, RunFolder.finished(old), plan.backbone is not None)


def _train(
    plan: Plan, folder: RunFolder | None, state: State | None, callback: Callback | None
) -> Ensemble:
    trainer = plan.trainer
    table = plan.trainer.timetable
    announce(plan)
    if folder and folder.is_trained_in_full():
        terminal.say(f"{folder.model} is missing or damaged, and is rebuilt from the checkpoint.")
    if folder and (
        restored := checkpoints.restore(folder.checkpoints, trainer.state_shapes, table.steps)
    ):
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
            append_json_line(written.metrics, record)
            if plan.config.train.tensorboard:
                log_to_tensorboard(written.tensorboard, history[-1])
        terminal.say(epoch_line(record, len(table.epochs)))
        if callback and hosts.is_first():
            callback(to_plain(record))

    saving = (
        checkpoints.background_saving(folder.checkpoints, table.steps)
        if folder
        else contextlib.nullcontext()
    )
    with saving as save, terminal.progress("Training", table.steps) as advance:
        state = train(trainer, state, Hooks(advance, epoch_done, save))
    ensemble = outputs.finalize(plan, state, history, written)
    hosts.largest(0)  # No process returns before the files are there.
    return ensemble
