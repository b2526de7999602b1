"""Walking folders, without hidden and system files."""

import os
from collections.abc import Iterator
from pathlib import Path

from dre_jax.data.decoding.formats import has_image_suffix
from dre_jax.errors import UserError

_SYSTEM_NAMES = frozenset({"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir"})


def image_files(folder: str | Path, ignored: list[str] | None = None) -> Iterator[str]:
    """The images anywhere under ``folder``, in order. Other visible files go to ``ignored``."""
    return _walk(os.fspath(folder), [] if ignored is None else ignored, frozenset())


def children(folder: str | Path) -> tuple[list[str], list[str]]:
    """Its folders, and its files."""
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_NAMES:
                    (folders if entry.is_dir() else files).append(entry.path)
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return sorted(folders), sorted(files)


def _walk(folder: str, ignored: list[str], above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # A link back to a parent.
        return
    folders, files = children(folder)
    if not (folders or files):
        ignored.append(folder)
    for path in files:
        if has_image_suffix(path):
            yield path
        else:
            ignored.append(path)
    for child in folders:
        yield from _walk(child, ignored, above | {real})
