"""`fit`: one path for the command line, notebooks and tests."""

import contextlib
import dataclasses
import functools
import operator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax

from dre_jax import hosts, terminal
from dre_jax.config.default_recipe import with_default_recipe
from dre_jax.config.loading import ConfigLike, given_fields
from dre_jax.errors import UserError
from dre_jax.files import PathLike, to_plain
from dre_jax.inference.ensemble import Ensemble
from dre_jax.methods.interface import State
from dre_jax.report.console import show_results
from dre_jax.runs import evaluate as evaluating
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.narration import announce, epoch_line
from dre_jax.runs.outputs import finish
from dre_jax.runs.plan import Plan, make_plan
from dre_jax.training import checkpoints, tensorboard
from dre_jax.training.loop import Hooks, Trainer
from dre_jax.training.state import initial_state


def fit(
    config: ConfigLike = None,
    workdir: PathLike | None = None,
    *,
    data: Any = None,
    module: nn.Module | None = None,
) -> Ensemble:
    """Train, calibrate and evaluate an ensemble.

    Args:
        config: A preset's name, a config file, a ConfigDict, or a dictionary of the fields to
            change, nested or dotted. One that names no method and no lams gets the default
            recipe, the preset ``auto``. Sizes are chosen from the data.
        workdir: The run folder. An unfinished run in it is resumed, and a finished one loaded.
            Without it no run file is written.
        data: In place of ``data.name``: a name or path, a pair ``(images, labels)``, or a
            dictionary with the keys of a data ``.npz`` file.
        module: Your own Flax module in place of ``model.name``. It is called as
            ``module(images, train=...)``, and its ``kernel`` parameters are masked.
    """
    folder = None if workdir is None else RunFolder(Path(workdir).expanduser())
    stored = folder.read_config() if folder and folder.config.exists() else None
    plan = make_plan(with_default_recipe(given_fields(config), stored), data, module)
    return carry_out(plan, workdir, data, module)


def carry_out(
    plan: Plan, workdir: PathLike | None, data: Any = None, module: nn.Module | None = None
) -> Ensemble:
    config, network = plan.trainer.config, plan.trainer.network
    for name in ("train.tensorboard", "eval.after_training"):
        if workdir is None and operator.attrgetter(name)(config):
            raise UserError(f"{name} writes into the run folder, so it needs a workdir.")
    if config.train.tensorboard:
        tensorboard.require()
    if config.eval.after_training:
        evaluating.check_available(config, network.preprocess.image_shape, network.classes)
    if hosts.are_several() and not hosts.all_agree(ascii((config, plan.fingerprints))):
        raise UserError("The processes of this run were given different configs or data.")
    folder = None if workdir is None else RunFolder(Path(workdir).expanduser())
    ensemble = _train(plan, None) if folder is None else _train_in(plan, folder, module)
    assert ensemble.results is not None
    show_results(ensemble.results)
    if folder and config.eval.after_training:
        options = evaluating.requested_by(config, ensemble.results)
        if options.shift or options.open_set:
            evaluation = evaluating.Evaluation(folder, ensemble, config, options, data)
            hosts.on_first(lambda: to_plain(evaluating.record(evaluation)))
        return dataclasses.replace(ensemble, results=folder.read_results())
    return ensemble


def _train_in(plan: Plan, folder: RunFolder, module: nn.Module | None) -> Ensemble:
    with contextlib.ExitStack() as held:
        is_finished = hosts.on_first(lambda: _claim(plan, folder, held))
        if hosts.largest(not folder.config.exists()):
            raise UserError(f"All processes of a run must share its folder, {folder.path}.")
        if is_finished:
            terminal.say(f"{folder.path} holds this run, finished. It is left as it is.")
            return folder.read_model(module)
        return _train(plan, folder)


def _claim(plan: Plan, folder: RunFolder, held: contextlib.ExitStack) -> bool:
    """Make the folder this run's, and tell whether the run is finished."""
    # A finished run is not locked, so that it stays untouched and may be read-only.
    if not folder.is_finished():
        held.enter_context(folder.locked())
    folder.check_same_run(plan.trainer.config, plan.fingerprints)
    if not folder.config.exists():
        folder.write_config(plan.trainer.config, plan.fingerprints)
    return folder.is_finished()


def _train(plan: Plan, folder: RunFolder | None) -> Ensemble:
    trainer = plan.trainer
    announce(plan)
    step, state = _starting_point(trainer, folder)
    history = hosts.on_first(folder.read_epochs) if folder else []
    written = folder if hosts.is_first() else None

    def epoch_done(record: dict[str, Any]) -> None:
        history.append(to_plain(record))
        if written:
            written.append_epoch(record)
            if trainer.config.train.tensorboard:
                tensorboard.log_epoch(written.tensorboard, history[-1])
        terminal.say(epoch_line(record, trainer.epochs))

    save = functools.partial(checkpoints.save, folder.checkpoints) if folder else None
    with terminal.progress("Training", trainer.epochs * trainer.steps_per_epoch) as advance:
        state = trainer.train(state, step, Hooks(advance, epoch_done, save))
    ensemble = finish(plan, jax.device_get(trainer.final_variables(state)), history, written)
    hosts.largest(0)  # No process returns before the files are there.
    return ensemble


def _starting_point(trainer: Trainer, folder: RunFolder | None) -> tuple[int, State]:
    restored = checkpoints.restore(folder.checkpoints) if folder else None
    step, state = restored or (0, initial_state(trainer.config, trainer.network, trainer.method))
    if folder and hosts.is_first():
        folder.keep_epochs(step // trainer.steps_per_epoch)
    if restored:
        terminal.say(
            f"Resuming after step {step:,} of {trainer.epochs * trainer.steps_per_epoch:,}"
        )
    return step, state
