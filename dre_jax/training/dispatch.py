"""What suits the device: precision, memory, and how many members and steps it takes at once."""

import functools
import math
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dre_jax import hosts, xla
from dre_jax.methods.interface import Clock, Phase
from dre_jax.optional import cpu_kernels

_USABLE_SHARE = 0.9
_TIMED_DISPATCHES = 3
_DISPATCH_STEPS = range(16, 3, -1)
_UNEVEN_DISPATCH_STEPS = 8
ROUNDED_PRODUCTS = "bfloat16_products"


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


def precision_used(precision: str, device: Any) -> str:
    """What `train.precision` comes to on this device."""
    cpu = cpu_kernels() if device.platform == "cpu" else None
    # SSE4a marks AMD's. On Intel's, the gain is unmeasured.
    needed = {"auto": {"+avx512bf16", "+sse4a"}, ROUNDED_PRODUCTS: {"+avx512bf16"}}
    if cpu and precision in needed and needed[precision] <= cpu.features():
        return ROUNDED_PRODUCTS
    return compute_dtype(precision, device).name


def compute_dtype(precision: str, device: Any) -> Any:
    """Of the activations. For "auto", bfloat16 on TPUs, and on NVIDIA GPUs from Ampere on."""
    if precision != "auto":
        return jnp.dtype("float32" if precision == ROUNDED_PRODUCTS else precision)
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    native = device.platform == "tpu" or (major.isdecimal() and int(major) >= 8)
    return jnp.dtype("bfloat16" if native else "float32")


def memory() -> tuple[float, float] | None:
    """An accelerator's bytes in all, and those that are free."""
    stats = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" not in stats:
        return None
    return stats["bytes_limit"], stats["bytes_limit"] - stats["bytes_in_use"]


def has_unused_nvidia_gpu() -> bool:
    if not xla.on_cpu():
        return False
    if not shutil.which("nvidia-smi"):
        return any(Path("/proc/driver/nvidia/gpus").glob("*"))
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return listing.stdout.startswith(b"GPU")
