"""The ways in which training ends early, each with what to do next."""

import contextlib
import re
import signal
from collections.abc import Iterator

import jax

from dre_jax import hosts, xla
from dre_jax.errors import Interrupted, TrainingError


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
