"""Holding back Ctrl-C and SIGTERM until a checkpoint is saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from dre_jax import hosts

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
