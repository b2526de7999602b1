"""Where data lives on disk, and the one kind of cache: rows by key, such as decoded images."""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import platformdirs

from dre_jax import terminal
from dre_jax.errors import UserError, byte_size, counted
from dre_jax.files import atomic_write, errors_naming

_FORMAT_VERSION = 2
# From the places of the missing keys, blocks of (some of those places, their rows).
Compute = Callable[[np.ndarray], Iterable[tuple[np.ndarray, np.ndarray]]]


def cache_dir() -> Path:
    return platformdirs.user_cache_path("dre_jax")


def data_dir(setting: str | None) -> Path:
    folder = Path(setting or os.environ.get("DRE_DATA_DIR") or cache_dir()).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise UserError(f"data.dir must be a folder, but {folder} is a file.")
    return folder


def writable(root: Path) -> Path:
    """``root``; if that is read-only, the user's cache folder; or else one for this process."""
    return next(filter(_is_writable, (root, cache_dir())), None) or Path(_scratch().name)


def _is_writable(root: Path) -> bool:
    existing = next(each for each in (root, *root.absolute().parents) if os.path.exists(each))  # noqa: PTH110
    # The system lets root write anywhere, also where the owner did not mean it to.
    return (
        existing.is_dir() and os.access(existing, os.W_OK) and existing.stat().st_mode & 0o222 > 0
    )


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="dre_jax-", ignore_cleanup_errors=True)


@dataclass(frozen=True)
class Cache:
    """One file of records that only grows, so that a kill loses one record at most."""

    folder: Path  # The caches in it share the budget.
    identity: Any  # Whatever decides a key's row.
    row: np.dtype
    budget: float  # In bytes.

    @property
    def record(self) -> np.dtype:
        return np.dtype([("row", self.row), ("key", "<u8"), ("checksum", "<u4")])

    @property
    def path(self) -> Path:
        return self.folder / f"{key_of((_FORMAT_VERSION, self.identity, self.row)):016x}.bin"

    def rows(self, keys: np.ndarray, compute: Compute) -> tuple[np.ndarray, np.ndarray]:
        """A mapped store, and each key's row in it: -1 for a key that ``compute`` left out."""
        self.folder.mkdir(parents=True, exist_ok=True)
        # A second run waits here, and then finds the work done.
        with filelock.FileLock(self.path.with_suffix(".lock")):
            self.path.touch()  # Marks it as lately used.
            distinct, places = np.unique(keys, return_index=True)
            sound = self._sound_rows(distinct)
            missing = np.sort(places[~np.isin(distinct, self._records()["key"][sound])])
            if len(missing):
                sound = self._make_room(len(missing) * self.record.itemsize, sound)
                start = len(self._records())
                self._append((keys[done], rows) for done, rows in compute(missing))
                sound = np.r_[sound, start : len(self._records())]
            records = self._records()
        rows = np.full(len(distinct), -1)
        rows[np.searchsorted(distinct, records["key"][sound])] = sound
        return records["row"], rows[np.searchsorted(distinct, keys)]

    def _records(self) -> np.ndarray:
        count = self.path.stat().st_size // self.record.itemsize
        if count:
            return np.memmap(self.path, self.record, "r", shape=count)
        return np.empty(0, self.record)

    def _sound_rows(self, keys: np.ndarray) -> np.ndarray:
        records = np.asarray(self._records())
        rows = np.flatnonzero(np.isin(records["key"], keys))
        sound = rows[_checksums(records, rows) == records["checksum"][rows]]
        damaged = len(np.setdiff1d(records["key"][rows], records["key"][sound]))
        if damaged:
            terminal.say(f"Note: {counted(damaged, 'damaged row')} of {self.path} will be redone.")
        return sound

    def _append(self, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        with errors_naming(self.path), self.path.open("r+b") as file:
            file.seek(len(self._records()) * self.record.itemsize)  # Over a torn record.
            for keys, rows in blocks:
                records = np.empty(len(keys), self.record)
                records["row"] = rows
                records["key"] = keys
                records["checksum"] = _checksums(records, range(len(records)))
                file.write(records.tobytes())
            file.flush()
            os.fsync(file.fileno())

    def _make_room(self, size: int, wanted: np.ndarray) -> np.ndarray:
        """Drop other files, the longest unused first, and then other rows. The wanted may move."""

        def is_full() -> bool:
            used = sum(path.stat().st_size for path in self.folder.glob("*.bin"))
            return used + size > self.budget or size > shutil.disk_usage(self.folder).free

        for other in sorted(self.folder.glob("*.bin"), key=lambda path: path.stat().st_mtime):
            if other != self.path and is_full():
                # A run that still maps the file keeps it; Windows refuses instead.
                lock = filelock.FileLock(other.with_suffix(".lock"), blocking=False)
                with contextlib.suppress(filelock.Timeout, PermissionError), lock:
                    other.unlink()
        if is_full():
            with atomic_write(self.path) as file:
                records = self._records()
                for row in wanted:
                    file.write(records[row].tobytes())
                del records
            wanted = np.arange(len(wanted))
        free = shutil.disk_usage(self.folder).free
        if size > free:
            raise UserError(
                f"The cache needs {byte_size(size)} more, and {self.folder} has {byte_size(free)} "
                "free. Lower data.image_size, or point data.dir at a larger disk."
            )
        return wanted


def key_of(value: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()[:8])


def _checksums(records: np.ndarray, rows: Iterable[int]) -> np.ndarray:
    content = records.view(np.uint8).reshape(len(records), records.itemsize)[:, :-4]
    return np.fromiter((zlib.crc32(content[row]) for row in rows), np.uint32)
