"""What a network made of each image, kept on disk by the image's content and within a budget."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import filelock
import numpy as np

from dre_jax.errors import UserError
from dre_jax.files import atomic_write, errors_naming

_FORMAT_VERSION = 1
DTYPE = np.float16


@dataclass(frozen=True)
class RowCache:
    """One file of records that only grows, so that a kill loses one record at most."""

    folder: Path  # Shared by all networks, as the budget is.
    identity: str
    shape: tuple[int, ...]
    budget: float  # In bytes.

    @property
    def record(self) -> np.dtype:
        # The key comes last: if it is there, so is the row.
        return np.dtype([("row", DTYPE, self.shape), ("key", "<u8")])

    @property
    def path(self) -> Path:
        name = ascii((_FORMAT_VERSION, self.identity, self.shape)).encode()
        return self.folder / f"{hashlib.sha256(name).hexdigest()[:20]}.bin"

    def check_budget(self, count: int) -> None:
        if (size := count * self.record.itemsize) > self.budget:
            raise UserError(
                f"The trunk's outputs for {count:,} images take {size / 1e9:.3g} GB on disk, and "
                f"data.cache_gigabytes is {self.budget / 1e9:g}. Raise that, or lower "
                "data.image_size, or set model.depth=0, which needs a hundredth."
            )

    def rows(
        self, keys: np.ndarray, compute: Callable[[np.ndarray], Iterable[np.ndarray]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """A mapped store, and each key's row in it.

        ``compute`` gets the places of the keys that are missing, and gives their rows in blocks.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.path.with_suffix(".lock")):
            self.path.touch()  # Marks it as lately used.
            distinct, places = np.unique(keys, return_index=True)
            missing = np.sort(places[~np.isin(distinct, self._records()["key"])])
            if len(missing):
                self._make_room(len(missing) * self.record.itemsize, distinct)
                self._append(keys[missing], compute(missing))
            records = self._records()
        order = np.argsort(stored := np.array(records["key"]))
        return records["row"], order[np.searchsorted(stored, keys, sorter=order)]

    def _records(self) -> np.ndarray:
        if count := self.path.stat().st_size // self.record.itemsize:
            return np.memmap(self.path, self.record, "r", shape=count)
        return np.empty(0, self.record)

    def _append(self, keys: np.ndarray, blocks: Iterable[np.ndarray]) -> None:
        with errors_naming(self.path), self.path.open("r+b") as file:
            file.seek(len(self._records()) * self.record.itemsize)  # Over a torn record.
            for block in blocks:
                records = np.empty(len(block), self.record)
                records["row"], records["key"], keys = block, *np.split(keys, [len(block)])
                file.write(records.tobytes())
            file.flush()
            os.fsync(file.fileno())

    def _make_room(self, size: int, wanted: np.ndarray) -> None:
        """Drop other networks' files, the longest unused first, and then other images' rows."""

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
                for row in np.flatnonzero(np.isin(records["key"], wanted)):
                    file.write(records[row].tobytes())
                del records
        if size > (free := shutil.disk_usage(self.folder).free):
            raise UserError(
                f"The trunk's outputs need {size / 1e9:.1f} GB more, and {self.folder} has "
                f"{free / 1e9:.1f} GB free. Lower data.image_size, or point data.dir at a larger "
                "disk."
            )
