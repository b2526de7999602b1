"""Decoding images once, in parallel, into a memory-mapped file."""

import contextlib
import hashlib
import itertools
import math
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
import numpy as np

from dre_jax import terminal
from dre_jax.data.decoding.formats import decoder_identity
from dre_jax.data.decoding.images import Form, try_each
from dre_jax.data.storage import writable
from dre_jax.errors import UserError, counted
from dre_jax.files import atomic_write, read_json, write_json

_FORMAT_VERSION = 2
_BLOCK = 256


class Decoded(NamedTuple):
    store: np.ndarray  # uint8 (count, H, W, C), mapped from the file.
    failures: dict[int, str]  # The cause for each row that could not be read.
    labels: np.ndarray | None


class Job(NamedTuple):
    source: str  # Names the images. A new decoding replaces the source's old one.
    stamps: Iterable[object]  # For each image, anything that changes when it does.
    items: Iterable[Any]
    # Gives an item's pixels and, if only decoding reveals it, its label.
    read: Callable[[Any], tuple[np.ndarray, int | None]]


def decoded(job: Job, form: Form, root: Path) -> Decoded:
    """The job's images from the cache. Those that are new or have changed are decoded first."""
    folder, shape = writable(root) / "decoded" / _digest([job.source, *form]), form.shape
    folder.mkdir(parents=True, exist_ok=True)
    decoder = decoder_identity()
    stamps = [_digest([decoder, stamp]) for stamp in job.stamps]
    pixels = folder / f"{_digest([_FORMAT_VERSION, *stamps])}.bin"
    # A second run waits here, and then finds the work done.
    with filelock.FileLock(folder / "lock"):
        if not _is_whole(pixels, shape):
            known = _known_images(folder, shape)
            _check_room(folder, len(stamps) * math.prod(shape))
            with atomic_write(pixels) as file:
                notes = _decode(job, stamps, known, shape, file)
            write_json(pixels.with_suffix(".json"), notes)
            del known
            _remove_others(pixels)
        notes = _notes(pixels)
        return Decoded(
            _mapped(pixels, shape),
            {int(row): cause for row, cause in notes["failures"].items()},
            np.array(notes["labels"]) if notes["labels"] else None,
        )


def _decode(
    job: Job,
    stamps: list[str],
    known: dict[str, np.ndarray],
    shape: tuple[int, ...],
    file: IO[bytes],
) -> dict[str, Any]:
    failures, labels, done, items = {}, [], 0, zip(stamps, job.items, strict=True)

    def read(pair: tuple[str, Any]) -> tuple[np.ndarray, int | None]:
        return (known[pair[0]], None) if pair[0] in known else job.read(pair[1])

    new = sum(stamp not in known for stamp in stamps)
    terminal.say(f"Decoding {counted(new, 'new image' if known else 'image')} from {job.source}")
    with terminal.progress("Decoding", len(stamps)) as advance:
        while block := list(itertools.islice(items, _BLOCK)):
            for outcome in try_each(read, block):
                if isinstance(outcome, str):
                    failures[done], outcome = outcome, (np.zeros(shape, np.uint8), None)
                file.write(outcome[0].tobytes())
                if outcome[1] is not None:
                    labels.append(outcome[1])
                done += 1
            advance(done)
    found = {"stamps": stamps, "failures": failures, "labels": labels}
    return {"format_version": _FORMAT_VERSION, **found}


def _known_images(folder: Path, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """The pixels of the source's last decoding, by stamp."""
    old = next((path for path in folder.glob("*.bin") if _is_whole(path, shape)), None)
    if old is None or (notes := _notes(old))["labels"]:
        return {}
    rows = enumerate(zip(notes["stamps"], np.asarray(_mapped(old, shape)), strict=True))
    return {stamp: image for row, (stamp, image) in rows if str(row) not in notes["failures"]}


def _is_whole(pixels: Path, shape: tuple[int, ...]) -> bool:
    try:
        return pixels.stat().st_size == len(_notes(pixels)["stamps"]) * math.prod(shape)
    except (OSError, UserError):  # Missing or damaged.
        return False


def _notes(pixels: Path) -> dict[str, Any]:
    return read_json(pixels.with_suffix(".json"), _FORMAT_VERSION)


def _mapped(pixels: Path, shape: tuple[int, ...]) -> np.ndarray:
    return np.memmap(pixels, np.uint8, "r").reshape(-1, *shape)


def _remove_others(pixels: Path) -> None:
    for stale in pixels.parent.iterdir():
        if stale.name != "lock" and stale.stem != pixels.stem:
            # A run that still maps the file keeps it; Windows refuses instead.
            with contextlib.suppress(PermissionError):
                stale.unlink()


def _check_room(folder: Path, size: int) -> None:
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
