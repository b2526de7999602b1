"""How much work goes to a device at once: members in a chunk, and steps in a dispatch."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dre_jax import hosts, xla

_USABLE_SHARE = 0.9
_TIMED_DISPATCHES = 3
_DISPATCH_STEPS = range(16, 3, -1)
_UNEVEN_DISPATCH_STEPS = 8


class Trial(NamedTuple):
    """The step, compiled for one chunk size."""

    working_bytes: int
    seconds: Callable[[], float]  # Of one step.


def choose_chunk(sizes: Sequence[int], try_size: Callable[[int], Trial], free_bytes: float) -> int:
    """The largest of the falling ``sizes`` that fits, or a smaller one if that is faster."""
    sizes = list(sizes)
    trials = {}
    while len(sizes) > 1:
        try:
            trials[sizes[0]] = trial = try_size(sizes[0])
            fits = trial.working_bytes <= _USABLE_SHARE * free_bytes
        except jax.errors.JaxRuntimeError as error:  # Autotuning allocates while it compiles.
            if not xla.is_out_of_memory(error):
                raise
            fits = False
        if not hosts.largest(not fits):
            break
        sizes.pop(0)
    if len(sizes) == 1:
        return sizes[0]
    each_member = {
        size: (trials.get(size) or try_size(size)).seconds() / size
        for size in sorted({sizes[0], sizes[len(sizes) // 2], 1})
    }
    return hosts.on_first(lambda: min(each_member, key=each_member.__getitem__))


def trial(step: Any, frozen: Any, chunk: Any, batch: Any, clock: Any) -> Trial:
    """Compile ``step`` for a chunk that it may use up."""
    compiled = step.lower(frozen, chunk, batch, clock).compile()
    needs = compiled.memory_analysis()

    def seconds() -> float:
        stepped, _ = jax.block_until_ready(compiled(frozen, chunk, batch, clock))
        start = time.perf_counter()
        for _ in range(_TIMED_DISPATCHES):
            stepped, _ = compiled(frozen, stepped, batch, clock)
        jax.block_until_ready(stepped)
        return (time.perf_counter() - start) / (_TIMED_DISPATCHES * np.size(clock.step))

    return Trial(needs.temp_size_in_bytes if needs else 0, seconds)


def steps_per_dispatch(whole_batches: int) -> int:
    """For an accelerator. A count that divides the epoch leaves one shape fewer to compile."""
    dividing = (steps for steps in _DISPATCH_STEPS if whole_batches % steps == 0)
    return next(dividing, _UNEVEN_DISPATCH_STEPS)


def dispatches(first: int, examples: int, batch_size: int, steps: int) -> list[range]:
    """An epoch's batches from ``first`` on: ``steps`` whole ones at a time, the rest singly."""
    grouped = first + max(examples // batch_size - first, 0) // steps * steps
    singles = range(grouped, -(-examples // batch_size))
    return [range(at, at + steps) for at in range(first, grouped, steps)] + [
        range(at, at + 1) for at in singles
    ]


def rows(orders: np.ndarray, batches: range, batch_size: int) -> np.ndarray:
    """Each member's examples in a dispatch: (members, batch), or (members, steps, batch)."""
    taken = orders[:, batches.start * batch_size : batches.stop * batch_size]
    return taken if len(batches) == 1 else taken.reshape(len(orders), len(batches), batch_size)
