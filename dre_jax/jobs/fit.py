"""`fit`: one path for the command line, notebooks and tests."""

import dataclasses
import operator
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dre_jax import hosts, terminal, xla
from dre_jax.config.loading import ConfigLike, given_fields
from dre_jax.errors import UserError
from dre_jax.files import PathLike, to_plain
from dre_jax.inference.ensemble import Ensemble
from dre_jax.jobs import evaluate
from dre_jax.models.adapters import OwnModule
from dre_jax.report.console import show_results
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.planning.idle_settings import idle_settings
from dre_jax.runs.planning.own_code import OwnCode
from dre_jax.runs.planning.plan import Plan, make_plan
from dre_jax.runs.planning.resolve import requested_config
from dre_jax.runs.stages import Callback, run_stages
from dre_jax.training import tensorboard
from dre_jax.training.step import ExampleLoss
from dre_jax.training.trainer import OwnOptimizer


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
            dictionary with the keys of a data ``.npz`` file. Colours are RGB, not OpenCV's BGR.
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
    plan = plan_run(given_fields(config), folder, data, OwnCode(module, optimizer, loss))
    return run_plan(plan, folder, started, callback)


def plan_run(
    given: Mapping[str, Any],
    folder: RunFolder | None,
    data: Any,
    code: OwnCode,
    teacher: RunFolder | None = None,
) -> Plan:
    stored = folder.read_stored_config() if folder else None
    has_own_code = code.module is not None or code.optimizer is not None
    requested = requested_config(given, stored, data, has_own_code)
    if folder and stored:
        folder.check_same_training(requested.config)
    plan = make_plan(
        requested, data, code, begun=folder if stored else teacher, is_teacher=not stored
    )
    # A student's config is mostly its teacher's, and not the user's.
    for note in [] if teacher else idle_settings(requested.config, plan):
        terminal.say(f"Note: {note}")
    return plan


def run_plan(
    plan: Plan, folder: RunFolder | None, started: float, callback: Callback | None = None
) -> Ensemble:
    _check_ready(plan, folder)
    config, ensemble = plan.config, run_stages(plan, folder, started, callback)
    assert ensemble.results is not None
    show_results(ensemble.results, folder.path if folder else None, config.eval.verbose)
    if folder and config.eval.after_training:
        options = evaluate.requested_by(config, folder.parts()[-1].read_results())
        if options.shift or options.open_set:
            arguments = folder, ensemble, config, options, plan.trainer.data
            hosts.on_first(lambda: to_plain(evaluate.record_all(*arguments)))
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
