"""Images as programs give them: arrays, tensors, PIL images, paths, folders and tables."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dre_jax.arrays import is_frame, is_tensor, to_numpy
from dre_jax.data.decoding.files import report_unreadable
from dre_jax.data.decoding.images import AnyImage, ImageForm, conform_batch, read_image, try_each
from dre_jax.data.listing.csv_files import listed_images
from dre_jax.data.listing.folders import image_files
from dre_jax.data.listing.layout import is_listable
from dre_jax.errors import UserError

# The inputs' names, and their uint8 pixels at the model's shape.
NamedBatch = tuple[list[str], np.ndarray]


def separate(images: Any) -> list[Any] | None:
    """The items of any sequence. None for an array of pixels, also as nested lists."""
    if isinstance(images, str | os.PathLike | Image.Image):
        return [images]
    if is_tensor(images) or isinstance(images, Mapping | bytes) or not isinstance(images, Iterable):
        return None
    if hasattr(images, "__array__"):
        array = np.asarray(images)
        if array.ndim == 0 or array.dtype.kind not in "OU":
            return None
    items = list(images)
    return None if items and isinstance(items[0], list | tuple | int | float) else items


def one_image(item: Any, name: str, has_range: bool) -> AnyImage:
    if isinstance(item, str | os.PathLike):
        return os.path.expanduser(item)  # noqa: PTH111
    if isinstance(item, Image.Image):
        return item
    array = _pixels(item, name, has_range)
    if array.ndim not in (2, 3):
        raise UserError(f"{name} must be one image, (H, W, C) or (H, W); it is {array.shape}.")
    is_planar = array.ndim == 3 and len(array) <= 4 < array.shape[-1]
    return _checked(np.atleast_3d(np.moveaxis(array, 0, -1) if is_planar else array)[None], name)[0]


def as_batch(images: Any, name: str, has_range: bool = False) -> np.ndarray:
    """An array of several images, as (N, H, W, C)."""
    return _channels_last(_pixels(images, name, has_range), name)


def as_one_or_batch(images: Any, name: str, form: ImageForm) -> np.ndarray:
    """As `as_batch`, for a model to read. It may also be a single image."""
    array = _pixels(images, name, form.pixel_range is not None)
    height, width, channels = form.shape
    if array.ndim == 2 and array.shape[1] in (height * width, height * width * channels):
        raise UserError(f"{name} has shape {array.shape}. Reshape flat rows to (N, H, W, C).")
    # Three grey images have this shape too.
    is_planar = array.ndim == 3 and len(array) == channels == 3 and array.shape[-1] > 4
    if is_planar and not is_tensor(images):
        raise UserError(
            f"{name} has shape {array.shape}, which is one image with its channels first, or three "
            f"grey ones. Pass {name}[None] for the one, or {name}[..., None] for the three."
        )
    is_one = is_planar or array.ndim == 2 or (array.ndim == 3 and array.shape[-1] <= 4)
    return _channels_last(array[None] if is_one else array, name)


def _channels_last(array: np.ndarray, name: str) -> np.ndarray:
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4 and array.shape[1] <= 4 < array.shape[-1]:
        array = np.moveaxis(array, 1, -1)
    return _checked(array, name)


def _checked(array: np.ndarray, name: str) -> np.ndarray:
    if array.ndim != 4 or not 1 <= array.shape[-1] <= 4 or 0 in array.shape[1:]:
        raise UserError(f"{name} must have shape (N, H, W, C); it has shape {array.shape}.")
    return array


def _pixels(images: Any, name: str, has_range: bool) -> np.ndarray:
    """As uint8, unless they need 16 bits or the model has a range for such images."""
    try:
        array = to_numpy(images)
    except ValueError:
        raise UserError(f"{name} holds rows of several lengths.") from None
    kind = array.dtype.kind
    is_sixteen = array.dtype in (np.uint16, np.int16)
    if array.dtype == np.uint8 or (has_range and is_sixteen):
        return array
    if kind in "iu" and (array.size == 0 or 0 <= array.min() <= array.max() <= 255):
        return array.astype(np.uint8)
    if is_sixteen:
        return array
    # PyTorch keeps float images in [0, 1]. Other floats have no such convention.
    if is_tensor(images) and kind == "f" and np.all((array >= 0) & (array <= 1)):
        return np.round(array * 255).astype(np.uint8)
    raise UserError(
        f"{name} must be uint8 pixels from 0 to 255, not {array.dtype}. For floats in [0, 1], pass "
        f"({name} * 255).round().astype('uint8'), without any normalisation."
    )


def named_batches(
    inputs: Any, form: ImageForm, size: int, skip_unreadable: bool = False
) -> Iterator[NamedBatch]:
    """Batches of at most ``size``. Missing paths are refused before the first is read."""
    items = separate(listed_images(inputs) if is_frame(inputs) else inputs)
    if items is None:
        return _array_batches(as_one_or_batch(inputs, "images", form), "", form, size)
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


def _named(place: int, item: Any, form: ImageForm) -> Iterable[tuple[str, AnyImage]]:
    image = one_image(item, f"images[{place}]", form.pixel_range is not None)
    if not isinstance(image, str):
        return [(f"[{place}]", image)]
    path = Path(image)
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    if is_listable(path) and not path.is_dir():
        return ((file, file) for file in listed_images(path))
    if path.is_dir() and next(image_files(path), None) is None:
        raise UserError(f"There are no images in {path}.")
    return ((file, file) for file in (image_files(path) if path.is_dir() else [str(path)]))


def _file_batches(path: Path, form: ImageForm, size: int) -> Iterator[NamedBatch]:
    try:
        array = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} cannot be read as an array of pixels: {error}") from None
    try:
        return _array_batches(as_one_or_batch(array, "array", form), str(path), form, size)
    except UserError as error:
        raise UserError(f"{path}: the {error}") from None


def _array_batches(
    array: np.ndarray, name: str, form: ImageForm, size: int
) -> Iterator[NamedBatch]:
    for start in range(0, len(array), size):
        batch = conform_batch(np.asarray(array[start : start + size]), form)
        yield [f"{name}[{start + row}]" for row in range(len(batch))], batch


def _batches(
    named: Iterator[tuple[str, AnyImage]], form: ImageForm, size: int, skip_unreadable: bool
) -> Iterator[NamedBatch]:
    while block := list(itertools.islice(named, size)):
        names, images = zip(*block, strict=True)
        outcomes = list(zip(names, try_each(lambda i: read_image(i, form), images), strict=True))
        report_unreadable({n: o for n, o in outcomes if isinstance(o, str)}, skip_unreadable)
        good = [(name, o) for name, o in outcomes if not isinstance(o, str)]
        if good:
            yield [name for name, _ in good], np.stack([pixels for _, pixels in good])
