"""The table of examples, and their images in memory or in a mapped file."""

import functools
import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dre_jax.data.decoding.images import ImageForm
from dre_jax.data.targets import UNKNOWN, Target, qualified_names, strata
from dre_jax.files import errors_naming

# The numbers are shared by all splits of a data set, and are 0 until `groups.grouped` sets them.
COLUMNS = np.dtype(
    [
        ("input", object),  # Its path, or its place in an array.
        ("subject", object),  # The group that the user named, such as a patient, or None.
        ("slice", object),  # The part of the population, such as a camera or a site, or None.
        ("is_picked", bool),  # Chosen for being hard, or labelled by a guess. It only trains.
        ("digest", "<u8"),  # Its identity, from its pixels. Caches and records of runs go by it.
        ("picture", np.int64),  # Equal for copies and near-copies.
        ("group", np.int64),  # Equal for all that a chain of look-alikes and subjects joins.
    ]
)
_BLOCK_BYTES = 1 << 24


def new_table(inputs: Sequence[str], **named: Sequence[object] | None) -> np.ndarray:
    table = np.zeros(len(inputs), COLUMNS)
    for name, column in ({"input": inputs, "subject": None, "slice": None} | named).items():
        table[name] = column
    return table


def array_table(name: str, count: int, **named: Sequence[object]) -> np.ndarray:
    return new_table([f"{name}[{row}]" for row in range(count)], **named)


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
    # Read either through `label_columns`.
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
    form: ImageForm | None = None  # How its images were read.
    targets: tuple[Target, ...] = ()  # By default the classes are the one target.

    def __post_init__(self) -> None:
        object.__setattr__(self, "targets", self.targets or (Target("", self.class_names),))

    @classmethod
    def labelled(
        cls, splits: Mapping[str, Split], targets: Sequence[Target], table: np.ndarray
    ) -> "Dataset":
        """With the labels (examples, targets) of all splits, one after another."""
        names, classes = strata(targets, table)
        bare = replace(cls.of(names, splits), targets=tuple(targets))
        labels = bare.by_split(classes)
        columns = bare.by_split(table) if len(targets) > 1 else {}
        return bare.changed(
            lambda n, split: replace(split, labels=labels[n], targets=columns.get(n))
        )

    @classmethod
    def of(cls, class_names: tuple[str, ...], splits: Mapping[str, Split | None]) -> "Dataset":
        return cls(class_names, splits.get("train"), splits.get("val"), splits.get("test"))

    @property
    def logit_names(self) -> tuple[str, ...]:
        return qualified_names(self.targets)

    def of_target(self, at: int) -> Self:
        """As data with that target alone, and without the examples for which it is unknown."""
        if len(self.targets) < 2:
            return self

        def alone(_: str, split: Split) -> Split:
            assert split.targets is not None
            labels = split.targets[:, at]
            return replace(split, labels=labels, targets=None).take(labels != UNKNOWN)

        target = self.targets[at]
        return replace(self.changed(alone), class_names=target.class_names, targets=(target,))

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

    @property
    def label_columns(self) -> np.ndarray:
        return np.hstack([split.label_columns for split in self.splits().values()])

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of every image, label, weight, subject and split, and of the targets."""
        parts = [ascii((self.targets, self.examples[["subject", "is_picked"]].tolist())).encode()]
        for name, split in self.splits().items():
            arrays = (split.digests(), split.label_columns.astype("<i4"), split.weights)
            parts += [name.encode(), *(each.tobytes() for each in arrays if each is not None)]
        return hashlib.sha256(b"".join(parts)).hexdigest()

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
        table = None if first.targets is None else self.label_columns.T
        joined = Split(
            first.store,
            np.concatenate([p.rows for p in parts]),
            self.labels,
            self.examples,
            None,
            table,
        )
        # Files are decoded into one store, which may be too large to copy.
        if all(part.store is first.store for part in parts):
            return joined
        return joined.with_store(np.concatenate([part.images() for part in parts]))

    def identified(self) -> Self:
        """With each example's digest in the table."""

        def with_digests(_: str, split: Split) -> Split:
            table = split.examples.copy()
            table["digest"] = split.digests()
            return replace(split, examples=table)

        return self.changed(with_digests)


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
        alone = super().of_target(at)
        known = self.train.targets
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
