"""What the package raises and warns about."""

import contextlib
import difflib
import warnings
from collections.abc import Iterable, Iterator

FROM_PYTHON = "(given in Python)"  # What a run records of an argument of `fit`.


class UserError(ValueError):
    """A mistake in what the user gave. The command line prints its message and exits with 2."""


class TrainingError(RuntimeError):
    """A run cannot go on. The command line prints its message and exits with 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, after a checkpoint was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class DreWarning(UserWarning):
    """The category of all warnings of this package."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> UserError:
    """The error for a name outside a table, with the nearest entry as a suggestion."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def abbreviated(items: Iterable[object], most: int = 10) -> str:
    """The first few items of a list that may be long, for a message."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(number: int, noun: str) -> str:
    """Such as "1 image" or "2,000 images"."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def byte_size(count: float) -> str:
    unit = min((len(f"{count:.0f}") - 1) // 3, 4)
    return f"{count / 1000**unit:.{1 if unit else 0}f} {('bytes', 'kB', 'MB', 'GB', 'TB')[unit]}"


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Yields a list that, afterwards, holds our distinct warnings."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DreWarning)
        yield messages
    messages.extend(dict.fromkeys(str(w.message) for w in caught if w.category is DreWarning))
