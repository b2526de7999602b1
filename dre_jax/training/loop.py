"""The training loop: phases of epochs of steps, resumable at any step."""

import functools
import math
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from dre_jax import metrics, pooling
from dre_jax.config.schema import Config
from dre_jax.data.dataset import TrainingData
from dre_jax.errors import Interrupted, TrainingError
from dre_jax.methods.interface import Clock, Member, Method, Phase, State
from dre_jax.models.network import Network, Variables
from dre_jax.sparsity.tree import Arrays
from dre_jax.training import batch_norm, hardware
from dre_jax.training.batches import Feeder, epoch_order, make_feeder
from dre_jax.training.signals import deferred_signals
from dre_jax.training.state import chunk_slots, non_finite_members, put, take
from dre_jax.training.step import Step, make_step

# The host waits for the device about this often, to show progress and to notice a NaN.
_SYNC_SECONDS = 0.5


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
    def step(self) -> Step:
        dtype = hardware.compute_dtype(self.config.train.precision)
        return make_step(self.config, self.network, self.method, dtype)

    @functools.cached_property
    def feeder(self) -> Feeder:
        train = self.data.train
        return make_feeder(
            replace(train, labels=self.soft_targets()) if self.soft_targets else train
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
        with deferred_signals() as signals:
            for epoch in list(self._epochs())[step // self.steps_per_epoch :]:
                started = time.monotonic()
                state, step, logged = self._run_epoch(state, step, epoch, hooks, signals)
                _require_finite(non_finite_members(state.members), epoch)
                if step == (epoch.number + 1) * self.steps_per_epoch:
                    state = self._close_epoch(state, epoch, logged, started, hooks)
                due = (epoch.number + 1) % self.config.train.checkpoint_every == 0
                if hooks.save and (signals or due or epoch.number + 1 == self.epochs):
                    hooks.save(step, state)
                if signals:
                    raise _interrupted(signals[0], epoch, saved=hooks.save is not None)
        return state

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
        self, state: State, step: int, epoch: _Epoch, hooks: Hooks, signals: list[int]
    ) -> tuple[State, int, dict[int, dict[str, float]]]:
        """Train until the epoch ends or a signal comes. Also gives the last step's diagnostics."""
        size = hardware.member_chunk(self.config.train.member_chunk, self.method.members)
        slots = chunk_slots(epoch.phase.slots or range(self.method.members), size)
        ids, examples = np.asarray(state.members.id), len(self.data.train)
        orders = np.stack([epoch_order(self.config.seed, i, epoch.number, examples) for i in ids])
        starts = range(step % self.steps_per_epoch * self.batch_size, examples, self.batch_size)
        batches = self.feeder(
            orders[where, start : start + self.batch_size] for start in starts for where in slots
        )
        shared = jax.device_put(state.shared)
        chunks: list[Member] = [jax.device_put(take(state.members, where)) for where in slots]
        logged: list[Arrays] = [{} for _ in slots]
        pace = _Pace()
        for _ in starts:
            clock = self._clock(epoch, step)
            for index, chunk in enumerate(chunks):
                chunks[index], logged[index] = self.step(shared, chunk, next(batches), clock)
            step += 1
            if pace.is_due():
                losses = np.concatenate(jax.device_get([c.totals["loss"] for c in chunks]))
                _require_finite(ids[np.concatenate(slots)][~np.isfinite(losses)].tolist(), epoch)
                pace.synced()
                hooks.progress(step)
            if signals:
                break
        by_slot = {
            int(slot): take(figures, index)
            for where, figures in zip(slots, jax.device_get(logged), strict=True)
            for index, slot in enumerate(where)
        }
        return State(state.shared, put(state.members, slots, chunks)), step, by_slot

    def _close_epoch(
        self,
        state: State,
        epoch: _Epoch,
        logged: dict[int, dict[str, float]],
        started: float,
        hooks: Hooks,
    ) -> State:
        totals = state.members.totals
        members: list[dict[str, Any]] = [{"member": int(i)} for i in state.members.id]
        for slot, figures in logged.items():
            examples = totals["examples"][slot]
            members[slot] |= figures | {
                "loss": totals["loss"][slot] / examples,
                "cross_entropy": totals["cross_entropy"][slot] / examples,
                "accuracy": totals["correct"][slot] / examples,
            }
        zeroed = jax.tree.map(np.zeros_like, totals)
        state = state._replace(members=state.members._replace(totals=zeroed))
        if epoch.phase.finish and epoch.in_phase + 1 == epoch.phase.epochs:
            state = jax.device_get(epoch.phase.finish(state, self._predict_training_set))
        if self.data.val is not None:
            logits = self.network.split_logits(self.variables(state), self.data.val)
            for member, probs in zip(members, pooling.softmax(logits), strict=True):
                member |= _validation_figures(probs, self.data.val.labels, self.config.eval.bins)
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
        self.interval = self.left = max(1, min(int(fitting), 4 * self.interval))
        self.since = now


def _validation_figures(probs: np.ndarray, labels: np.ndarray, bins: int) -> dict[str, Any]:
    return {
        "val_accuracy": metrics.accuracy(probs, labels),
        "val_nll": metrics.nll(probs, labels),
        "val_ece": metrics.ece(probs, labels, bins=bins),
    }


def _require_finite(failed: list[int], epoch: _Epoch) -> None:
    if failed:
        raise TrainingError(
            f"The loss or state of member {', '.join(map(str, failed))} became non-finite in epoch "
            f"{epoch.number + 1}. Nothing after the last good checkpoint was saved. Try a lower "
            "train.learning_rate or train.precision=float32, in a new folder."
        )


def _interrupted(number: int, epoch: _Epoch, saved: bool) -> Interrupted:
    outcome = (
        "A checkpoint is saved; run the same command to resume."
        if saved
        else "Nothing is saved, since the run has no workdir."
    )
    name = signal.Signals(number).name
    return Interrupted(f"Stopped by {name} in epoch {epoch.number + 1}. {outcome}", number)
