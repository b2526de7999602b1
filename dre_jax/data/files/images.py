"""From any image, file or array, to uint8 pixels of one shape. Training and prediction share it."""

import functools
import math
import re
from pathlib import Path

import numpy as np
import PIL
from PIL import Image, ImageOps, UnidentifiedImageError

from dre_jax.errors import UserError

# Above a 108-megapixel phone photo. Larger images are refused from their header alone.
MOST_PIXELS = 120_000_000
HEIC_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
_IMAGE_NAME = re.compile(
    r".\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|p[pgbn]m|jp2|hei[cf]|hif)\Z", re.IGNORECASE
)
# Pillow knows others, such as EPS, that start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "HEIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftyphevc")
_HEIC_ADVICE = "HEIC images need the heic extra: pip install pillow-heif"
_GREY_MODES = frozenset({"1", "L", "LA", "La", "I", "F", "I;16", "I;16B", "I;16L", "I;16N"})


class UnreadableImage(UserError):
    """Its message is the cause alone, without the file's name."""


def read_image(path: Path | str, shape: tuple[int, ...], resample: str = "bilinear") -> np.ndarray:
    """The file's picture, upright, as uint8 of ``shape`` (H, W, C)."""
    with _open(path) as image:
        try:
            # A JPEG decodes several times faster at a fraction of its size.
            image.draft(None, (4 * max(shape[:2]),) * 2)
            return _conform(ImageOps.exif_transpose(image), shape, resample)
        except Exception as error:  # Decoders raise many kinds on damaged files.
            raise UnreadableImage(str(error) or type(error).__name__) from None


def peek(path: Path | str) -> tuple[int, int, int]:
    """The height, width and channels (1 or 3) in the file's header."""
    with _open(path) as image:
        return image.height, image.width, 1 if image.mode in _GREY_MODES else 3


def conform_batch(
    images: np.ndarray, shape: tuple[int, ...], resample: str = "bilinear"
) -> np.ndarray:
    """uint8 images (N, H, W, 1 to 4), each changed as its file would be."""
    if images.shape[1:] == tuple(shape):
        return images
    result = np.empty((len(images), *shape), np.uint8)
    for index, pixels in enumerate(images):
        result[index] = conform_array(pixels, shape, resample)
    return result


def conform_array(pixels: np.ndarray, shape: tuple[int, ...], resample: str) -> np.ndarray:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    return _conform(image, shape, resample)


def as_batch(images: object, name: str) -> np.ndarray:
    """A user's array as uint8 (N, H, W, C). Floats are refused: their scale is unknown."""
    try:
        array = np.asarray(images)
    except ValueError:
        raise UserError(f"{name} holds images of several sizes; an array needs one.") from None
    if array.ndim == 3 and array.shape[-1] > 4:
        array = array[..., None]
    if array.ndim != 4 or not 1 <= array.shape[-1] <= 4 or 0 in array.shape[1:]:
        hint = ""
        if array.ndim == 4 and array.shape[1] in (1, 3):
            hint = f" For channels first, pass {name}.transpose(0, 2, 3, 1)."
        elif array.ndim == 3:
            hint = f" For a single image, pass {name}[None]."
        raise UserError(f"{name} must have shape (N, H, W, C); it has shape {array.shape}.{hint}")
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind in "iu" and (array.size == 0 or 0 <= array.min() <= array.max() <= 255):
        return array.astype(np.uint8)
    raise UserError(
        f"{name} must be uint8 pixels from 0 to 255, not {array.dtype}. For floats in [0, 1], pass "
        f"({name} * 255).round().astype('uint8'), without any normalisation."
    )


def has_image_suffix(name: str) -> bool:
    return _IMAGE_NAME.search(name) is not None


def decoder_identity() -> tuple[str, ...]:
    """What decides a file's pixels, or whether it can be read at all."""
    return (PIL.__version__, *_formats())


def require_heic() -> None:
    if "HEIF" not in _formats():
        raise UserError(_HEIC_ADVICE + ".")


@functools.cache
def _formats() -> tuple[str, ...]:
    Image.init()
    try:
        import pillow_heif
    except ImportError:
        pass
    else:
        pillow_heif.register_heif_opener()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _open(path: Path | str) -> Image.Image:
    too_large = f"more than the limit of {MOST_PIXELS // 10**6} megapixels"
    try:
        image = Image.open(path, formats=_formats())
    except Image.DecompressionBombError:
        raise UnreadableImage(too_large) from None
    except UnidentifiedImageError:
        with Path(path).open("rb") as file:
            is_heic = file.read(12)[4:] in _HEIC_BRANDS and "HEIF" not in _formats()
        raise UnreadableImage(_HEIC_ADVICE if is_heic else "not an image, or damaged") from None
    except Exception as error:
        raise UnreadableImage(getattr(error, "strerror", None) or str(error)) from None
    if math.prod(image.size) > MOST_PIXELS:
        image.close()
        raise UnreadableImage(too_large)
    return image


def _conform(image: Image.Image, shape: tuple[int, ...], resample: str) -> np.ndarray:
    height, width, channels = shape
    image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if channels == 3 else "L")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling[resample.upper()])
    return np.asarray(image).reshape(shape)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips these modes instead of scaling them.
    if not image.mode.startswith(("I", "F")):
        return image
    values, top = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= top:
        raise ValueError(f"its 32-bit values are outside 0 to {top}, so their scale is unknown")
    return Image.fromarray(np.round(values * (255 / top)).astype(np.uint8))
