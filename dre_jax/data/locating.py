"""What the user named as data: a public set, a path, or arrays."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dre_jax.data.named.catalogue import SOURCES, is_named
from dre_jax.data.transforms.shifts import BENCHMARKS, SYNTHETIC
from dre_jax.errors import UserError, unknown_name

ARRAYS = "(arrays)"  # What data.name records for data that came from memory.


def locate(source: Any, names: Collection[str] = SOURCES) -> Any:
    """A known name as it is, a path made absolute, and arrays untouched."""
    if not isinstance(source, str | os.PathLike):
        return source
    if isinstance(source, str) and (source in names or (names is SOURCES and is_named(source))):
        return source
    path = Path(source).expanduser()
    if os.fspath(source) and path.exists():
        return os.path.abspath(path)  # noqa: PTH100 (a link keeps its own name)
    if source in BENCHMARKS:
        raise UserError(f"{source} is for testing only: dre-jax evaluate RUN --shift {source}.")
    if isinstance(source, str) and source.replace("-", "_").isidentifier():
        raise UserError(f"{unknown_name('data set', source, names)} No such path exists either.")
    raise UserError(f"There is no file or folder {source}.")


def locate_shift(source: Any) -> str:
    return locate(source, (SYNTHETIC, *BENCHMARKS))


def name_of(source: Any) -> str:
    return source if isinstance(source, str) else ARRAYS
