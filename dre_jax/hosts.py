"""Several processes in one run. With a single process each function here just does its own part.

All processes must call the same functions in the same order.
"""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from dre_jax.errors import TrainingError, UserError

_SHARED_ERRORS = (UserError, TrainingError, OSError)


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Connect to the other processes. Without arguments, Slurm or Open MPI says where they are."""
    given = [value is not None for value in (coordinator, processes, process_id)]
    if any(given) and not all(given):
        raise UserError("Give all of --coordinator, --processes and --process-id, or none.")
    options: dict[str, Any] = {}
    if coordinator is not None:
        host, _, port = coordinator.rpartition(":")
        if not (host and port.isdecimal()):
            raise UserError(f"--coordinator must be HOST:PORT; got {coordinator!r}.")
        assert processes is not None
        if process_id not in range(processes):
            raise UserError(f"--process-id must be from 0 to {processes - 1}; got {process_id}.")
        options["cluster_detection_method"] = "deactivate"
        if host in ("127.0.0.1", "localhost"):  # JAX would listen on every interface.
            options["coordinator_bind_address"] = coordinator
    # That service would swallow the SIGTERM on which we save.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(coordinator, processes, process_id, **options)
    except ValueError as error:
        raise UserError(
            f"Cannot join the other processes: {error} Outside Slurm and Open MPI, give "
            "--coordinator, --processes and --process-id."
        ) from None


def are_several() -> bool:
    return jax.process_count() > 1


def is_first() -> bool:
    """The first process alone prints, and writes the run's files."""
    return jax.process_index() == 0


def largest(value: int) -> int:
    """The largest of all processes' values."""
    return int(multihost_utils.process_allgather(np.int32(value)).max()) if are_several() else value


def on_first(job: Callable[[], Any]) -> Any:
    """Run ``job`` in the first process. All get its result, which JSON must hold, or its error."""
    if not are_several():
        return job()
    outcome: dict[str, Any] = {}
    if is_first():
        try:
            outcome = {"result": job()}
        except _SHARED_ERRORS as error:
            outcome = {"error": str(error), "is_mistake": isinstance(error, UserError)}
    text = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
    # Padded to a power of two, which leaves few shapes to compile.
    padded = np.full(1 << largest(len(text)).bit_length(), ord(" "), np.uint8)
    padded[: len(text)] = text
    outcome = json.loads(np.uint8(multihost_utils.broadcast_one_to_all(padded)).tobytes())
    if "error" in outcome:
        raise (UserError if outcome["is_mistake"] else TrainingError)(outcome["error"])
    return outcome["result"]


def all_agree(text: str) -> bool:
    return not largest(on_first(lambda: text) != text)
