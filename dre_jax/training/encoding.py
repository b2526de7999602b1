"""A run's splits as its members read them: a shared trunk runs over each image once."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.data.row_cache import RowCache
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
        changed: dict[str, Any] = {n: _for_this_run(split, network) for n, split in splits.items()}
        return replace(data, **changed)
    starts = np.cumsum([0, *map(len, splits.values())])

    def compute(places: np.ndarray) -> Iterator[np.ndarray]:
        known = starts[-1] - len(places)
        terminal.say(
            f"Running the trunk over {len(places):,} images"
            + (f"; {known:,} more need no new pass" if known else "")
        )
        done = 0
        with terminal.progress("Trunk", len(places)) as advance:
            for split, start, end in zip(splits.values(), starts, starts[1:], strict=False):
                missing = split.take(places[(start <= places) & (places < end)] - start)
                for block in missing.blocks(network.batch_size):
                    yield _outputs(network, block)
                    advance(done := done + len(block))

    store, rows = cache.rows(np.concatenate([each.digests() for each in splits.values()]), compute)
    parts = zip(splits.items(), np.split(rows, starts[1:-1]), strict=True)
    return replace(data, **{n: replace(split, store=store, rows=own) for (n, split), own in parts})


def _for_this_run(split: Split, network: Network) -> Split:
    done = 0
    with terminal.progress("Trunk", len(split)) as advance:

        def change(block: np.ndarray) -> np.ndarray:
            nonlocal done
            advance(done := done + len(block))
            return _outputs(network, block)

        return split.changed(change, network.batch_size)


def _outputs(network: Network, block: np.ndarray) -> np.ndarray:
    return np.asarray(network.encode(block))[: len(block)]
