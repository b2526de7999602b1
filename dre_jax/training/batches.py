"""From a split to batches on the device: a trunk's one pass, each member's order, weights."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.cache import Cache, data_dir, writable
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.data.targets import UNKNOWN, Target, columns, qualified_names
from dre_jax.errors import UserError, abbreviated, byte_size
from dre_jax.models.network import Network
from dre_jax.training import dispatch
from dre_jax.training.mesh import DeviceMesh
from dre_jax.training.step import Batch

_RESIDENT_SHARE = 0.25
_RESIDENT_BYTES_ON_CPU = 1 << 29
_BATCHES_AHEAD = 4

# Turns a stream of index arrays into a stream of batches of the same leading shape.
Feeder = Callable[[Iterable[np.ndarray]], Iterator[Batch]]


def epoch_order(seed: int, member_id: int, epoch: int, examples: int) -> np.ndarray:
    return np.random.RandomState([seed, member_id, epoch]).permutation(examples).astype(np.int32)


def with_class_weights(
    split: Split, by_class: Sequence[float] | str | None, targets: Sequence[Target]
) -> Split:
    """The split with each example's weight, if any, times the mean of its classes' weights."""
    if by_class is None and split.weights is None:
        return split
    weights = np.ones(len(split)) if split.weights is None else split.weights
    if by_class is not None:
        is_known = split.label_columns != UNKNOWN
        classes = split.label_columns + np.array([[place.start] for place in columns(targets)])
        counts = np.bincount(classes[is_known], minlength=columns(targets)[-1].stop)
        table = 1 / np.maximum(counts, 1) if isinstance(by_class, str) else np.array(by_class)
        if len(table) != len(counts):
            raise UserError(
                f"train.class_weights needs a number, 0 or more, for each of the {len(counts)} "
                f"classes ({abbreviated(qualified_names(targets))}), or the word balanced; got "
                f"{by_class}."
            )
        weights = weights * table[classes].mean(axis=0, where=is_known)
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
    memory = dispatch.memory()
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


def trunk_cache(network: Network, config: DataConfig, count: int) -> Cache | None:
    """For so many images. All networks share one folder, and so the budget."""
    if network.trunk is None or network.trunk.identity is None:
        return None
    folder = writable(data_dir(config.dir)) / "trunk_outputs"
    row = (np.float16, network.input_shape)
    gigabytes = float(os.environ.get("DRE_CACHE_GIGABYTES", 20))
    cache = Cache(folder, network.trunk.identity, np.dtype(row), gigabytes * 1e9)
    size = count * cache.record.itemsize
    if size > cache.budget:
        raise UserError(
            f"The trunk's outputs for {count:,} images take {byte_size(size)} on disk, and "
            f"DRE_CACHE_GIGABYTES is {gigabytes:g}. Raise that, or lower "
            "data.image_size, or set model.depth=0, which needs a hundredth."
        )
    return cache


def encoded(data: TrainingData, network: Network, config: DataConfig) -> TrainingData:
    if network.trunk is None:
        return data
    splits = data.splits()
    count = len(data.examples)
    cache = trunk_cache(network, config, count)
    if cache is None:
        return data.changed(
            lambda _, s: s and s.with_blocks(trunk_outputs(network, [s], np.float32))
        )

    def compute(places: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        known = count - len(places)
        is_missing = data.by_split(np.isin(np.arange(count), places))
        terminal.say(
            f"Running the trunk over {len(places):,} images"
            + (f"; {known:,} more need no new pass" if known else "")
        )
        missing = [split.take(is_missing[name]) for name, split in splits.items()]
        for block in trunk_outputs(network, missing, np.float16):
            done, places = np.split(places, [len(block)])
            yield done, block

    store, rows = cache.rows(np.concatenate([each.digests() for each in splits.values()]), compute)
    parts = data.by_split(rows)
    return data.changed(lambda name, split: replace(split, store=store, rows=parts[name]))


def trunk_outputs(network: Network, splits: Sequence[Split], dtype: Any) -> Iterator[np.ndarray]:
    """In blocks. The device works on each while the host stores the one before."""

    def begun(block: np.ndarray) -> Array:
        outputs = network.encode(block).astype(dtype)
        outputs.copy_to_host_async()
        return outputs

    blocks = (block for split in splits for block in split.blocks(network.batch_size))
    queued = itertools.chain(((begun(block), len(block)) for block in blocks), [(None, 0)])
    made = (np.asarray(outputs)[:count] for (outputs, count), _ in itertools.pairwise(queued))
    return terminal.tracked("Trunk", made, sum(map(len, splits)), len)
