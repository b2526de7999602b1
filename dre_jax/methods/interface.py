"""What a training method is: a few pure functions of one member, and its phases."""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from dre_jax.config.schema import Config
from dre_jax.core.draws import Arrays, kernel_shapes
from dre_jax.methods.schedules import Schedule, learning_rate_schedule
from dre_jax.models.network import Network


class Member(NamedTuple):
    """One member's training state. Several are held as one with a leading member axis."""

    id: Array
    trained: Arrays  # What the optimiser changes: scores or weights, and any biases and scales.
    velocity: Arrays
    batch_stats: Arrays
    extras: Arrays  # The method's own: λ, masks, weight averages, example weights.
    totals: Arrays  # Sums over the current epoch.


class State(NamedTuple):
    shared: Arrays  # Read by all members and never trained.
    members: Member


class Clock(NamedTuple):
    """Where training stands. It is traced, so one compiled step serves all phases."""

    step: np.int32  # Counted over the whole run.
    phase: np.int32
    progress: np.float32  # The share of the phase that is done,
    epoch_progress: np.float32  # and the same in whole epochs.
    learning_rate: np.float32


class Moment(NamedTuple):
    """What a method may know about the step in progress."""

    clock: Clock
    key: Array  # For the method's own randomness.
    rows: Array  # The batch's indices into the training split.


# Gives the logits (members, examples, classes) of the training split, and its labels.
PredictTrainingSet = Callable[[State], tuple[np.ndarray, np.ndarray]]


class Phase(NamedTuple):
    """A stretch of epochs with one learning-rate schedule."""

    epochs: int
    learning_rate: Schedule
    # Which members train. None is all of them; boosting names one at a time.
    slots: tuple[int, ...] | None = None
    # Runs on all members after the last epoch: prune, rewind, average, reweigh examples.
    finish: Callable[[State, PredictTrainingSet], State] | None = None


class Method(NamedTuple):
    members: int
    phases: tuple[Phase, ...]
    # () -> shared
    init_shared: Callable[[], Arrays]
    # (member id, its place in this run) -> trained, extras
    init_member: Callable[[Array, Array], tuple[Arrays, Arrays]]
    # (shared, member, moment) -> the backbone's parameters. The moment is None in prediction.
    weights: Callable[[Arrays, Member, Moment | None], Arrays]
    # (per-example losses, member, moment) -> the objective, and figures to log
    loss: Callable[[Array, Member, Moment], tuple[Array, Arrays]]
    # (member after the optimiser's step, dense gradient of the weights, moment) -> member
    update: Callable[[Member, Arrays, Moment], Member] = lambda member, gradients, moment: member
    # Whether the final weights were never run, so that BatchNorm's statistics must be recomputed.
    averages_weights: bool = False


class Setup(NamedTuple):
    """What a method is built from. The config's open fields are filled."""

    config: Config
    network: Network
    examples: int

    @property
    def members(self) -> int:
        assert self.config.method.members is not None
        return self.config.method.members

    @property
    def density(self) -> float:
        """One member's."""
        return self.config.method.density / self.members

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return kernel_shapes(self.network.shapes.params)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def phase(self) -> Phase:
        """The ordinary training that the config describes."""
        assert self.config.train.epochs is not None
        return Phase(self.config.train.epochs, learning_rate_schedule(self.config.train))

    @property
    def steps(self) -> int:
        """Of `phase`."""
        assert self.config.train.batch_size is not None
        return self.phase.epochs * math.ceil(self.examples / self.config.train.batch_size)


class Stream(enum.IntEnum):
    """Independent uses of the seed. Changing a number changes every run's result."""

    SHARED = 0
    MEMBER = 1
    STEP = 2
    MASK = 3


def key_for(seed: int, stream: Stream, *indices: Array | np.integer | int) -> Array:
    key = jax.random.key(seed)
    for index in (int(stream), *indices):
        key = jax.random.fold_in(key, index)
    return key


def each_member(change: Callable[[Member], Member]) -> Callable[[State, PredictTrainingSet], State]:
    """A `Phase.finish` from a function of one member."""
    return lambda state, predict: state._replace(members=jax.jit(jax.vmap(change))(state.members))
