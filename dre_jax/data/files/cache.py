"""Decoding images once, in parallel, into a memory-mapped file."""

import contextlib
import hashlib
import itertools
import math
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
import numpy as np

from dre_jax import terminal, xla
from dre_jax.data.files.images import UnreadableImage, decoder_identity
from dre_jax.data.storage import writable
from dre_jax.errors import UserError
from dre_jax.files import atomic_write, read_json, write_json

_FORMAT_VERSION = 1
_BLOCK = 256
_MOST_THREADS = 16


class Decoded(NamedTuple):
    store: np.ndarray  # uint8 (count, H, W, C), mapped from the file.
    failures: dict[int, str]  # The cause for each row that could not be read.
    labels: np.ndarray | None


class Job(NamedTuple):
    source: str  # Names the images. A new decoding replaces the source's old one.
    stamps: Iterable[object]  # Anything that changes when an image does.
    length: int
    items: Iterable[Any]
    # Gives an item's pixels and, if only decoding reveals it, its label.
    read: Callable[[Any], tuple[np.ndarray, int | None]]


def decoded(job: Job, shape: tuple[int, ...], root: Path) -> Decoded:
    """The job's images from the cache under ``root``, decoded first if they have changed."""
    folder = writable(root) / "decoded" / _digest([job.source, shape])
    folder.mkdir(parents=True, exist_ok=True)
    key = _digest(itertools.chain([_FORMAT_VERSION, decoder_identity()], job.stamps))
    pixels, notes = folder / f"{key}.bin", folder / f"{key}.json"
    size = job.length * math.prod(shape)
    # A second run waits here, and then finds the work done.
    with filelock.FileLock(folder / "lock"):
        if not (notes.exists() and pixels.exists() and pixels.stat().st_size == size):
            _make_room(folder, size)
            with atomic_write(pixels) as file:
                failures, labels = _decode(job, shape, file)
            content = {"format_version": _FORMAT_VERSION, "failures": failures, "labels": labels}
            write_json(notes, content)
        stored = read_json(notes, _FORMAT_VERSION)
        return Decoded(
            np.memmap(pixels, np.uint8, "r", shape=(job.length, *shape)),
            {int(row): cause for row, cause in stored["failures"].items()},
            np.array(stored["labels"]) if stored["labels"] else None,
        )


def _decode(job: Job, shape: tuple[int, ...], file: IO[bytes]) -> tuple[dict[int, str], list[int]]:
    failures, labels, done, items = {}, [], 0, iter(job.items)

    def attempt(item: Any) -> tuple[np.ndarray, int | None] | str:
        try:
            return job.read(item)
        except UnreadableImage as error:
            return str(error)

    terminal.say(f"Decoding {job.length:,} images from {job.source}")
    threads = min(xla.cores(), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool, terminal.progress("Decoding", job.length) as advance:
        while block := list(itertools.islice(items, _BLOCK)):
            for outcome in pool.map(attempt, block):
                if isinstance(outcome, str):
                    failures[done], outcome = outcome, (np.zeros(shape, np.uint8), None)
                file.write(outcome[0].tobytes())
                if outcome[1] is not None:
                    labels.append(outcome[1])
                done += 1
            advance(done)
    return failures, labels


def _make_room(folder: Path, size: int) -> None:
    for stale in folder.iterdir():
        if stale.name != "lock":
            # A run that still maps the file keeps it; Windows refuses instead.
            with contextlib.suppress(PermissionError):
                stale.unlink()
    if size > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"The decoded images need {size / 1e9:.1f} GB, and {folder.parent} has "
            f"{free / 1e9:.1f} GB free. Lower data.image_size, or point data.dir at a larger disk."
        )


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()[:20]
