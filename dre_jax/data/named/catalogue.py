"""The table of named data sets."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dre_jax.config.schema import DataConfig
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.named import arrays, photos, tfds
from dre_jax.data.named.arrays import read_digits
from dre_jax.data.named.download import Remote, find
from dre_jax.data.named.photos import read_retinopathy


class Source(NamedTuple):
    read: Callable[[ReadOptions], Dataset]
    # If none of these is under data.dir, a prepared TFDS copy saves the download.
    places: Sequence[str] = ()
    tfds_names: Sequence[str] = ()
    image_size: int | None = None  # The default of data.image_size.


def _archives(versions: Mapping[str, Remote]) -> list[str]:
    return [*versions, *(remote.name for remote in versions.values())]


def _cifar(files: arrays.CifarFiles, name: str) -> Source:
    return Source(lambda r: arrays.read_cifar(files, r.root), _archives(files.versions), [name])


def _mnist(files: arrays.MnistFiles, name: str) -> Source:
    return Source(lambda r: arrays.read_mnist(files, r.root), arrays.mnist_places(files), [name])


def _fast_ai(versions: dict[str, Remote], name: str) -> Source:
    tfds_names = [f"{name}/{config}-v2" for config in ("320px", "full-size", "160px")]
    read = partial(photos.read_fast_ai, versions)
    return Source(read, _archives(versions), tfds_names, photos.FAST_AI_SIDE)


SOURCES: Mapping[str, Source] = {
    "digits": Source(lambda reading: read_digits()),
    "cifar10": _cifar(arrays.CIFAR10, "cifar10"),
    "cifar100": _cifar(arrays.CIFAR100, "cifar100"),
    "mnist": _mnist(arrays.MNIST, "mnist"),
    "fashion_mnist": _mnist(arrays.FASHION_MNIST, "fashion_mnist"),
    "svhn": Source(arrays.read_svhn, arrays.svhn_places(), ["svhn_cropped"]),
    "tiny_imagenet": Source(photos.read_tiny_imagenet),
    "imagenette": _fast_ai(photos.IMAGENETTE, "imagenette"),
    "imagewoof": _fast_ai(photos.IMAGEWOOF, "imagewoof"),
    "retinopathy": Source(partial(read_retinopathy, None)),
    "retinopathy_binary": Source(partial(read_retinopathy, 1)),
    "retinopathy_referable": Source(partial(read_retinopathy, 2, is_balanced=True)),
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
    "retinopathy_referable": ((512, 512, 3), 2, (9_600, 1_370, 2_750)),
}


def own_shape(name: str) -> tuple[int, ...]:
    return _SIZES[name][0]


def stand_in(config: DataConfig) -> Dataset:
    """Blank images, as many and as large as a named set's, for planning without its files."""
    _, classes, sizes = _SIZES[config.name]
    shape = with_default_size(config.name, ReadOptions(config)).shape(
        lambda: [own_shape(config.name)]
    )
    train, val, test = (
        Split.of(np.broadcast_to(np.uint8(0), (size, *shape)), np.arange(size) % classes) or None
        for size in sizes
    )
    return Dataset(tuple(map(str, range(classes))), train, val, test)


def with_default_size(name: str, reading: ReadOptions) -> ReadOptions:
    size = reading.config.image_size or (SOURCES[name].image_size if name in SOURCES else None)
    return dataclasses.replace(reading, config=dataclasses.replace(reading.config, image_size=size))


def is_named(name: str) -> bool:
    return name in SOURCES or name.startswith(tfds.PREFIX)


def read_named(name: str, reading: ReadOptions) -> Dataset:
    if name.startswith(tfds.PREFIX):
        return tfds.read_tfds(name.removeprefix(tfds.PREFIX), reading)
    source = SOURCES[name]
    if source.tfds_names and not find(reading.root, source.places):
        for tfds_name in source.tfds_names:
            folder = tfds.prepared_folder(reading.root, tfds_name)
            if folder:
                dataset = tfds.read_prepared(folder, reading)
                # As with the set's own files, a lone validation split is the test split.
                return dataclasses.replace(dataset, val=None, test=dataset.test or dataset.val)
    return source.read(reading)
