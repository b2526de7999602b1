"""Each member's data order, and getting its batches onto the device."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jax import Array

from dre_jax.data.dataset import Split
from dre_jax.training import hardware
from dre_jax.training.mesh import Layout
from dre_jax.training.step import Batch

_RESIDENT_SHARE = 0.25
_RESIDENT_BYTES_ON_CPU = 1 << 29
_BATCHES_AHEAD = 4

# Turns a stream of index arrays into a stream of batches of the same leading shape.
Feeder = Callable[[Iterable[np.ndarray]], Iterator[Batch]]


def epoch_order(seed: int, member_id: int, epoch: int, examples: int) -> np.ndarray:
    return np.random.RandomState([seed, member_id, epoch]).permutation(examples).astype(np.int32)


def is_resident(split: Split) -> bool:
    return len(split) * split.image_bytes <= _resident_limit()


def make_feeder(split: Split, layout: Layout) -> Feeder:
    """A feeder that holds the split on each device if it fits, and else prefetches batches."""
    if not is_resident(split):
        return lambda indices: _prefetched(split, layout, indices)
    images, labels = layout.replicate((split.images(), split.labels))
    return lambda indices: (
        _gather(images, labels, layout.spread_rows(rows, np.asarray)) for rows in indices
    )


def _resident_limit() -> float:
    memory = hardware.memory()
    return _RESIDENT_SHARE * memory[0] if memory else _RESIDENT_BYTES_ON_CPU


@jax.jit
def _gather(images: Array, labels: Array, rows: Array) -> Batch:
    return Batch(images[rows], labels[rows], rows)


def _prefetched(split: Split, layout: Layout, indices: Iterable[np.ndarray]) -> Iterator[Batch]:
    def read(rows: np.ndarray) -> Batch:
        readers = (split.images, split.labels.__getitem__, np.asarray)
        return Batch(*(layout.spread_rows(rows, reader) for reader in readers))

    with ThreadPoolExecutor(2) as readers:
        ahead: collections.deque[Future[Batch]] = collections.deque()
        for rows in indices:
            ahead.append(readers.submit(read, rows))
            if len(ahead) > _BATCHES_AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
