"""learnt.npz, a run's manifest: each example's identity, split, fold, role and labels.

It is written when the run is planned. Later commands read it, and find the images by content.
"""

import collections
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax.data.dataset import Dataset, Split, TrainingData
from dre_jax.data.splitting.groups import History, sketched, with_copies
from dre_jax.data.targets import Target
from dre_jax.files import check_version, open_npz, to_json

_FORMAT_VERSION = 3
# The array of each split's digests. Its other columns have that name in front.
_ARRAYS = {"train": "own", "val": "calibrated", "test": "tested"}
_COLUMNS = ("picture", "group", "is_picked")
_NONE = np.empty(0, "<u8")


@dataclass(frozen=True)
class Manifest:
    arrays: Mapping[str, Any]

    @classmethod
    def of(cls, data: TrainingData, history: History) -> "Manifest":
        seen = [split for split in (data.train, data.val) if split and split.groups is not None]
        sketches = np.concatenate([history.sketches, *map(sketched, seen)])
        arrays = {
            "format_version": _FORMAT_VERSION,
            "targets": to_json([target.description for target in data.targets]),
            "class_names": data.class_names,
            "is_split_at_random": data.is_split_at_random,
            "own_folds": np.full(len(data.train), -1) if data.folds is None else data.folds,
            "own_weights": data.train.weights,
            "inherited": history.learnt,
            "sketches": sketches[np.unique(sketches["digest"], return_index=True)[1]],
        }
        for name, split in data.splits().items():
            columns: dict[str, Any] = {column: split.examples[column] for column in _COLUMNS}
            columns |= {"labels": split.labels, "targets": split.targets}
            arrays[_ARRAYS[name]] = split.digests()
            arrays |= {f"{_ARRAYS[name]}_{column}": array for column, array in columns.items()}
        return cls({name: array for name, array in arrays.items() if array is not None})

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        """Empty if there is no such file."""
        if not path.exists():
            return cls({})
        with open_npz(path) as arrays:
            check_version(path, int(arrays["format_version"]), _FORMAT_VERSION)
            return cls(dict(arrays))

    @property
    def lists_splits(self) -> bool:
        return "tested" in self.arrays

    def digests(self, *names: str) -> np.ndarray:
        return np.concatenate([self.arrays.get(name, _NONE) for name in names])

    @property
    def history(self) -> History:
        """For a run that starts from this one's members."""
        folds = zip(
            self.digests("own").tolist(), self.arrays.get("own_folds", _NONE).tolist(), strict=False
        )
        return History(
            self.digests("own", "inherited"),
            self.arrays.get("sketches", History().sketches),
            dict(folds),
        )

    def has_seen(self, split: Split) -> np.ndarray:
        """Which images trained or calibrated the run, or are copies of one that did."""
        seen = self.digests("own", "inherited", "calibrated")
        return np.isin(split.digests(), with_copies(seen, self.history.sketches, split))

    def splits(self, dataset: Dataset) -> TrainingData:
        """From a source's images, without the examples that it no longer has."""
        whole = dataset.whole
        rows = collections.defaultdict(list)
        for row, digest in enumerate(whole.digests().tolist()):
            rows[digest].append(row)

        def place(digest: int, label: int) -> int:
            copies = rows[digest]
            copies.sort(key=lambda row: whole.labels[row] != label)
            return copies.pop(0) if copies else -1

        def split(name: str) -> tuple[Split, np.ndarray]:
            labels = self.arrays[f"{name}_labels"]
            places = np.array([*map(place, self.arrays[name].tolist(), labels)], int)
            found = whole.take(places)
            for column in _COLUMNS:
                found.examples[column] = self.arrays[f"{name}_{column}"]
            stored: Any = {
                each: self.arrays.get(f"{name}_{each}") for each in ("weights", "targets")
            }
            return replace(found, labels=labels, **stored).take(places >= 0), places >= 0

        found = {name: split(array) for name, array in _ARRAYS.items() if array in self.arrays}
        folds = self.arrays["own_folds"][found["train"][1]]
        targets = json.loads(str(self.arrays["targets"]))
        return TrainingData(
            tuple(map(str, self.arrays["class_names"])),
            form=dataset.form,
            targets=tuple(Target(t["name"], tuple(t["class_names"]), t["kind"]) for t in targets),
            folds=folds if np.any(folds >= 0) else None,
            is_split_at_random=bool(self.arrays["is_split_at_random"]),
            **{name: split for name, (split, _) in found.items()},
        )
