"""Decoding images once, in parallel, into the cache."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dre_jax import terminal
from dre_jax.data.cache import Cache, key_of
from dre_jax.data.decoding.formats import decoder_identity
from dre_jax.data.decoding.images import Form, try_each
from dre_jax.data.storage import writable
from dre_jax.errors import counted

_BLOCK = 256
_ROOM = 1.5  # Times the images' own size. Past that, those that are gone or changed are dropped.


class Job(NamedTuple):
    source: str  # Names the images.
    stamps: Iterable[object]  # For each image, anything that changes when it does.
    items: Iterable[Any]
    # Gives an item's pixels, and its label if only decoding reveals that.
    read: Callable[[Any], tuple[np.ndarray, int]]


def decoded(job: Job, form: Form, root: Path) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
    """A store of ``pixels`` and ``label``, each image's row in it, and why any has the row -1."""
    keys, failures = np.fromiter(map(key_of, job.stamps), np.uint64), dict[int, str]()
    row = np.dtype([("pixels", np.uint8, form.shape), ("label", "<i4")])

    def compute(places: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        noun = "image" if len(places) == len(keys) else "new image"
        terminal.say(f"Decoding {counted(len(places), noun)} from {job.source}")
        items = itertools.compress(job.items, np.isin(np.arange(len(keys)), places))
        with terminal.progress("Decoding", len(places)) as advance:
            for start in range(0, len(places), _BLOCK):
                block = places[start : start + _BLOCK]
                outcomes = try_each(job.read, list(itertools.islice(items, len(block))))
                failures.update(
                    (at, o) for at, o in zip(block, outcomes, strict=True) if type(o) is str
                )
                is_read = [type(outcome) is not str for outcome in outcomes]
                yield block[is_read], np.array(list(itertools.compress(outcomes, is_read)), row)
                advance(start + len(block))

    folder = writable(root) / "decoded" / f"{key_of((job.source, *form)):016x}"
    cache = Cache(folder, decoder_identity(), row, _ROOM * len(keys) * (row.itemsize + 12))
    return *cache.rows(keys, compute), failures
