"""The training loop: phases of epochs of steps, resumable at any step."""

import contextlib
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from dre_jax import hosts, xla
from dre_jax.core.algorithm import State
from dre_jax.core.leaves import Arrays, take
from dre_jax.errors import Interrupted, TrainingError
from dre_jax.models.network import Variables
from dre_jax.training import dispatch
from dre_jax.training.batches import epoch_order
from dre_jax.training.diagnostics import (
    disagreements,
    mask_figures,
    masks_of,
    sampled,
    training_metrics,
    validation_metrics,
)
from dre_jax.training.dispatch import Epoch
from dre_jax.training.mesh import Chunks, non_finite_members
from dre_jax.training.trainer import Trainer

# The host waits for the device about this often, to show progress and to notice a NaN.
_SYNC_SECONDS = 0.5
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
        self.trainer = trainer
        self.table = trainer.timetable
        self.hooks = hooks
        self.signals = signals
        self.chunk_size = trainer.member_chunk(state) * trainer.mesh.member_devices
        self.chunks = Chunks(state, trainer.mesh, self.chunk_size)
        self.step = int(state.step)
        # A checkpoint does not hold the masks that its epoch began with.
        is_between_epochs = self.step % self.table.steps_per_epoch == 0
        self.masks = None
        if is_between_epochs:
            self.masks = masks_of(self._members(self.chunks.snapshot(self.step)))
        self.pace = _Pace()
        self.last_save = time.monotonic()

    def run(self, epoch: Epoch) -> None:
        started = time.monotonic()
        table = self.table
        chunks = self.chunks
        orders = np.stack([self._order(slot, epoch) for slot in range(len(chunks.ids))])
        active = [at for at, part in enumerate(chunks.slots) if part[0] in table.slots(epoch.phase)]
        first = self.step % table.steps_per_epoch
        most = self.trainer.steps_per_dispatch
        dispatches = dispatch.dispatches(first, table.examples, table.batch_size, most)
        own_orders = [orders[chunks.slots[at]] for at in active]
        batches = self.trainer.feeder(
            dispatch.rows(part, steps, table.batch_size)
            for steps in dispatches
            for part in own_orders
        )
        logged: dict[int, list[Arrays]] = {at: [] for at in active}
        for steps in dispatches:
            clock = table.clock(self.step, len(steps))
            for at in active:
                arguments = (chunks.frozen, chunks.members[at], next(batches), clock)
                chunks.members[at], figures = self.trainer.step(*arguments)
                logged[at].append(figures)
            self.step += len(steps)
            is_due = self.pace.is_due()
            if is_due:
                require_finite(chunks.non_finite_losses(), epoch.number)
                self.pace.synced()
                self.hooks.progress(self.step)
            # Processes must stop at the same step, so they only ask each other when they wait.
            if steps is not dispatches[-1] and (is_due or not hosts.are_several()):
                self._save_or_stop(epoch, is_due=False)
        self._close(epoch, logged, [*map(len, dispatches)], started)
        every = self.trainer.config.train.checkpoint_every
        self._save_or_stop(epoch, self._is_turn(epoch, every or len(table.epochs)))

    def _order(self, slot: int, epoch: Epoch) -> np.ndarray:
        rows = self.trainer.data.rows_of(slot)
        seed = self.trainer.config.seed
        method = self.trainer.method
        leader = 0 if method.couples_members and not method.own_batches else slot
        order = epoch_order(seed, self.chunks.ids[leader], epoch.number, len(rows))
        return rows[order[: self.table.examples]]

    def _close(
        self, epoch: Epoch, logged: dict[int, list[Arrays]], steps: list[int], started: float
    ) -> None:
        trainer = self.trainer
        state = self._checked_snapshot(epoch)
        by_slot = {
            int(slot): jax.tree.map(
                lambda *values: np.average(values, weights=steps), *take(dispatches, index)
            )
            for at, dispatches in trainer.mesh.fetch(logged).items()
            for index, slot in enumerate(self.chunks.slots[at])
        }
        members = training_metrics(state.members, by_slot)
        if epoch.phase.finish and epoch.ends_phase:
            state = epoch.phase.finish(state, self._predict_training_set)
            state = jax.device_get(trainer.with_new_optimizer(state))
            self.chunks = Chunks(state, trainer.mesh, self.chunk_size)
        self.chunks.reset_totals()
        for member, measured in zip(members, self._measured(state, epoch), strict=True):
            member |= measured
        rate = None if trainer.code.optimizer else self.table.clock(self.step - 1).learning_rate
        seconds = round(time.monotonic() - started, 3)
        self.hooks.epoch_done(
            {
                "epoch": epoch.number + 1,
                "learning_rate": rate,
                "seconds": seconds,
                "members": members,
            }
        )

    def _measured(self, state: State, epoch: Epoch) -> list[dict[str, Any]]:
        trainer = self.trainer
        members = self._members(state)
        masks = masks_of(members)
        figures = mask_figures(self.masks, masks)
        self.masks = masks
        val = (
            trainer.inputs.val
            if self._is_turn(epoch, trainer.config.train.validate_every)
            else None
        )
        if val or members[1:]:
            logits = trainer.network.split_outputs(
                members, val or sampled(trainer.inputs.train)
            ).logits
            figures["disagreement"] = disagreements(logits, trainer.data.targets)
        if val:
            figures |= validation_metrics(
                logits, val, trainer.data.targets, trainer.config.eval.bins
            )
        return [take(figures, slot) for slot in range(len(members))]

    def _save_or_stop(self, epoch: Epoch, is_due: bool) -> None:
        stop = agreed_signal(self.signals)
        save = self.hooks.save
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

    def _members(self, state: State) -> list[Variables]:
        return self.trainer.variables(state._replace(frozen=self.chunks.local_frozen))

    def _predict_training_set(
        self, state: State, slot: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        split = self.trainer.train_split
        logits, features = self.trainer.network.split_outputs(
            self._members(state)[slot:][:1], split
        )
        return logits[0], features[0], split.labels


class _Pace:
    """Counts out as many steps between waits for the device as fill `_SYNC_SECONDS`."""

    def __init__(self) -> None:
        self.interval = 1
        self.left = 1
        self.since = time.monotonic()

    def is_due(self) -> bool:
        self.left -= 1
        return self.left == 0

    def synced(self) -> None:
        now = time.monotonic()
        fitting = self.interval * _SYNC_SECONDS / max(now - self.since, 1e-6)
        self.interval = self.left = hosts.largest(int(np.clip(fitting, 1, 4 * self.interval)))
        self.since = now


@contextlib.contextmanager
def explained_failures() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # XLA's errors arrive as both.
        if xla.is_out_of_memory(error):
            raise TrainingError(
                "The device ran out of memory. Set train.member_chunk=1, which the same run can "
                "resume with. If that is not enough, lower train.batch_size, in a new folder."
            ) from error
        if hosts.are_several() and re.search("gloo|nccl", str(error), re.IGNORECASE):
            raise TrainingError(
                "The connection to another process of this run is lost. Start all of them again "
                "to resume."
            ) from error
        raise


def require_finite(failed: list[int], epoch: int) -> None:
    if failed:
        raise TrainingError(
            f"The loss or state of member {', '.join(map(str, failed))} became non-finite in epoch "
            f"{epoch + 1}. Nothing after the last good checkpoint was saved. Try a lower "
            "train.learning_rate or train.precision=float32, in a new folder."
        )


def interrupted(number: int, epoch: int, saved: bool) -> Interrupted:
    outcome = (
        "A checkpoint is saved; run the same command to resume, or dre-jax finish RUN to get a "
        "model from where it stands."
        if saved
        else "Nothing is saved, since the run has no workdir."
    )
    name = signal.Signals(number).name
    return Interrupted(f"Stopped by {name} in epoch {epoch + 1}. {outcome}", number)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list to which the first signal's number is added. A second Ctrl-C acts at once."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    previous = {number: signal.signal(number, note) for number in _SIGNALS}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def agreed_signal(received: list[int]) -> int:
    """The number of a signal that any process has received, or 0."""
    return hosts.largest(received[0] if received else 0)
