"""What a program passes as images: an array, a tensor, a PIL image, a path, or many of them."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from dre_jax.arrays import is_tensor, to_numpy
from dre_jax.data.decoding.images import AnyImage, Form
from dre_jax.errors import UserError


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


def as_one_or_batch(images: Any, name: str, form: Form) -> np.ndarray:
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
    kind, is_sixteen = array.dtype.kind, array.dtype in (np.uint16, np.int16)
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
