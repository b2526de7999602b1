"""What a training method is: a `Rule` of the core, and its phases."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dre_jax.config import resolved
from dre_jax.core import masking
from dre_jax.core.algorithm import Context, Member, Rule, State
from dre_jax.core.masking import Objective, Units, robust_objective
from dre_jax.core.search import Search
from dre_jax.methods.schedules import Schedule, scheduled_lam
from dre_jax.models.counts import kernel_shapes
from dre_jax.models.network import Network


class Clock(NamedTuple):
    """Where training stands. It is traced, so one compiled step serves all phases."""

    step: np.int32  # Counted over the whole run.
    phase: np.int32
    progress: np.float32  # The share of the phase that is done,
    epoch_progress: np.float32  # and the same in whole epochs.
    learning_rate: np.float32


def clock_of(context: Context) -> Clock:
    return context.extra["clock"]


# Gives the logits (members, examples, classes) of the training split, and its labels.
PredictTrainingSet = Callable[[State], tuple[np.ndarray, np.ndarray]]


class Phase(NamedTuple):
    """A stretch of epochs with one learning-rate schedule."""

    epochs: int
    learning_rate: Schedule
    # Which members train. None is all of them; boosting names one at a time.
    slots: tuple[int, ...] | None = None
    # Runs on all members after the last epoch: prune, rewind, average, reweigh examples. The
    # optimiser then starts anew.
    finish: Callable[[State, PredictTrainingSet], State] | None = None


class Method(NamedTuple):
    rule: Rule
    phases: tuple[Phase, ...]
    # Whether the final weights were never run, so that BatchNorm's statistics must be recomputed.
    averages_weights: bool = False


class Setup(NamedTuple):
    """What a method is built from."""

    settings: resolved.Method
    lams: tuple[float, ...]  # One for each member.
    network: Network
    phase: Phase  # The ordinary training that the config describes,
    steps: int  # and its steps.
    examples: int
    search: Search
    units: Units = masking.examples
    targets: int = 1

    @property
    def density(self) -> float:
        """One member's."""
        return self.settings.density / self.settings.members

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return kernel_shapes(self.network.shapes.params)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def objective(self) -> Objective:
        def lams_at(context: Context) -> jax.Array:
            schedule, progress = self.settings.lam_schedule, clock_of(context).epoch_progress
            return scheduled_lam(jnp.array(self.lams, jnp.float32), schedule, progress)

        return robust_objective(
            lams_at, self.settings.first_member, self.settings.stop_gradient, self.units
        )


def each_member(change: Callable[[Member], Member]) -> Callable[[State, PredictTrainingSet], State]:
    """A `Phase.finish` from a function of one member."""
    return lambda state, predict: state._replace(members=jax.jit(jax.vmap(change))(state.members))
