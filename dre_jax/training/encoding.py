"""A run's splits as its members read them: a shared trunk runs over each image once."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.cache import Cache
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.data.storage import data_dir, writable
from dre_jax.errors import UserError, byte_size
from dre_jax.models.network import Network


def trunk_cache(network: Network, config: DataConfig, count: int) -> Cache | None:
    """For so many images. All networks share one folder, and so the budget."""
    if network.trunk is None or network.trunk.identity is None:
        return None
    folder, row = (
        writable(data_dir(config.dir)) / "trunk_outputs",
        (np.float16, network.input_shape),
    )
    cache = Cache(folder, network.trunk.identity, np.dtype(row), config.cache_gigabytes * 1e9)
    if (size := count * cache.record.itemsize) > cache.budget:
        raise UserError(
            f"The trunk's outputs for {count:,} images take {byte_size(size)} on disk, and "
            f"data.cache_gigabytes is {config.cache_gigabytes:g}. Raise that, or lower "
            "data.image_size, or set model.depth=0, which needs a hundredth."
        )
    return cache


def encoded(data: TrainingData, network: Network, config: DataConfig) -> TrainingData:
    if network.trunk is None:
        return data
    splits, count = data.splits(), len(data.examples)
    if (cache := trunk_cache(network, config, count)) is None:
        return data.changed(
            lambda _, s: s and s.with_blocks(trunk_outputs(network, [s], np.float32))
        )

    def compute(places: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        known, is_missing = count - len(places), data.by_split(np.isin(np.arange(count), places))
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
    done = 0
    with terminal.progress("Trunk", sum(map(len, splits))) as advance:
        for (outputs, count), _ in itertools.pairwise(queued):
            yield np.asarray(outputs)[:count]
            advance(done := done + count)
