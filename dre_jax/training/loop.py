"""The training loop: phases of epochs of steps, resumable at any step."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from dre_jax import hosts, xla
from dre_jax.config.schema import Config
from dre_jax.core.draws import Arrays
from dre_jax.data.dataset import TrainingData
from dre_jax.methods.interface import Clock, Method, Phase, State
from dre_jax.models.network import Network, Variables
from dre_jax.training import batch_norm, dispatch, hardware
from dre_jax.training.batches import Feeder, epoch_order, is_resident, make_feeder
from dre_jax.training.failures import explained_failures, interrupted, require_finite
from dre_jax.training.mesh import Layout
from dre_jax.training.records import training_figures, validation_figures
from dre_jax.training.signals import agreed_signal, deferred_signals
from dre_jax.training.state import chunk_slots, non_finite_members, put, take
from dre_jax.training.step import Step, make_step

# The host waits for the device about this often, to show progress and to notice a NaN.
_SYNC_SECONDS = 0.5
_LONG_RUN_STEPS = 20_000  # From here on, compiling and timing several chunk sizes can pay.


class Hooks(NamedTuple):
    """The loop's only ways out to files and the terminal."""

    progress: Callable[[int], None] = lambda step: None
    epoch_done: Callable[[dict[str, Any]], None] = lambda record: None
    save: Callable[[int, State], None] | None = None


class _Epoch(NamedTuple):
    number: int  # Over the whole run, from 0.
    phase_number: int
    phase: Phase
    in_phase: int


