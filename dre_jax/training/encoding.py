"""A run's splits as its members read them: a shared trunk runs over each image once."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data import cache as row_cache
from dre_jax.data.cache import RowCache
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.data.storage import data_dir, writable
from dre_jax.models.network import Network


def trunk_cache(network: Network, config: DataConfig) -> RowCache | None:
    if network.trunk is None or network.trunk.identity is None:
        return None
    folder, budget = writable(data_dir(config.dir)) / "trunk_outputs", config.cache_gigabytes * 1e9
    return RowCache(folder, network.trunk.identity, network.input_shape, budget)


def encoded(data: TrainingData, network: Network, config: DataConfig) -> TrainingData:
    if network.trunk is None:
        return data
    splits = {name: split for name in ("train", "val", "test") if (split := getattr(data, name))}
    if (cache := trunk_cache(network, config)) is None:
        changed: dict[str, Any] = {
            name: split.with_blocks(trunk_outputs(network, [split], np.float32))
            for name, split in splits.items()
        }
        return replace(data, **changed)
    starts = np.cumsum([0, *map(len, splits.values())])

    def compute(places: np.ndarray) -> Iterator[np.ndarray]:
        known = starts[-1] - len(places)
        terminal.say(
            f"Running the trunk over {len(places):,} images"
            + (f"; {known:,} more need no new pass" if known else "")
        )
        missing = (
            split.take(places[(start <= places) & (places < end)] - start)
            for split, start, end in zip(splits.values(), starts, starts[1:], strict=False)
        )
        return trunk_outputs(network, list(missing), row_cache.DTYPE)

    store, rows = cache.rows(np.concatenate([each.digests() for each in splits.values()]), compute)
    parts = zip(splits.items(), np.split(rows, starts[1:-1]), strict=True)
    return replace(data, **{n: replace(split, store=store, rows=own) for (n, split), own in parts})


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
