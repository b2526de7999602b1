"""What an ensemble costs: weights, multiply-adds, file size and latency."""

import dataclasses
import statistics
import time
from typing import Any

import numpy as np

from dre_jax import metrics, xla
from dre_jax.inference.engines import kept_multiply_adds
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.model_file import serialise

_BATCH_SIZES = (1, 32)
_TIMING_SECONDS = 0.2


def sparsity(ensemble: Ensemble) -> dict[str, Any]:
    paths = ensemble.network.multiply_adds
    kept = [{path: np.ravel(m.params[path] != 0) for path in paths} for m in ensemble.members]
    masks = [np.concatenate(list(layers.values())) for layers in kept]
    return {
        "density": sum(map(np.mean, masks)),
        "mask_overlap": metrics.mask_overlap(masks),
        "layers": [
            {
                "name": path.removesuffix("/kernel"),
                "weights": kept[0][path].size,
                "kept": [layers[path].sum() for layers in kept],
                "multiply_adds": multiply_adds,
            }
            for path, multiply_adds in paths.items()
        ],
    }


def cost(ensemble: Ensemble) -> dict[str, Any]:
    """Counts for one dense network, and kept counts summed over members, for one image."""
    network = ensemble.network
    members = ensemble.members
    dense = sum(leaf.size for leaf in network.shapes.params.values())
    dropped = sum(np.sum(m.params[path] == 0) for m in members for path in network.multiply_adds)
    by_engine = {ensemble.engine_name: ensemble}
    by_engine.setdefault("xla", dataclasses.replace(ensemble, engine="xla"))

    def counts(dense: int, kept: int, trunk: int) -> dict[str, int]:
        return {"dense": trunk + dense, "kept": trunk + kept, "trunk": trunk}

    return {
        "parameters": counts(dense, len(members) * dense - dropped, network.trunk_parameters),
        "multiply_adds": counts(
            network.views * sum(network.multiply_adds.values()),
            network.views * sum(kept_multiply_adds(network, member) for member in members),
            network.trunk_multiply_adds,
        ),
        "file_bytes": len(serialise(ensemble)),
        "device": xla.device_name(),
        "latency_seconds": {
            name: {size: _latency(each, size) for size in _BATCH_SIZES}
            for name, each in by_engine.items()
        },
    }


def _latency(ensemble: Ensemble, batch_size: int) -> float:
    images = np.zeros((batch_size, *ensemble.network.preprocess.image_shape), np.uint8)
    ensemble.predict_proba(images[: ensemble.network.batch_size])  # Compiles.
    times: list[float] = []
    while sum(times) < _TIMING_SECONDS:
        start = time.perf_counter()
        ensemble.predict_proba(images)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