@dataclass(frozen=True, eq=False)
class Trainer:
    config: Config
    data: TrainingData
    network: Network
    method: Method
    # Gives probabilities (examples, classes) to learn in place of the training labels.
    soft_targets: Callable[[], np.ndarray] | None = None

    @property
    def batch_size(self) -> int:
        assert self.config.train.batch_size is not None
        return self.config.train.batch_size

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.data.train) / self.batch_size)

    @property
    def epochs(self) -> int:
        return sum(phase.epochs for phase in self.method.phases)

    @functools.cached_property
    def layout(self) -> Layout:
        sizes = (len(phase.slots) for phase in self.method.phases if phase.slots)
        return Layout.of([self.method.members, *sizes])

    @functools.cached_property
    def step(self) -> Step:
        return make_step(self.config, self.network, self.method, self.layout)

    @functools.cached_property
    def feeder(self) -> Feeder:
        train = self.data.train
        if self.soft_targets:
            train = replace(train, labels=self.soft_targets())
        return make_feeder(train, self.layout)

    @property
    def steps_per_dispatch(self) -> int:
        if self.config.train.steps_per_dispatch:
            return self.config.train.steps_per_dispatch
        # On a CPU, convolution gradients inside a compiled loop are very slow.
        if xla.on_cpu() or not is_resident(self.data.train):
            return 1
        return dispatch.steps_per_dispatch(len(self.data.train) // self.batch_size)

    def member_chunk(self, state: State) -> int:
        """How many members each device trains at once."""
        memory = hardware.memory()
        if self.config.train.member_chunk or xla.on_cpu() or memory is None:
            return self.config.train.member_chunk or 1
        most = max(len(phase.slots or state.members.id) for phase in self.method.phases)
        held = _bytes(state.shared) + _bytes(state.members) / self.layout.member_devices
        held += len(self.data.train) * self.data.train.image_bytes * is_resident(self.data.train)
        return dispatch.choose_chunk(
            most // self.layout.member_devices,
            functools.partial(self.trial, state),
            memory[1] - held,
            self.epochs * self.steps_per_epoch >= _LONG_RUN_STEPS,
        )

    def trial(self, state: State, size: int) -> dispatch.Trial:
        """The step for ``size`` members a device, on a copy of the state."""
        slots = np.arange(size * self.layout.member_devices)
        rows = np.arange(min(self.batch_size, len(self.data.train)), dtype=np.int32)
        return dispatch.trial(
            self.step,
            self.layout.replicate(state.shared),
            self.layout.spread_members(take(state.members, slots)),
            next(self.feeder([np.tile(rows, (len(slots), 1))])),
            self._clock(next(self._epochs()), 0),
        )

    def variables(self, state: State) -> list[Variables]:
        """Each member as it predicts."""
        shared = jax.device_put(state.shared)
        members = (take(state.members, slot) for slot in range(self.method.members))
        return [Variables(self._weights(shared, m, None), m.batch_stats) for m in members]

    def final_variables(self, state: State) -> list[Variables]:
        members = self.variables(state)
        if not (self.config.train.recompute_batch_norm or self.method.averages_weights):
            return members
        return batch_norm.recomputed(
            self.network, members, self.data.train, self.batch_size, self.config.seed
        )

    def train(self, state: State, step: int = 0, hooks: Hooks = Hooks()) -> State:  # noqa: B008
        """Train from ``step`` to the end."""
        with deferred_signals() as signals, explained_failures():
            size = self.member_chunk(state) * self.layout.member_devices
            for epoch in list(self._epochs())[step // self.steps_per_epoch :]:
                started = time.monotonic()
                slots = chunk_slots(epoch.phase.slots or range(self.method.members), size)
                state, step, logged = self._run_epoch(state, step, epoch, slots, hooks, signals)
                require_finite(non_finite_members(state.members), epoch.number)
                if step == (epoch.number + 1) * self.steps_per_epoch:
                    state = self._close_epoch(state, epoch, logged, started, hooks)
                due = (epoch.number + 1) % self.config.train.checkpoint_every == 0
                stop = agreed_signal(signals)
                if hooks.save and (stop or due or epoch.number + 1 == self.epochs):
                    hooks.save(step, self._for_saving(state))
                if stop:
                    raise interrupted(stop, epoch.number, saved=hooks.save is not None)
        return state

    def _for_saving(self, state: State) -> State:
        if not hosts.are_several():
            return state
        # From arrays on the mesh, each process writes its own part.
        return State(self.layout.replicate(state.shared), self.layout.spread_members(state.members))

    def _epochs(self) -> Iterator[_Epoch]:
        first = 0
        for number, phase in enumerate(self.method.phases):
            yield from (_Epoch(first + e, number, phase, e) for e in range(phase.epochs))
            first += phase.epochs

    def _clock(self, epoch: _Epoch, step: int) -> Clock:
        by_epoch = epoch.in_phase / epoch.phase.epochs
        by_step = by_epoch + (step / self.steps_per_epoch - epoch.number) / epoch.phase.epochs
        rate = epoch.phase.learning_rate(by_step, by_epoch)
        return Clock(
            np.int32(step),
            np.int32(epoch.phase_number),
            *map(np.float32, (by_step, by_epoch, rate)),
        )

    def _run_epoch(
        self,
        state: State,
        step: int,
        epoch: _Epoch,
        slots: list[np.ndarray],
        hooks: Hooks,
        signals: list[int],
    ) -> tuple[State, int, dict[int, dict[str, float]]]:
        """Train until the epoch ends or a signal comes. Also gives the last step's diagnostics."""
        ids, examples, size = np.asarray(state.members.id), len(self.data.train), self.batch_size
        orders = np.stack([epoch_order(self.config.seed, i, epoch.number, examples) for i in ids])
        groups = dispatch.dispatches(
            step % self.steps_per_epoch, examples, size, self.steps_per_dispatch
        )

        def rows(where: np.ndarray, group: range) -> np.ndarray:
            own = orders[where, group.start * size : group.stop * size]
            return own if len(group) == 1 else own.reshape(len(where), len(group), size)

        batches = self.feeder(rows(where, group) for group in groups for where in slots)
        shared = self.layout.replicate(state.shared)
        chunks = [self.layout.spread_members(take(state.members, where)) for where in slots]
        logged: list[Arrays] = [{} for _ in slots]
        pace = _Pace()
        for group in groups:
            clocks = [self._clock(epoch, step + ahead) for ahead in range(len(group))]
            clock = clocks[0] if len(group) == 1 else jax.tree.map(lambda *x: np.stack(x), *clocks)
            for index, chunk in enumerate(chunks):
                chunks[index], logged[index] = self.step(shared, chunk, next(batches), clock)
            step += len(group)
            if is_due := pace.is_due():
                losses = np.concatenate(self.layout.fetch([c.totals["loss"] for c in chunks]))
                failed = ids[np.concatenate(slots)][~np.isfinite(losses)]
                require_finite(failed.tolist(), epoch.number)
                pace.synced()
                hooks.progress(step)
            # Processes must stop at the same step, so they only ask each other when they wait.
            if (is_due or not hosts.are_several()) and agreed_signal(signals):
                break
        by_slot = {
            int(slot): take(figures, index)
            for where, figures in zip(slots, self.layout.fetch(logged), strict=True)
            for index, slot in enumerate(where)
        }
        members = put(state.members, slots, [self.layout.fetch(chunk) for chunk in chunks])
        return State(state.shared, members), step, by_slot

    def _close_epoch(
        self,
        state: State,
        epoch: _Epoch,
        logged: dict[int, dict[str, float]],
        started: float,
        hooks: Hooks,
    ) -> State:
        members = training_figures(state.members, logged)
        zeroed = jax.tree.map(np.zeros_like, state.members.totals)
        state = state._replace(members=state.members._replace(totals=zeroed))
        if epoch.phase.finish and epoch.in_phase + 1 == epoch.phase.epochs:
            state = jax.device_get(epoch.phase.finish(state, self._predict_training_set))
        every = self.config.train.validate_every
        is_due = every and ((epoch.number + 1) % every == 0 or epoch.number + 1 == self.epochs)
        if self.data.val is not None and is_due:
            logits = self.network.split_logits(self.variables(state), self.data.val)
            figures = validation_figures(logits, self.data.val.labels, self.config.eval.bins)
            members = [member | own for member, own in zip(members, figures, strict=True)]
        last_step = (epoch.number + 1) * self.steps_per_epoch - 1
        hooks.epoch_done(
            {
                "epoch": epoch.number + 1,
                "learning_rate": self._clock(epoch, last_step).learning_rate,
                "seconds": round(time.monotonic() - started, 3),
                "members": members,
            }
        )
        return state

    def _predict_training_set(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        train = self.data.train
        return self.network.split_logits(self.variables(state), train), train.labels

    @functools.cached_property
    def _weights(self) -> Callable[..., Arrays]:
        return jax.jit(self.method.weights)


class _Pace:
    """Counts out as many steps between waits for the device as fill `_SYNC_SECONDS`."""

    def __init__(self) -> None:
        self.interval, self.left, self.since = 1, 1, time.monotonic()

    def is_due(self) -> bool:
        self.left -= 1
        return self.left == 0

    def synced(self) -> None:
        now = time.monotonic()
        fitting = self.interval * _SYNC_SECONDS / max(now - self.since, 1e-6)
        self.interval = self.left = hosts.largest(int(np.clip(fitting, 1, 4 * self.interval)))
        self.since = now


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
