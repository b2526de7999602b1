"""Walking folders, and finding the files that a table names."""

import collections
import contextlib
import functools
import os
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from dre_jax.data.decoding.formats import has_image_suffix
from dre_jax.data.decoding.survey import spread
from dre_jax.data.targets import SPLIT_NAMES, tidy
from dre_jax.errors import UserError, abbreviated

_SYSTEM_NAMES = frozenset({"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir"})
_CONTAINERS = frozenset(
    {"image", "images", "img", "imgs", "photo", "photos", "picture", "pictures", "pics", "jpg"}
    | {"data", "dataset", "set", "all", "files", "part", "batch"}
)
_CAMERAS = re.compile(
    r"(img|image|dsc\w?|pxl|p|dji|gopr|photo|pic|picture|frame|screenshot|whatsapp image)\b", re.I
)
_NUMBERED = re.compile(r"(.*?[^\W\d_])[\W_]*\d[\W\d_]*")
_MOST_FOLDERS = 200
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Labelling tools put one before a file's name.
_ADVICE = (
    "Move the table into the images' folder. A command that reads its labels also takes "
    "--config.data.images=FOLDER."
)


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


def split_of(name: str) -> str | None:
    """The one split that a name such as seg_train, TestData or val2017 mentions."""
    splits = {SPLIT_NAMES[word] for word in _words(name) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def is_container(name: str) -> bool:
    """Whether a folder's name, such as train_images, is too empty for a class."""
    words = _words(name)
    return bool(words) and all(word in _CONTAINERS or word in SPLIT_NAMES for word in words)


def class_in(file_name: str) -> str | None:
    """What stands before the number in pitted_surface_12.jpg or cat.0.jpg."""
    match = _NUMBERED.fullmatch(tidy(file_name.rpartition(".")[0]))
    return match[1] if match else None


def hold_classes(file_names: Sequence[str]) -> bool:
    classes = {class_in(name) for name in file_names}
    are_plain = all(name and not _CAMERAS.match(name.replace("_", " ")) for name in classes)
    return are_plain and 2 <= len(classes) <= len(file_names) / 2


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", name)]


class _Place(NamedTuple):
    """One serves all rows, so that a missing file is never taken for another of its name."""

    folders: tuple[str, ...]
    dropped: int  # Leading parts of an absolute path.


def found_files(table: Path, folder: str | None, cells: Sequence[str]) -> list[str]:
    """The file that each cell names, despite other machines' paths and missing suffixes."""
    # Label Studio names local files by an address.
    cells = [
        urllib.parse.unquote(cell.partition("?d=")[2]) if "local-files/?d=" in cell else cell
        for cell in cells
    ]
    finder = _Finder(table, folder, [cells[at] for at in spread(len(cells))])
    finder.check_found()
    return [*map(finder.find, cells)]


class _Finder:
    def __init__(self, table: Path, folder: str | None, sample: Sequence[str]) -> None:
        self._table = table
        self._sample = sample
        self._entries = functools.cache(_entries)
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
        paths = self._look(cell, self._place)
        if len(paths) > 1:
            raise UserError(
                f"{cell!r} may be {abbreviated(paths)}. Write its whole name, or "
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
                f"it names images such as {self._sample[0]!r}, and they are not in "
                f"{searched}. {_ADVICE}"
            )

    def _search(self, folders: list[str]) -> None:
        """The folder that has them; or, if they are spread out, all together."""
        self._searched += folders
        hits = {place: self._hits(place) for place in self._places([(f,) for f in folders])}
        most = max(hits.values(), default=0)
        if not most:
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
                f"it names images that are in each of {abbreviated(sorted(best))}. " + _ADVICE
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
        exact = os.path.join(folder, cell)
        if os.path.isfile(exact):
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
        key = part.casefold()
        entries = self._entries(folder)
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
