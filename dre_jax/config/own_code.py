"""A user's code, named in a config as ``mine.py:Thing`` or ``package.module:Thing``.

Only what the user has named is ever imported. What a stored file names is only looked up.
"""

import contextlib
import importlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dre_jax.errors import UserError, unknown_name

FIELDS = ("model.name", "method.name", "train.loss")
_imported: dict[str, Any] = {}


def is_code(name: str | None) -> bool:
    return ":" in (name or "")


def import_named(name: str) -> str:
    """Import it, and give its name with an absolute path."""
    source, _, thing = name.rpartition(":")
    if source.endswith(".py"):
        source = str(Path(source).expanduser().absolute())
    with users_file(Path(source)):
        found = (
            runpy.run_path(source)
            if source.endswith(".py")
            else vars(importlib.import_module(source))
        )
    if thing not in found:
        raise unknown_name(f"name in {source}", thing, (each for each in found if each[0] != "_"))
    _imported[f"{source}:{thing}"] = found[thing]
    return f"{source}:{thing}"


def imported(name: str) -> Any:
    if name not in _imported:
        raise UserError(
            f"This run names the code {name}, which is not run unless you name it: in the config "
            "to train, and else with module= or --module."
        )
    return _imported[name]


@contextlib.contextmanager
def users_file(path: Path) -> Iterator[None]:
    """Like a script, it may import its neighbours. Its failure is told with its line."""
    neighbours = str(path.absolute().parent)
    sys.path.insert(0, neighbours)
    try:
        yield
    except Exception as error:  # It is the user's code, and may raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{place} failed: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(neighbours)
