"""The one way from any image to uint8 pixels of one shape. Training and prediction share it."""

import functools
import io
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from PIL import Image, ImageCms, ImageOps

from dre_jax import xla
from dre_jax.data.decoding import formats
from dre_jax.data.decoding.formats import Header, Picture, UnreadableImage

# A file's path, a PIL image, or an array (H, W, 1 to 4): grey or RGB, and maybe alpha.
AnyImage: TypeAlias = str | Image.Image | np.ndarray
Result = TypeVar("Result")

_MOST_THREADS = 16
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageForm(NamedTuple):
    """What images are made into."""

    shape: tuple[int, ...]  # (H, W, C)
    resample: str = "bilinear"  # Pillow's filter.
    # What becomes black and white in images of more than 8 bits. By default, their type's ends.
    pixel_range: tuple[float, ...] | None = None
    stretch: bool = False  # Change the picture's proportions instead of cropping it.
    srgb: bool = True  # Follow colour profiles and a TIFF's tags.


def read_image(source: AnyImage, form: ImageForm) -> np.ndarray:
    """The picture, upright, as uint8 of the form's shape."""
    content, orientation, profile = picture(source, 4 * max(form.shape[:2]), form.srgb)
    height, width, channels = form.shape
    with formats.unreadable_on_error():
        image = content if isinstance(content, Image.Image) else _as_image(content, form)
        if profile and form.srgb:
            image = _in_srgb(image, profile)
        if orientation in _UPRIGHT:
            image = image.transpose(_UPRIGHT[orientation])
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB" if channels == 3 else "L")
        if image.size != (width, height):
            scaled = Image.Image.resize if form.stretch else ImageOps.fit
            image = scaled(image, (width, height), Image.Resampling[form.resample.upper()])
        return np.asarray(image).reshape(form.shape)


def conform_batch(images: np.ndarray, form: ImageForm) -> np.ndarray:
    """Images (N, H, W, 1 to 4), each changed as its file would be."""
    if images.shape[1:] == tuple(form.shape) and images.dtype == np.uint8:
        return images
    return np.array([read_image(each, form) for each in images], np.uint8).reshape(-1, *form.shape)


def picture(source: AnyImage, least_side: int, srgb: bool = True) -> Picture:
    if isinstance(source, np.ndarray):
        return Picture(source)
    path = _file_of(source)
    if path:
        return formats.read_picture(path, least_side, srgb)
    with formats.unreadable_on_error():
        return formats.picture_of(source)  # type: ignore[arg-type]


def header(source: AnyImage) -> Header:
    path = _file_of(source)
    return formats.read_header(path) if path else Header.of(source)  # type: ignore[arg-type]


def try_each(
    read: Callable[[Any], Result], images: Sequence[Any] | np.ndarray
) -> list[Result | str]:
    """On all cores. For an unreadable image, the result is the cause."""

    def attempt(image: Any) -> Result | str:
        try:
            return read(image)
        except UnreadableImage as error:
            return str(error)

    with warnings.catch_warnings(), ThreadPoolExecutor(min(xla.cores(), _MOST_THREADS)) as pool:
        # Pillow warns of sizes that our own limit allows, and of metadata that we do not read.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        return list(pool.map(attempt, images))


def full_scale(values: np.ndarray) -> int:
    return 1 if values.dtype.kind in "fb" else 65535


def colours(values: np.ndarray) -> np.ndarray:
    """Without any alpha channel."""
    return values[..., : 3 if values.shape[-1] > 2 else 1]


def _file_of(source: AnyImage) -> str | None:
    """A PIL image that was only opened is read from its file, and so exactly as its path is."""
    if isinstance(source, str):
        return source
    path = getattr(source, "filename", None)
    is_unread = path and getattr(source, "tile", None) and source.tell() == 0  # type: ignore[union-attr]
    return os.fsdecode(path) if path and is_unread and os.path.isfile(path) else None  # noqa: PTH113


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Grey images keep their levels, which are often measurements."""
    mode = image.mode if image.mode == "CMYK" else "RGBA" if image.has_transparency_data else "RGB"
    if Header.of(image).channels == 1 or (transform := _to_srgb(profile, mode)) is None:
        return image
    return transform.apply(image.convert(mode))


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that is damaged or is for other channels."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in ImageCms.getProfileDescription(source).lower():
            return None
        # Among threads.
        target = ImageCms.createProfile("sRGB")
        shared = ImageCms.Flags.NOCACHE
        return ImageCms.buildTransform(
            source, target, mode, mode.replace("CMYK", "RGB"), flags=shared
        )
    except (OSError, ImageCms.PyCMSError):
        return None


def _as_image(values: np.ndarray, form: ImageForm) -> Image.Image:
    if values.dtype != np.uint8:
        colour = colours(values)
        alpha = values[..., colour.shape[-1] :] * (255 / full_scale(values))
        values = np.dstack([_eight_bits(colour, form), alpha.clip(0, 255).round()]).astype(np.uint8)
    return Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values)


def _eight_bits(values: np.ndarray, form: ImageForm) -> np.ndarray:
    low, high = form.pixel_range or (0, full_scale(values))
    if not np.isfinite(values).all():
        raise ValueError("some of its values are NaN or infinite")
    if form.pixel_range is None:
        if not low <= values.min() <= values.max() <= high:
            raise ValueError(f"its values are outside 0 to {high}, so their scale is unknown")
        if high > 1 and values.shape[-1] == 3:
            return values >> 8  # As Pillow has it, and stored models expect.
    return np.round((values.astype(np.float32) - low) * (255 / (high - low))).clip(0, 255)
