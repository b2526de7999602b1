"""Each member's data order, and getting its batches onto the device."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from dre_jax.data.dataset import Split
from dre_jax.errors import UserError
from dre_jax.training import hardware
from dre_jax.training.mesh import DeviceMesh
from dre_jax.training.step import Batch

_RESIDENT_SHARE = 0.25
_RESIDENT_BYTES_ON_CPU = 1 << 29
_BATCHES_AHEAD = 4

# Turns a stream of index arrays into a stream of batches of the same leading shape.
Feeder = Callable[[Iterable[np.ndarray]], Iterator[Batch]]


def epoch_order(seed: int, member_id: int, epoch: int, examples: int) -> np.ndarray:
    return np.random.RandomState([seed, member_id, epoch]).permutation(examples).astype(np.int32)


def with_class_weights(split: Split, by_class: Sequence[float] | str | None, classes: int) -> Split:
    """The split with each example's weight, if any, times its class's."""
    if by_class is None and split.weights is None:
        return split
    weights = np.ones(len(split)) if split.weights is None else split.weights
    if isinstance(by_class, str):
        weights = weights / np.bincount(split.labels)[split.labels]
    elif by_class is not None:
        if len(by_class) != classes or not all(0 <= weight < np.inf for weight in by_class):
            raise UserError(
                f"train.class_weights needs a number, 0 or more, for each of the {classes} classes "
                f"in their order, or the word balanced; got {by_class}."
            )
        weights = weights * np.array(by_class)[split.labels]
    if not weights.any():
        raise UserError("Every training example has the weight 0.")
    return dataclasses.replace(split, weights=(weights / weights.mean()).astype(np.float32))


def is_resident(split: Split) -> bool:
    return len(split) * split.image_bytes <= _resident_limit()


def make_feeder(split: Split, mesh: DeviceMesh) -> Feeder:
    """A feeder that holds the split on each device if it fits, and else prefetches batches."""
    if not is_resident(split):
        return lambda indices: _prefetched(split, mesh, indices)
    whole = mesh.replicate((split.images(), split.labels, split.weights))
    return lambda indices: (_gather(*whole, mesh.spread_rows(rows, np.asarray)) for rows in indices)


def _resident_limit() -> float:
    memory = hardware.memory()
    return _RESIDENT_SHARE * memory[0] if memory else _RESIDENT_BYTES_ON_CPU


@jax.jit
def _gather(images: Array, labels: Array, weights: Array | None, rows: Array) -> Batch:
    return Batch(images[rows], labels[rows], rows, None if weights is None else weights[rows])


def _prefetched(split: Split, mesh: DeviceMesh, indices: Iterable[np.ndarray]) -> Iterator[Batch]:
    def read(rows: np.ndarray) -> Batch:
        readers: list[Any] = [split.images, split.labels.__getitem__, np.asarray]
        readers += [] if split.weights is None else [split.weights.__getitem__]
        return Batch(*(mesh.spread_rows(rows, reader) for reader in readers))

    with ThreadPoolExecutor(2) as readers:
        ahead: collections.deque[Future[Batch]] = collections.deque()
        for rows in indices:
            ahead.append(readers.submit(read, rows))
            if len(ahead) > _BATCHES_AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
