"""Finding the files that a table names, despite other machines' paths and missing suffixes."""

import collections
import contextlib
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from dre_jax.data.decoding.formats import has_image_suffix
from dre_jax.data.labels import tidy
from dre_jax.data.listing.folders import children
from dre_jax.data.listing.names import split_of
from dre_jax.errors import UserError, abbreviated

_MOST_FOLDERS = 200
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Labelling tools put one before a file's name.
_ADVICE = "Give the images' folder with --config.data.images=FOLDER."


class _Place(NamedTuple):
    """One serves all rows, so that a missing file is never taken for another of its name."""

    folders: tuple[str, ...]
    dropped: int  # Leading parts of an absolute path.


class Finder:
    def __init__(self, table: Path, folder: str | None, sample: Sequence[str]) -> None:
        self._table, self._sample, self._entries = table, sample, functools.cache(_entries)
        if folder and not os.path.isdir(folder):
            raise UserError(f"data.images must be a folder, and there is none at {folder}.")
        usual = (
            [folder] if folder else [table.parent, table.with_suffix(""), table.parent / "images"]
        )
        self._searched = [str(each) for each in usual]
        self._place = max(self._places([(each,) for each in self._searched]), key=self._hits)
        if not self._hits(self._place):
            self._search(_below(self._searched[0]))

    def find(self, cell: str) -> str:
        """The file's path. For a missing file it is where the file should have been."""
        if len(paths := self._look(cell, self._place)) > 1:
            raise UserError(
                f"{self._table}: {cell!r} may be {abbreviated(paths)}. Write its whole name, or "
                "move the others away."
            )
        absent = cell if _is_absolute(cell) else os.path.join(self._place.folders[0], cell)
        return paths[0] if paths else absent

    def check_found(self) -> None:
        if not self._hits(self._place):
            searched = abbreviated(
                (f for f in dict.fromkeys(self._searched) if os.path.isdir(f)), 5
            )
            raise UserError(
                f"{self._table} names images such as {self._sample[0]!r}, and they are not in "
                f"{searched}. {_ADVICE}"
            )

    def _search(self, folders: list[str]) -> None:
        """The folder that has them; or, if they are spread out, all together."""
        self._searched += folders
        hits = {place: self._hits(place) for place in self._places([(f,) for f in folders])}
        if not (most := max(hits.values(), default=0)):
            return
        best = {place.folders[0]: place for place in reversed(hits) if hits[place] == most}
        wanted = split_of(self._table.stem) or "train"
        fitting = [folder for folder in best if split_of(os.path.basename(folder)) == wanted]
        together = max(self._places([tuple(folders)]), key=self._hits)
        if len(fitting) != 1 and self._hits(together) > most:
            self._place = together
        elif len(fitting or best) == 1:
            self._place = best[(fitting or list(best))[0]]
        else:
            raise UserError(
                f"{self._table} names images that are in each of {abbreviated(sorted(best))}. "
                + _ADVICE
            )

    def _places(self, choices: list[tuple[str, ...]]) -> list[_Place]:
        depths = (len(PureWindowsPath(cell).parts) for cell in self._sample if _is_absolute(cell))
        return [
            _Place(folders, dropped)
            for dropped in range(max(depths, default=1))
            for folders in choices
        ]

    def _hits(self, place: _Place) -> int:
        return sum(bool(self._look(cell, place)) for cell in self._sample)

    def _look(self, cell: str, place: _Place) -> list[str]:
        paths = (path for f in place.folders for path in self._look_in(cell, f, place.dropped))
        return list(dict.fromkeys(map(os.path.normpath, paths)))

    def _look_in(self, cell: str, folder: str, dropped: int) -> list[str]:
        if os.path.isfile(exact := os.path.join(folder, cell)):
            return [exact]
        paths = [folder]
        for part in PureWindowsPath(cell).parts[dropped if _is_absolute(cell) else 0 :]:
            paths = [
                os.path.join(parent, name) for parent in paths for name in self._names(parent, part)
            ]
        return list(filter(os.path.isfile, paths))

    def _names(self, folder: str, part: str) -> list[str]:
        if part == "..":
            return [part]
        key, entries = part.casefold(), self._entries(folder)
        spellings = (key, _as_number(key), _UPLOAD_PREFIX.sub("", key))
        names = next(filter(None, map(entries.get, spellings)), [])
        return [name for name in names if tidy(name) == part] or names


def _below(root: str) -> list[str]:
    """Two levels of folders."""
    folders: list[str] = []
    for folder in (root, *children(root)[0][:_MOST_FOLDERS]):
        with contextlib.suppress(UserError):  # A neighbour need not be ours to read.
            folders += children(folder)[0]
    return folders[:_MOST_FOLDERS]


def _is_absolute(cell: str) -> bool:
    return bool(PureWindowsPath(cell).anchor)


def _as_number(stem: str) -> str:
    """A key that no file's name can be. Spreadsheets turn 001 into 1."""
    return f"/{stem.lstrip('0')}" if stem.isdecimal() else stem


def _entries(folder: str) -> dict[str, list[str]]:
    """A folder's names by how they may be spelt: in any case, and images without their suffix."""
    entries = collections.defaultdict(list)
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            stem = tidy(os.path.splitext(name)[0]).casefold()
            short = (stem, _as_number(stem)) if has_image_suffix(name) else ()
            for key in {tidy(name).casefold(), *short}:
                entries[key].append(name)
    return dict(entries)
