"""Labelled images in memory or in a mapped file."""

import functools
import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dre_jax.files import errors_naming

_BLOCK_BYTES = 1 << 24
# Which example it is. Numbers are shared by all the splits of a data set.
TAG = np.dtype(
    [
        ("input", object),  # Its path, or its place in an array.
        ("subject", object),  # The group that the user named, such as a patient, or None.
        ("digest", "<u8"),  # Equal for exact copies.
        ("picture", np.int64),  # Equal for near-copies too.
        ("group", np.int64),  # Equal for all that a chain of pictures and subjects joins.
    ]
)


def new_tags(inputs: Sequence[str], subjects: Sequence[object] | None = None) -> np.ndarray:
    """Their numbers stay 0 until `groups.grouped` has looked for copies."""
    tags = np.zeros(len(inputs), TAG)
    tags["input"], tags["subject"] = inputs, subjects
    return tags


def array_tags(name: str, count: int, subjects: Sequence[object] | None = None) -> np.ndarray:
    return new_tags([f"{name}[{row}]" for row in range(count)], subjects)


@dataclass(frozen=True)
class Split:
    """Examples as rows of a pixel store, so that taking a subset copies no image."""

    # uint8 (any, H, W, C), or what a shared trunk made of the images. While it is being read, the
    # images as they were given.
    store: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None = None  # How much each example counts in the loss.
    tags: np.ndarray | None = None  # A TAG for each.

    @classmethod
    def of(cls, images: np.ndarray, labels: np.ndarray) -> "Split":
        return cls(images, np.arange(len(images)), np.asarray(labels, np.int32))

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
        weights, tags = (None if own is None else own[index] for own in (self.weights, self.tags))
        return Split(self.store, self.rows[index], self.labels[index], weights, tags)

    @property
    def inputs(self) -> np.ndarray:
        return (array_tags("", len(self)) if self.tags is None else self.tags)["input"]

    @property
    def is_grouped(self) -> bool:
        return self.tags is not None and bool(self.tags["group"].all())

    def numbers(self, kind: str) -> np.ndarray:
        """Each example's digest, picture or group. Before a search for copies, all differ."""
        return (
            self.tags[kind] if self.tags is not None and self.is_grouped else np.arange(len(self))
        )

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
        if self.is_grouped:
            return self.numbers("digest")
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

    @classmethod
    def of(cls, class_names: tuple[str, ...], splits: Mapping[str, Split | None]) -> "Dataset":
        return cls(class_names, splits.get("train"), splits.get("val"), splits.get("test"))

    def splits(self) -> dict[str, Split]:
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: split for name, split in named.items() if split is not None}


@dataclass(frozen=True)
class TrainingData:
    """The splits of one run."""

    class_names: tuple[str, ...]
    train: Split
    val: Split | None
    test: Split
    # In place of a validation split: the slot of the member that leaves out each training example.
    # Where it is no member's, all learn the example.
    folds: np.ndarray | None = None
    near_copies: np.ndarray | None = None  # Pairs of digests, if they were looked for.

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
    def calibration_examples(self) -> int:
        return len(self.val or ()) if self.folds is None else int(np.sum(self.folds >= 0))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of every pixel, label, weight and class name."""
        digest = hashlib.sha256(ascii(self.class_names).encode())
        for split in (self.train, self.val, self.test):
            digest.update(ascii(split and (len(split), *split.image_shape)).encode())
            if split is not None:
                digest.update(split.labels.astype("<i4").tobytes())
                for block in split.blocks():
                    digest.update(block.tobytes())
        if self.folds is not None and len(set(self.train.numbers("group"))) < len(self.train):
            digest.update(self.folds.astype("<i4").tobytes())
        if self.train.weights is not None:
            digest.update(self.train.weights.astype("<f4").tobytes())
        return digest.hexdigest()
