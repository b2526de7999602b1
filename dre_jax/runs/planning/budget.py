"""`train.minutes`: timing the step, and choosing as many as there is time for."""

import functools
import time
import timeit
from typing import Any

import jax
import numpy as np

from dre_jax import hosts, terminal
from dre_jax.core.algorithm import State
from dre_jax.errors import UserError
from dre_jax.inference.engines import make_engine
from dre_jax.runs.planning.plan import Plan
from dre_jax.runs.scoring import CLUSTERED, scoring_engine
from dre_jax.training.trainer import Trainer

_USABLE_SHARE = 0.9
_MOST_EPOCHS = 200  # As many as the papers train for.
_REPORT_SECONDS = 10  # Calibrating, drawing and saving.


def fitted_to_budget(plan: Plan, state: State, deadline: float) -> Plan:
    """The plan with the epochs that end by ``deadline``, a time of `time.monotonic`."""
    trainer = plan.trainer
    started = time.monotonic()
    chunk = trainer.member_chunk(state)
    trial = trainer.trial(state, chunk)
    compiling = time.monotonic() - started
    member_step = trial.seconds() / (chunk * trainer.mesh.member_devices)
    image_seconds = functools.cache(functools.partial(_prediction_seconds, trainer, state))
    image = image_seconds(scoring_engine(trainer))
    # The step is compiled again for the new schedule, and perhaps for a last partial batch.
    fixed = 2 * compiling + _REPORT_SECONDS
    data = trainer.data
    judges = 1 if data.folds is None else trainer.config.method.members
    # Every example gets a prediction, and the detector learns from some once more.
    judged = len(data.test) + len(data.val or ()) + len(data.train) / judges
    fixed += image * (judged + min(len(data.train), CLUSTERED))
    every = trainer.config.train.validate_every
    validation = image_seconds("xla") * len(data.val) / every if every and data.val else 0

    def schedule() -> dict[str, Any]:
        seconds = _USABLE_SHARE * (deadline - time.monotonic() - fixed)
        fields = _schedule(plan, seconds, member_step, validation)
        if fields is None:
            spent = 60 * (plan.config.train.minutes or 0) - deadline + time.monotonic()
            raise UserError(
                f"train.minutes is too short for one step: starting and evaluating alone take "
                f"about {terminal.duration(spent + fixed)}. Raise it, or lower data.test_size."
            )
        return fields

    return plan.choosing(hosts.on_first(schedule) | {"train.member_chunk": chunk})


def _schedule(
    plan: Plan, seconds: float, member_step: float, validation: float
) -> dict[str, Any] | None:
    """Epochs are shortened to fill the time, so that even part of one is a whole schedule."""
    whole = plan.trainer.timetable.steps_per_epoch

    def affordable_steps(epochs: int) -> float:
        table = plan.choosing({"train.epochs": epochs}).trainer.timetable
        return (seconds - validation * len(table.epochs)) / (member_step * table.member_epochs)

    most = plan.config.train.epochs
    # The recipe for a pretrained network gains nothing from more epochs than it chose.
    if "train.epochs" in plan.chosen and not plan.config.model.pretrained:
        most = max(most, _MOST_EPOCHS)
    epochs = fewer = 1
    while epochs < most and affordable_steps(epochs) > whole:
        fewer = epochs
        epochs = int(min(most, max(epochs + 1, epochs * 1.05)))
    # Short epochs cannot be cut finely, and then fewer whole ones hold more steps.
    steps = int(affordable_steps(epochs))
    if steps * epochs < whole * fewer and epochs > 1:
        epochs = fewer
        steps = whole
    if steps < 1:
        return None
    fields = {"train.epochs": epochs} if epochs != plan.config.train.epochs else {}
    return fields | ({"train.epoch_steps": steps} if steps < whole else {})


def _prediction_seconds(trainer: Trainer, state: State, engine: str) -> float:
    """For one image and all members."""
    network = trainer.network
    split = trainer.inputs.train
    outputs = make_engine(engine, network, jax.device_get(trainer.variables(state)[:1])).outputs
    images = split.images(np.arange(network.batch_size) % len(split))
    outputs(images)  # Compiles.
    fastest = min(timeit.repeat(lambda: outputs(images), repeat=2, number=1))
    return fastest * trainer.config.method.members / len(images)
