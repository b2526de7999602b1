"""What to predict on: images in any form, folders, tables and .npy files, a batch at a time."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax.data.decoding import given
from dre_jax.data.decoding.files import report_unreadable
from dre_jax.data.decoding.images import AnyImage, Form, conform_batch, read_image, try_each
from dre_jax.data.listing.csv_files import listed_images
from dre_jax.data.listing.folders import image_files
from dre_jax.data.listing.layout import is_listable
from dre_jax.errors import UserError

# The inputs' names, and their uint8 pixels at the model's shape.
NamedBatch = tuple[list[str], np.ndarray]


def named_batches(
    inputs: Any, form: Form, size: int, skip_unreadable: bool = False
) -> Iterator[NamedBatch]:
    """Batches of at most ``size``. Missing paths are refused before the first is read."""
    if (items := given.separate(inputs)) is None:
        return _array_batches(given.as_one_or_batch(inputs, "images", form), "", form, size)
    streams = []
    for is_file_of_many, group in itertools.groupby(enumerate(items), lambda at: _is_npy(at[1])):
        if is_file_of_many:
            streams += [_file_batches(Path(path).expanduser(), form, size) for _, path in group]
        else:
            named = itertools.chain(*(_named(place, item, form) for place, item in group))
            streams.append(_batches(named, form, size, skip_unreadable))
    return itertools.chain(*streams)


def _is_npy(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) and Path(item).suffix.lower() == ".npy"


def _named(place: int, item: Any, form: Form) -> Iterable[tuple[str, AnyImage]]:
    image = given.one_image(item, f"images[{place}]", form.pixel_range is not None)
    if not isinstance(image, str):
        return [(f"[{place}]", image)]
    if not (path := Path(image)).exists():
        raise UserError(f"There is no file or folder {path}.")
    if is_listable(path) and not path.is_dir():
        return ((file, file) for file in listed_images(path))
    if path.is_dir() and next(image_files(path), None) is None:
        raise UserError(f"There are no images in {path}.")
    return ((file, file) for file in (image_files(path) if path.is_dir() else [str(path)]))


def _file_batches(path: Path, form: Form, size: int) -> Iterator[NamedBatch]:
    try:
        array = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} cannot be read as an array of pixels: {error}") from None
    try:
        return _array_batches(given.as_one_or_batch(array, "array", form), str(path), form, size)
    except UserError as error:
        raise UserError(f"{path}: the {error}") from None


def _array_batches(array: np.ndarray, name: str, form: Form, size: int) -> Iterator[NamedBatch]:
    for start in range(0, len(array), size):
        batch = conform_batch(np.asarray(array[start : start + size]), form)
        yield [f"{name}[{start + row}]" for row in range(len(batch))], batch


def _batches(
    named: Iterator[tuple[str, AnyImage]], form: Form, size: int, skip_unreadable: bool
) -> Iterator[NamedBatch]:
    while block := list(itertools.islice(named, size)):
        names, images = zip(*block, strict=True)
        outcomes = list(zip(names, try_each(lambda i: read_image(i, form), images), strict=True))
        report_unreadable({n: o for n, o in outcomes if isinstance(o, str)}, skip_unreadable)
        if good := [(name, o) for name, o in outcomes if not isinstance(o, str)]:
            yield [name for name, _ in good], np.stack([pixels for _, pixels in good])
