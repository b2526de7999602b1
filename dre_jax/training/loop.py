"""The training loop: phases of epochs of steps, resumable at any step."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from dre_jax import hosts
from dre_jax.core.algorithm import State
from dre_jax.core.leaves import Arrays, take
from dre_jax.training import dispatch
from dre_jax.training.batches import epoch_order
from dre_jax.training.chunks import Chunks, non_finite_members
from dre_jax.training.failures import explained_failures, interrupted, require_finite
from dre_jax.training.records import training_metrics, validation_metrics
from dre_jax.training.signals import agreed_signal, deferred_signals
from dre_jax.training.timetable import Epoch
from dre_jax.training.trainer import Trainer

# The host waits for the device about this often, to show progress and to notice a NaN.
_SYNC_SECONDS = 0.5


class Hooks(NamedTuple):
    """The loop's only ways out to files and the terminal."""

    progress: Callable[[int], None] = lambda step: None
    epoch_done: Callable[[dict[str, Any]], None] = lambda record: None
    # Gets a copy of the state, which it may keep and fetch from the device at leisure.
    save: Callable[[State], None] | None = None


def train(trainer: Trainer, state: State, hooks: Hooks = Hooks()) -> State:  # noqa: B008
    """Train from ``state.step`` to the end."""
    table = trainer.timetable
    epochs = table.epochs[int(state.step) // table.steps_per_epoch :]
    if not epochs:
        return state
    with deferred_signals() as signals, explained_failures():
        loop = _Loop(trainer, state, hooks, signals)
        for epoch in epochs:
            loop.run(epoch)
        return jax.device_get(loop.chunks.snapshot(loop.step))


class _Loop:
    def __init__(self, trainer: Trainer, state: State, hooks: Hooks, signals: list[int]) -> None:
        self.trainer, self.table, self.hooks, self.signals = (
            trainer,
            trainer.timetable,
            hooks,
            signals,
        )
        self.chunk_size = trainer.member_chunk(state) * trainer.mesh.member_devices
        self.chunks, self.step = Chunks(state, trainer.mesh, self.chunk_size), int(state.step)
        self.pace, self.last_save = _Pace(), time.monotonic()

    def run(self, epoch: Epoch) -> None:
        started, table, chunks = time.monotonic(), self.table, self.chunks
        orders = np.stack([self._order(slot, epoch) for slot in range(len(chunks.ids))])
        active = [at for at, part in enumerate(chunks.slots) if part[0] in table.slots(epoch.phase)]
        first, most = self.step % table.steps_per_epoch, self.trainer.steps_per_dispatch
        groups = dispatch.dispatches(first, table.examples, table.batch_size, most)
        own_orders = [orders[chunks.slots[at]] for at in active]
        batches = self.trainer.feeder(
            dispatch.rows(part, group, table.batch_size) for group in groups for part in own_orders
        )
        logged: dict[int, Arrays] = {}
        for group in groups:
            clock = table.clock(self.step, len(group))
            for at in active:
                arguments = (chunks.frozen, chunks.members[at], next(batches), clock)
                chunks.members[at], logged[at] = self.trainer.step(*arguments)
            self.step += len(group)
            if is_due := self.pace.is_due():
                require_finite(chunks.non_finite_losses(), epoch.number)
                self.pace.synced()
                self.hooks.progress(self.step)
            # Processes must stop at the same step, so they only ask each other when they wait.
            if group is not groups[-1] and (is_due or not hosts.are_several()):
                self._save_or_stop(epoch, is_due=False)
        self._close(epoch, logged, started)
        every = self.trainer.config.train.checkpoint_every
        self._save_or_stop(epoch, self._is_turn(epoch, every or len(table.epochs)))

    def _order(self, slot: int, epoch: Epoch) -> np.ndarray:
        rows, seed = self.trainer.data.rows_of(slot), self.trainer.config.seed
        order = epoch_order(seed, self.chunks.ids[slot], epoch.number, len(rows))
        return rows[order[: self.table.examples]]

    def _close(self, epoch: Epoch, logged: dict[int, Arrays], started: float) -> None:
        trainer, state = self.trainer, self._checked_snapshot(epoch)
        by_slot = {
            int(slot): take(measured, index)
            for at, measured in trainer.mesh.fetch(logged).items()
            for index, slot in enumerate(self.chunks.slots[at])
        }
        members = training_metrics(state.members, by_slot)
        if epoch.phase.finish and epoch.ends_phase:
            state = epoch.phase.finish(state, self._predict_training_set)
            state = jax.device_get(trainer.with_new_optimizer(state))
            self.chunks = Chunks(state, trainer.mesh, self.chunk_size)
        self.chunks.reset_totals()
        if self._is_turn(epoch, trainer.config.train.validate_every) and (
            val := trainer.inputs.val
        ):
            measured = validation_metrics(
                self._logits(state, val), val, trainer.data.specs, trainer.config.eval.bins
            )
            members = [
                member | validated for member, validated in zip(members, measured, strict=True)
            ]
        rate = None if trainer.own_optimizer else self.table.clock(self.step - 1).learning_rate
        seconds = round(time.monotonic() - started, 3)
        self.hooks.epoch_done(
            {
                "epoch": epoch.number + 1,
                "learning_rate": rate,
                "seconds": seconds,
                "members": members,
            }
        )

    def _save_or_stop(self, epoch: Epoch, is_due: bool) -> None:
        stop, save = agreed_signal(self.signals), self.hooks.save
        minutes = (time.monotonic() - self.last_save) / 60
        is_late = hosts.largest(minutes >= self.trainer.config.train.checkpoint_minutes)
        if save and (stop or is_due or is_late):
            save(self._checked_snapshot(epoch))
            self.last_save = time.monotonic()
        if stop:
            raise interrupted(stop, epoch.number, saved=save is not None)

    def _checked_snapshot(self, epoch: Epoch) -> State:
        state = self.chunks.snapshot(self.step)
        require_finite(non_finite_members(state.members), epoch.number)
        return state

    def _is_turn(self, epoch: Epoch, every: int) -> bool:
        done = epoch.number + 1
        return bool(every) and (done % every == 0 or done == len(self.table.epochs))

    def _logits(self, state: State, split: Any) -> np.ndarray:
        members = self.trainer.variables(state._replace(frozen=self.chunks.local_frozen))
        return self.trainer.network.split_logits(members, split)

    def _predict_training_set(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        return self._logits(state, self.trainer.train_split), self.trainer.train_split.labels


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
