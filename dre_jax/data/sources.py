"""The table of named data sets, and reading any source into one shape."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dre_jax.config.schema import DataConfig
from dre_jax.data import cifar, imagenet_subsets, mnist, svhn, tfds
from dre_jax.data.arrays import read_arrays
from dre_jax.data.csv_files import list_csv
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.digits import read_digits
from dre_jax.data.download import Remote, find
from dre_jax.data.folders import list_folder
from dre_jax.data.images import conform_batch
from dre_jax.data.listing import decode_files
from dre_jax.data.request import Request
from dre_jax.data.retinopathy import read_retinopathy
from dre_jax.errors import UserError
from dre_jax.files import open_npz

_CSV_SUFFIXES = (".csv", ".tsv", ".txt")


class Source(NamedTuple):
    read: Callable[[Request], Dataset]
    # If none of these is under data.dir, a prepared TFDS copy saves the download.
    places: Sequence[str] = ()
    tfds_names: Sequence[str] = ()
    image_size: int | None = None  # The default of data.image_size.


def _archives(versions: Mapping[str, Remote]) -> list[str]:
    return [*versions, *(remote.name for remote in versions.values())]


def _cifar(layout: cifar.Layout, name: str) -> Source:
    return Source(lambda r: cifar.read_cifar(layout, r.root), _archives(layout.versions), [name])


def _mnist(layout: mnist.Layout, name: str) -> Source:
    return Source(lambda r: mnist.read_mnist(layout, r.root), mnist.places(layout), [name])


def _fast_ai(versions: dict[str, Remote], name: str) -> Source:
    tfds_names = [f"{name}/{config}-v2" for config in ("320px", "full-size", "160px")]
    read = partial(imagenet_subsets.read_fast_ai, versions)
    return Source(read, _archives(versions), tfds_names, imagenet_subsets.FAST_AI_SIDE)


SOURCES: Mapping[str, Source] = {
    "digits": Source(lambda request: read_digits()),
    "cifar10": _cifar(cifar.CIFAR10, "cifar10"),
    "cifar100": _cifar(cifar.CIFAR100, "cifar100"),
    "mnist": _mnist(mnist.MNIST, "mnist"),
    "fashion_mnist": _mnist(mnist.FASHION_MNIST, "fashion_mnist"),
    "svhn": Source(svhn.read_svhn, svhn.places(), ["svhn_cropped"]),
    "tiny_imagenet": Source(imagenet_subsets.read_tiny_imagenet),
    "imagenette": _fast_ai(imagenet_subsets.IMAGENETTE, "imagenette"),
    "imagewoof": _fast_ai(imagenet_subsets.IMAGEWOOF, "imagewoof"),
    "retinopathy": Source(partial(read_retinopathy, False)),
    "retinopathy_binary": Source(partial(read_retinopathy, True)),
}


# Image shape, classes, and training, validation and test examples.
_SIZES: Mapping[str, tuple[tuple[int, ...], int, tuple[int, int, int]]] = {
    "digits": ((8, 8, 1), 10, (1_797, 0, 0)),
    "cifar10": ((32, 32, 3), 10, (50_000, 0, 10_000)),
    "cifar100": ((32, 32, 3), 100, (50_000, 0, 10_000)),
    "mnist": ((28, 28, 1), 10, (60_000, 0, 10_000)),
    "fashion_mnist": ((28, 28, 1), 10, (60_000, 0, 10_000)),
    "svhn": ((32, 32, 3), 10, (73_257, 0, 26_032)),
    "tiny_imagenet": ((64, 64, 3), 200, (100_000, 0, 10_000)),
    "imagenette": ((160, 160, 3), 10, (9_469, 0, 3_925)),
    "imagewoof": ((160, 160, 3), 10, (9_025, 0, 3_929)),
    "retinopathy": ((512, 512, 3), 5, (24_588, 3_512, 7_026)),
    "retinopathy_binary": ((512, 512, 3), 2, (24_588, 3_512, 7_026)),
}


def stand_in(config: DataConfig) -> Dataset:
    """Blank images, as many and as large as a named set's, for planning without its files."""
    own_shape, classes, sizes = _SIZES[config.name]
    shape = _with_default_size(config.name, Request(config)).shape(lambda: [own_shape])
    splits = (
        Split.of(np.broadcast_to(np.uint8(0), (size, *shape)), np.arange(size) % classes) or None
        for size in sizes
    )
    return Dataset(tuple(map(str, range(classes))), *splits)


