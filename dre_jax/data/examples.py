"""All the splits of a data set as one list of examples."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dre_jax.data.dataset import Split, array_tags
from dre_jax.data.decoding.images import Form, conform_batch

_SHOWN_SIDE = 160


@dataclass(frozen=True)
class Examples:
    class_names: Sequence[str]
    splits: Mapping[str, Split]

    @functools.cached_property
    def listed(self) -> Split:
        """The labels and tags, without the pixels."""
        labels = np.concatenate([split.labels for split in self.splits.values()])
        tags = [array_tags(n, len(s)) if s.tags is None else s.tags for n, s in self.splits.items()]
        return Split(labels, np.arange(len(labels)), labels, tags=np.concatenate(tags))

    @functools.cached_property
    def split_names(self) -> np.ndarray:
        return np.repeat(list(self.splits), [len(split) for split in self.splits.values()])

    def rows_of(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.split_names == split)

    def short_name(self, row: int) -> str:
        """Below the folder that all examples share."""
        return str(self.listed.inputs[row])[len(self._root) :]

    def image(self, row: int) -> np.ndarray:
        name = str(self.split_names[row])
        return self.splits[name].images(np.array([row - self._starts[name]]))[0]

    def thumbnails(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        *sides, channels = next(iter(self.splits.values())).image_shape
        scale = min(1, _SHOWN_SIDE / max(sides))
        shape = (*(max(1, round(side * scale)) for side in sides), channels)
        images = np.array([self.image(row) for row in rows], np.uint8)
        return conform_batch(images.reshape(-1, *sides, channels), Form(shape))

    @functools.cached_property
    def _starts(self) -> dict[str, int]:
        return {name: self.rows_of(name)[0] for name in self.splits}

    @functools.cached_property
    def _root(self) -> str:
        start = os.path.commonprefix(self.listed.inputs.tolist())  # noqa: RUF071 (not all are paths)
        return start[: start.rfind(os.sep) + 1]
