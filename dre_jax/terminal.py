"""Terminal output. Nothing is read as markup, so users' text stays text."""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PLAIN_LINE_SECONDS = 60.0
_WIDTH_WITHOUT_TERMINAL = 120

Item = TypeVar("Item")
Advance = Callable[[float], None]

_logs: list[list[str]] = []
_console = Console(markup=False, highlight=False, emoji=False)


def silence() -> None:
    _console.quiet = True


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    was_quiet = _console.quiet
    _console.quiet = True
    try:
        yield
    finally:
        _console.quiet = was_quiet


def printable(text: str) -> str:
    """``text`` with control characters, such as terminal escapes, spelt out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@contextlib.contextmanager
def logged() -> Iterator[list[str]]:
    """Yields a list of all that is said, with the details."""
    _logs.append([])
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


def detail(text: str) -> None:
    """For the run's log alone."""
    if _logs and not _console.quiet:
        _logs[-1].append(printable(text))


def say(text: str = "") -> None:
    detail(text)
    # A log file on Windows may not be able to hold every character.
    encoding = _console.encoding
    text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    _console.print(text, soft_wrap=True)


def warn(text: str) -> None:
    """To stderr, so that it stays out of a table that is piped on."""
    print(printable(f"Warning: {text}"), file=sys.stderr)


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table whose first column is text and whose others are figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        table.add_column(Text(title), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if not (_console.is_terminal or _console.is_jupyter):
        _console.width = _WIDTH_WITHOUT_TERMINAL
    _console.print(table)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


class _Estimate:
    """The time remaining at the pace of the later part of the work, which leaves out compiling."""

    def __init__(self, total: float) -> None:
        self.total = total
        self.marks: list[tuple[float, float]] = []  # (time, done), each time the work has doubled.

    def remaining(self, done: float) -> str:
        now = time.monotonic()
        if not self.marks or done + self.marks[0][1] > 2 * self.marks[-1][1]:
            self.marks.append((now, done))
        since, done_then = self.marks[-2:][0]
        if done <= done_then:
            return ""
        return f"{duration((now - since) * (self.total - done) / (done - done_then))} left"


@contextlib.contextmanager
def progress(label: str, total: float) -> Iterator[Advance]:
    """Yields a function that takes the amount done so far. Without a label, nothing is shown.

    A terminal or notebook gets a bar with the time remaining; a log gets a line a minute.
    """
    remaining = _Estimate(total).remaining
    last_line = time.monotonic()

    def print_line(done: float) -> None:
        nonlocal last_line
        left = remaining(done)
        if label and left and time.monotonic() - last_line >= _PLAIN_LINE_SECONDS:
            last_line = time.monotonic()
            say(f"{label}: {done / total:.0%}, {left}")

    if not (label and (_console.is_terminal or _console.is_jupyter)):
        yield print_line
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[left]}"),
    )
    with Progress(*columns, console=_console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(printable(label), total=total, left="")
        yield lambda done: bar.update(task, completed=done, left=remaining(done))


def tracked(
    label: str, items: Iterable[Item], total: int, size: Callable[[Item], int] = lambda item: 1
) -> Iterator[Item]:
    """The items, with the `progress` of their summed sizes."""
    done = 0
    with progress(label, total) as advance:
        for item in items:
            yield item
            done += size(item)
            advance(done)
