"""A run's epochs and steps, and the clock at each."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from dre_jax.methods.interface import Clock, Phase


class Epoch(NamedTuple):
    number: int  # Over the whole run, from 0.
    phase_number: int
    phase: Phase
    in_phase: int

    @property
    def ends_phase(self) -> bool:
        return self.in_phase + 1 == self.phase.epochs


@dataclass(frozen=True)
class Timetable:
    phases: tuple[Phase, ...]
    members: int
    examples: int  # That an epoch shows to each member.
    batch_size: int

    @functools.cached_property
    def epochs(self) -> list[Epoch]:
        places = [(n, phase, e) for n, phase in enumerate(self.phases) for e in range(phase.epochs)]
        return [Epoch(number, *place) for number, place in enumerate(places)]

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.batch_size)

    @property
    def steps(self) -> int:
        return len(self.epochs) * self.steps_per_epoch

    @property
    def member_epochs(self) -> int:
        return sum(phase.epochs * len(self.slots(phase)) for phase in self.phases)

    @property
    def fewest_members(self) -> int:
        """That train in any one phase."""
        return min(len(self.slots(phase)) for phase in self.phases)

    def slots(self, phase: Phase) -> tuple[int, ...]:
        return phase.slots or tuple(range(self.members))

    def clock(self, step: int, count: int = 1) -> Clock:
        """At a step, or at each of ``count`` steps along a leading axis."""
        if count > 1:
            return jax.tree.map(lambda *x: np.stack(x), *map(self.clock, range(step, step + count)))
        epoch = self.epochs[step // self.steps_per_epoch]
        by_epoch = epoch.in_phase / epoch.phase.epochs
        by_step = by_epoch + (step / self.steps_per_epoch - epoch.number) / epoch.phase.epochs
        rate = epoch.phase.learning_rate(by_step, by_epoch)
        shares = map(np.float32, (by_step, by_epoch, rate))
        return Clock(np.int32(step), np.int32(epoch.phase_number), *shares)