def _with_default_size(name: str, request: Request) -> Request:
    size = request.config.image_size or (SOURCES[name].image_size if name in SOURCES else None)
    return dataclasses.replace(request, config=dataclasses.replace(request.config, image_size=size))


def is_named(name: str) -> bool:
    return name in SOURCES or name.startswith(tfds.PREFIX)


def read_dataset(source: Any, request: Request) -> Dataset:
    """``source`` is a set's name, a path, a dictionary of arrays or a pair of them."""
    if isinstance(source, Dataset):
        dataset = source
    elif isinstance(source, str) and is_named(source):
        request = _with_default_size(source, request)
        dataset = _read_named(source, request)
    else:
        # Sorted by content, a run depends neither on the files' names nor on their format.
        return _each_split(_conformed(_read_own(source, request), request), _in_canonical_order)
    return _conformed(dataset, request)


def _read_named(name: str, request: Request) -> Dataset:
    if name.startswith(tfds.PREFIX):
        return tfds.read_tfds(name.removeprefix(tfds.PREFIX), request)
    source = SOURCES[name]
    if source.tfds_names and not find(request.root, source.places):
        for tfds_name in source.tfds_names:
            if folder := tfds.prepared_folder(request.root, tfds_name):
                dataset = tfds.read_prepared(folder, request)
                # As with the set's own files, a lone validation split is the test split.
                return dataclasses.replace(dataset, val=None, test=dataset.test or dataset.val)
    return source.read(request)


def _read_own(source: Any, request: Request) -> Dataset:
    if isinstance(source, Mapping):
        return read_arrays(source)
    if isinstance(source, tuple | list) and len(source) == 2:
        return read_arrays({"x_train": source[0], "y_train": source[1]})
    if not isinstance(source, str):
        raise UserError(
            "data must be a name, a path, a pair (images, labels) or a dictionary with x_train and "
            f"y_train; got {type(source).__name__}."
        )
    path = Path(source)
    if path.is_dir():
        return decode_files(path, list_folder(path), request)
    if path.suffix.lower() in _CSV_SUFFIXES:
        return decode_files(path, list_csv(path), request)
    if path.suffix.lower() != ".npz":
        raise UserError(
            f"{path} is not a folder, a CSV or an .npz file. Unpack an archive first, and save a "
            "spreadsheet as CSV."
        )
    with open_npz(path) as arrays:
        return read_arrays(arrays)


def _conformed(dataset: Dataset, request: Request) -> Dataset:
    """The wanted splits and classes, at the wanted shape."""
    splits = dataset.splits()
    splits = {name: splits[name] for name in request.wanted(splits)}
    classes = request.config.classes or len(dataset.class_names)
    if classes > len(dataset.class_names):
        raise UserError(f"data.classes is {classes}, but the data has {len(dataset.class_names)}.")
    first = next(iter(splits.values()))
    shape = request.shape(lambda: [first.image_shape])

    def conform(split: Split) -> Split:
        split = split.take(split.labels < classes)
        if split.image_shape == shape or len(split) == 0:
            return split
        images = np.concatenate([conform_batch(block, shape) for block in split.blocks()])
        return Split.of(images, split.labels)

    conformed = _each_split(Dataset(dataset.class_names[:classes], **splits), conform)
    if not conformed.splits():
        raise UserError(f"The data has no images of its first {classes} classes.")
    return conformed


def _in_canonical_order(split: Split) -> Split:
    checksums = [zlib.crc32(image.tobytes()) for block in split.blocks() for image in block]
    return split.take(np.lexsort((np.array(checksums), split.labels)))


def _each_split(dataset: Dataset, change: Callable[[Split], Split]) -> Dataset:
    changed = {name: change(split) or None for name, split in dataset.splits().items()}
    return dataclasses.replace(dataset, **changed)  # type: ignore[arg-type]
