"""learnt.npz: which images a run has seen, and what its splits rest on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from dre_jax.data.dataset import TrainingData
from dre_jax.data.splitting.learnt import Past, sketched
from dre_jax.files import check_version, open_npz, write_npz

_FORMAT_VERSION = 2  # It adds the sketches, and says which look-alikes are copies.


class LearntFile(NamedTuple):
    """The first release wrote none, and then every reader gives None."""

    path: Path

    def read(self, *names: str) -> np.ndarray | None:
        """Those of the arrays that the file has, joined."""
        if not self.path.exists():
            return None
        with open_npz(self.path) as arrays:
            check_version(self.path, int(arrays["format_version"]), _FORMAT_VERSION)
            present = [arrays[name] for name in names if name in arrays]
        return np.concatenate(present) if present else None

    def read_trained(self) -> np.ndarray | None:
        """Digests of every image that the members have trained on, here or in an earlier run."""
        return self.read("own", "inherited")

    def read_seen(self) -> np.ndarray | None:
        return self.read("own", "inherited", "calibrated")

    def read_past(self) -> Past:
        inherited = self.read("inherited")
        is_warm = inherited is not None and len(inherited)
        return Past(
            inherited if is_warm else None,
            look_alikes=self.read("near_copies"),
            folds=self.read_folds(),
        )

    def read_folds(self) -> dict[int, int]:
        own, folds = self.read("own"), self.read("own_folds")
        return (
            {}
            if own is None or folds is None
            else dict(zip(own.tolist(), folds.tolist(), strict=True))
        )

    def write(self, data: TrainingData, past: Past) -> None:
        none = (trained := data.train.digests())[:0]
        sketches = np.concatenate([past.sketches, sketches_of(data)])
        arrays = {
            "own": trained,
            "own_folds": np.full(len(trained), -1) if data.folds is None else data.folds,
            "inherited": none if past.learnt is None else np.unique(past.learnt),
            "calibrated": none if data.val is None else data.val.digests(),
            "sketches": sketches[np.unique(sketches["digest"], return_index=True)[1]],
        } | ({} if past.look_alikes is None else {"near_copies": past.look_alikes})
        write_npz(self.path, {"format_version": _FORMAT_VERSION, **arrays})


def sketches_of(data: TrainingData) -> np.ndarray:
    """Of the images that train or calibrate, unless they are a public set's."""
    seen = [split for split in (data.train, data.val) if split and split.groups is not None]
    return np.concatenate([Past().sketches, *map(sketched, seen)])
