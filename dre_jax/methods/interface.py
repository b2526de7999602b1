"""What a training method is: a `Rule` of the core, its phases, and their schedules."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dre_jax.calibration.query import named_numbers
from dre_jax.config.schema import ResolvedMethod
from dre_jax.core import masking
from dre_jax.core.algorithm import Context, Member, Rule, State
from dre_jax.core.leaves import Arrays
from dre_jax.core.masking import Objective, Units, robust_objective
from dre_jax.core.masks import Search
from dre_jax.errors import UserError
from dre_jax.models.counts import kernel_shapes
from dre_jax.models.network import Network

# A function of the share of the phase that is done, counted in steps and in whole epochs.
Schedule = Callable[[float, float], float]

_WARM_UP_SHARE = 0.3
_ONE_CYCLE_START = 1 / 25
_LINEAR_CYCLE = ((0, 0.25, 1), (0.01, 1, 1e-6))  # Shares of the steps, and of the highest rate.


class Clock(NamedTuple):
    """Where training stands. It is traced, so one compiled step serves all phases."""

    step: np.int32  # Counted over the whole run.
    phase: np.int32
    progress: np.float32  # The share of the phase that is done,
    epoch_progress: np.float32  # and the same in whole epochs.
    learning_rate: np.float32


def clock_of(context: Context) -> Clock:
    return context.extra["clock"]


# Gives one member's logits and features for the training split, and its labels.
PredictTrainingSet = Callable[[State, int], tuple[np.ndarray, np.ndarray, np.ndarray]]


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
    couples_members: bool = False  # Whether it uses `MEMBER_AXIS`. All then train in one chunk.
    layers: Callable[..., Any] | None = None  # For `flax.linen.intercept_methods`, in training.
    own_batches: bool = False  # Coupled members see the same examples, unless this is set.


class Setup(NamedTuple):
    """What a method is built from."""

    settings: ResolvedMethod
    lams: tuple[float, ...]  # One for each member.
    network: Network
    phase: Phase  # The ordinary training that the config describes,
    steps: int  # and its steps.
    examples: int
    search: Search
    units: Units = masking.examples
    targets: int = 1

    def option(self, name: str, default: float, most: float = 1) -> float:
        """One of ``method.options``, from 0 to below ``most``."""
        value = named_numbers(self.settings.options).get(name, default)
        if not 0 <= value < most:
            raise UserError(f"In method.options, {name} must be in [0, {most:g}); got {value:g}.")
        return value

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
            schedule = self.settings.lam_schedule
            progress = clock_of(context).epoch_progress
            return scheduled_lam(jnp.array(self.lams, jnp.float32), schedule, progress)

        return robust_objective(
            lams_at, self.settings.first_member, self.settings.stop_gradient, self.units
        )


def each_member(change: Callable[[Member], Member]) -> Callable[[State, PredictTrainingSet], State]:
    """A `Phase.finish` from a function of one member."""
    return lambda state, predict: state._replace(members=jax.jit(jax.vmap(change))(state.members))


def named(name: str, arrays: Arrays) -> Arrays:
    """A tree of arrays as entries of a member's extras."""
    return {f"{name}/{path}": array for path, array in arrays.items()}


def group(member: Member, name: str) -> Arrays:
    """The inverse of `named`."""
    entries = (key.partition("/") for key in member.extras)
    return {
        path: member.extras[f"{owner}/{path}"]
        for owner, _, path in entries
        if owner == name and path
    }


def with_group(member: Member, name: str, arrays: Arrays) -> Member:
    return member._replace(extras=member.extras | named(name, arrays))


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _one_cycle(progress: float) -> float:
    if progress < _WARM_UP_SHARE:
        return 1 - (1 - _ONE_CYCLE_START) * _cosine(progress / _WARM_UP_SHARE)
    return _cosine((progress - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE))


_SHAPES: Mapping[str, Schedule] = {
    "cosine": lambda by_step, by_epoch: _cosine(by_step),
    "cosine_by_epoch": lambda by_step, by_epoch: _cosine(by_epoch),
    "one_cycle": lambda by_step, by_epoch: _one_cycle(by_step),
    "linear_cycle": lambda by_step, by_epoch: float(np.interp(by_step, *_LINEAR_CYCLE)),
    "constant": lambda by_step, by_epoch: 1.0,
}


def learning_rate_schedule(name: str, highest: float) -> Schedule:
    shape = _SHAPES[name]
    return lambda by_step, by_epoch: highest * shape(by_step, by_epoch)


def scheduled_lam(lam: Array, schedule: str, epoch_progress: ArrayLike) -> Array:
    if schedule == "constant":
        return lam
    # This is (1 + cos(πp)) / 2, in a form that never rounds to 0, which times inf is NaN.
    return lam * jnp.cos(jnp.pi / 2 * jnp.asarray(epoch_progress)) ** 2
