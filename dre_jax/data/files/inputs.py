"""What to predict on: arrays, image files, folders and .npy files, a batch at a time."""

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax.data.files import images
from dre_jax.data.files.folders import image_files
from dre_jax.data.files.listing import report_unreadable
from dre_jax.data.preprocess import Preprocessing
from dre_jax.errors import UserError

# The inputs' names, and their uint8 pixels at the model's shape.
NamedBatch = tuple[list[str], np.ndarray]


def named_batches(
    inputs: Any, form: Preprocessing, size: int, skip_unreadable: bool = False
) -> Iterator[NamedBatch]:
    """Batches of at most ``size``. Missing paths are refused before the first is read."""
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    is_paths = isinstance(inputs, list | tuple) and all(
        isinstance(each, str | os.PathLike) for each in inputs
    )
    if not is_paths:
        return _array_batches(images.as_batch(inputs, "images"), "", form, size)
    streams = []
    paths = [Path(each).expanduser() for each in inputs]
    for is_array, group in itertools.groupby(paths, lambda path: path.suffix.lower() == ".npy"):
        if is_array:
            streams += [_array_batches(_mapped(path), str(path), form, size) for path in group]
        else:
            files = itertools.chain(*map(_files, group))
            streams.append(_file_batches(files, form, size, skip_unreadable))
    return itertools.chain(*streams)


def _files(path: Path) -> Iterator[str]:
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    if path.is_dir() and next(image_files(path), None) is None:
        raise UserError(f"There are no images in {path}.")
    return image_files(path) if path.is_dir() else iter([str(path)])


def _mapped(path: Path) -> np.ndarray:
    try:
        array = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} cannot be read as an array of pixels: {error}") from None
    # A file holds one image as often as many.
    if array.ndim == 2 or (array.ndim == 3 and array.shape[-1] <= 4):
        array = array[None]
    try:
        return images.as_batch(array, "the array")
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _array_batches(
    array: np.ndarray, name: str, form: Preprocessing, size: int
) -> Iterator[NamedBatch]:
    for start in range(0, len(array), size):
        batch = images.conform_batch(
            np.asarray(array[start : start + size]), form.image_shape, form.resample
        )
        yield [f"{name}[{start + row}]" for row in range(len(batch))], batch


def _file_batches(
    paths: Iterator[str], form: Preprocessing, size: int, skip_unreadable: bool
) -> Iterator[NamedBatch]:
    def read(path: str) -> np.ndarray | str:
        try:
            return images.read_image(path, form.image_shape, form.resample)
        except images.UnreadableImage as error:
            return str(error)

    with ThreadPoolExecutor() as pool:
        while names := list(itertools.islice(paths, size)):
            outcomes = list(zip(names, pool.map(read, names), strict=True))
            report_unreadable({n: o for n, o in outcomes if isinstance(o, str)}, skip_unreadable)
            if good := [(name, o) for name, o in outcomes if not isinstance(o, str)]:
                yield [name for name, _ in good], np.stack([pixels for _, pixels in good])
