"""Labelled images in memory or in a mapped file."""

import functools
import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dre_jax.data.examples import new_table
from dre_jax.data.targets import UNKNOWN, Spec, qualified_names
from dre_jax.files import errors_naming

_BLOCK_BYTES = 1 << 24


@dataclass(frozen=True)
class Split:
    """Examples as rows of a pixel store, so that taking a subset copies no image."""

    # uint8 (any, H, W, C), or what a shared trunk made of the images. While it is being read, the
    # images as they were given.
    store: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    examples: np.ndarray  # Its rows of the table of examples.
    weights: np.ndarray | None = None  # How much each example counts in the loss.
    # With several targets: their labels, a column each. `labels` then only says how to stratify.
    targets: np.ndarray | None = None

    @classmethod
    def of(cls, images: np.ndarray, labels: np.ndarray) -> "Split":
        labels = np.asarray(labels, np.int32)
        return cls(images, np.arange(len(images)), labels, new_table([""] * len(images)))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.store.shape[1:]

    @property
    def image_bytes(self) -> int:
        return int(np.prod(self.image_shape)) * self.store.itemsize

    def images(self, index: np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.asarray(self.store[self.rows[index]])

    def take(self, index: np.ndarray | slice) -> "Split":
        parts = (self.rows, self.labels, self.examples, self.weights, self.targets)
        return Split(self.store, *(part if part is None else part[index] for part in parts))  # type: ignore[arg-type]

    @property
    def label_columns(self) -> np.ndarray:
        """Shape (targets, examples)."""
        return self.labels[None] if self.targets is None else self.targets.T

    @property
    def groups(self) -> np.ndarray | None:
        """None if nobody has looked for copies, as in a public set."""
        return self.examples["group"] if self.examples["group"].all() else None

    @property
    def slices(self) -> np.ndarray | None:
        return self.examples["slice"].astype(str) if all(self.examples["slice"]) else None

    def with_store(self, store: np.ndarray) -> "Split":
        """The same examples, from a store that has a row for each, in their order."""
        return replace(self, store=store, rows=np.arange(len(self)))

    def changed(self, change: Callable[[np.ndarray], np.ndarray], size: int) -> "Split":
        """With ``size`` images at a time changed, in a temporary file."""
        return self.with_blocks(map(change, self.blocks(size)))

    def with_blocks(self, blocks: Iterable[np.ndarray]) -> "Split":
        """With these in place of its images, in a temporary file."""
        with errors_naming(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
            for made in blocks:
                file.write(made.tobytes())
            file.flush()
            return self.with_store(np.memmap(file, made.dtype, "r").reshape(-1, *made.shape[1:]))

    def digests(self) -> np.ndarray:
        """A 64-bit number for each image's pixels."""
        if self.examples["digest"].all():
            return self.examples["digest"]
        images = (image.tobytes() for block in self.blocks() for image in block)
        return np.frombuffer(b"".join(hashlib.sha256(i).digest()[:8] for i in images), "<u8")

    def blocks(self, size: int | None = None) -> Iterator[np.ndarray]:
        """All images in order, ``size`` or a few megabytes at a time."""
        size = size or max(1, _BLOCK_BYTES // self.image_bytes)
        for start in range(0, len(self), size):
            yield self.images(slice(start, start + size))


@dataclass(frozen=True)
class Dataset:
    """What a source holds. Splits that it lacks are None."""

    class_names: tuple[str, ...]
    train: Split | None = None
    val: Split | None = None
    test: Split | None = None
    pixel_range: tuple[float, ...] | None = None  # That images of over 8 bits were read with.
    targets: tuple[Spec, ...] = ()  # Unless there is just one plain class.

    @classmethod
    def of(cls, class_names: tuple[str, ...], splits: Mapping[str, Split | None]) -> "Dataset":
        return cls(class_names, splits.get("train"), splits.get("val"), splits.get("test"))

    @property
    def specs(self) -> tuple[Spec, ...]:
        return self.targets or (Spec("", self.class_names),)

    @property
    def logit_names(self) -> tuple[str, ...]:
        return qualified_names(self.targets) if len(self.targets) > 1 else self.class_names

    def of_target(self, at: int) -> Self:
        """As data with that target alone, and without the examples for which it is unknown."""
        if len(self.targets) < 2:
            return self

        def alone(_: str, split: Split) -> Split:
            assert split.targets is not None
            labels = split.targets[:, at]
            return replace(split, labels=labels, targets=None).take(labels != UNKNOWN)

        spec = self.targets[at]
        return replace(self.changed(alone), class_names=spec.class_names, targets=(spec,))

    def splits(self) -> dict[str, Split]:
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: split for name, split in named.items() if split is not None}

    @functools.cached_property
    def examples(self) -> np.ndarray:
        """The table of examples: all splits' rows, one split after another."""
        return np.concatenate([split.examples for split in self.splits().values()])

    @functools.cached_property
    def labels(self) -> np.ndarray:
        return np.concatenate([split.labels for split in self.splits().values()])

    @functools.cached_property
    def split_names(self) -> np.ndarray:
        return np.repeat(list(self.splits()), [len(split) for split in self.splits().values()])

    def by_split(self, column: np.ndarray) -> dict[str, np.ndarray]:
        """Of an array with a value for each row of the table."""
        return {name: column[self.split_names == name] for name in self.splits()}

    def changed(self, change: Callable[[str, Split], Split | None]) -> Self:
        splits: dict[str, Any] = {n: change(n, split) for n, split in self.splits().items()}
        return replace(self, **splits)

    def images(self, rows: Sequence[int] | np.ndarray) -> Iterator[np.ndarray]:
        """The image of each of these rows of the table."""
        splits = self.splits()
        starts = dict(zip(splits, np.cumsum([0, *map(len, splits.values())]), strict=False))
        for row, name in zip(rows, self.split_names[np.array(rows, int)], strict=True):
            yield splits[name].images(np.array([row - starts[name]]))[0]

    @property
    def whole(self) -> Split:
        """All splits as one."""
        first, *_ = parts = list(self.splits().values())
        # Files are decoded into one store, which may be too large to copy.
        if all(part.store is first.store for part in parts):
            store, rows = first.store, np.concatenate([part.rows for part in parts])
        else:
            store, rows = np.concatenate([p.images() for p in parts]), np.arange(len(self.labels))
        tables = [part.targets for part in parts if part.targets is not None]
        return Split(
            store, rows, self.labels, self.examples, None, np.vstack(tables) if tables else None
        )


@dataclass(frozen=True, kw_only=True)
class TrainingData(Dataset):
    """The splits of one run."""

    train: Split
    test: Split
    # In place of a validation split: the slot of the member that leaves out each training example.
    # Where it is no member's, all learn the example.
    folds: np.ndarray | None = None
    is_split_at_random: bool = False  # Whether the test examples are drawn like the others.

    def of_target(self, at: int) -> Self:
        alone, known = super().of_target(at), self.train.targets
        if known is None or self.folds is None:
            return alone
        return replace(alone, folds=self.folds[known[:, at] != UNKNOWN])

    def rows_of(self, slot: int) -> np.ndarray:
        """The training examples that a member learns."""
        rows = np.arange(len(self.train), dtype=np.int32)
        return rows if self.folds is None else rows[self.folds != slot]

    @property
    def member_examples(self) -> int:
        """The fewest that any member learns."""
        held = [0] if self.folds is None else np.bincount(self.folds[self.folds >= 0])
        return len(self.train) - int(max(held))

    @property
    def calibration_rows(self) -> np.ndarray:
        """In the table of examples."""
        return np.flatnonzero(self.split_names == "val" if self.folds is None else self.folds >= 0)

    @property
    def calibration_split(self) -> Split:
        return self.val or self.train.take(self.calibration_rows)

    @property
    def tested_rows(self) -> np.ndarray:
        """Without test examples, those that calibrate also give the metrics."""
        return np.flatnonzero(self.split_names == "test") if self.test else self.calibration_rows

    @property
    def calibration_examples(self) -> int:
        return len(self.calibration_rows)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of every pixel, label, weight and class name."""
        digest = hashlib.sha256(ascii(self.class_names).encode())
        for split in (self.train, self.val, self.test):
            shape = None if split is None else (len(split), *split.image_shape)
            digest.update(ascii(shape).encode())
            if split is not None:
                digest.update(split.labels.astype("<i4").tobytes())
                for block in split.blocks():
                    digest.update(block.tobytes())
        for table in (split.targets for split in self.splits().values()):
            if table is not None:
                digest.update(ascii(self.targets).encode() + table.astype("<i4").tobytes())
        groups = self.train.groups
        if self.folds is not None and groups is not None and len(set(groups)) < len(groups):
            digest.update(self.folds.astype("<i4").tobytes())
        if self.train.weights is not None:
            digest.update(self.train.weights.astype("<f4").tobytes())
        return digest.hexdigest()
