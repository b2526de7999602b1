"""From a file to its picture. Pillow reads most; imagecodecs and tifffile read what it cannot."""

import contextlib
import functools
import io
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
from PIL import ExifTags, Image, UnidentifiedImageError

from dre_jax.errors import UserError

# Above a 108-megapixel phone photo. Larger images are refused from their header alone.
MOST_PIXELS = 120_000_000
LONGEST_SIDE = 65_535
HEIC_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
_IMAGE_NAME = re.compile(
    r".\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|p[pgbn]m|jp2|hei[cf]|hif)\Z", re.IGNORECASE
)
# Pillow knows others, such as EPS, that start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "HEIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftyphevc")
_HEIC_ADVICE = "HEIC images need the heic extra: pip install pillow-heif"
_TOO_LARGE = f"more than the limit of {MOST_PIXELS // 10**6} megapixels"
_GREY_MODES = frozenset({"1", "L", "LA", "La", "I", "F", "I;16", "I;16B", "I;16L", "I;16N"})
_JPEG_END = b"\xff\xd9"


class UnreadableImage(UserError):
    """Its message is the cause alone, without the file's name."""


class Picture(NamedTuple):
    content: Image.Image | np.ndarray  # An array (H, W, C) if it has more than 8 bits.
    orientation: int = 1  # As EXIF numbers it.
    profile: bytes | None = None  # ICC


class Header(NamedTuple):
    height: int
    width: int
    channels: int  # 1 or 3
    is_deep: bool  # Whether it has more than 8 bits.
    has_frames: bool = False  # Whether it is animated, or has several pages.

    @classmethod
    def of(cls, content: Image.Image | np.ndarray) -> "Header":
        if isinstance(content, np.ndarray):
            height, width, channels = content.shape
            return cls(height, width, 3 if channels > 2 else 1, content.dtype != np.uint8)
        channels = 1 if content.mode in _GREY_MODES else 3
        return cls(content.height, content.width, channels, content.mode.startswith(("I", "F")))


def read_picture(path: str, least_side: int, srgb: bool) -> Picture:
    """A JPEG may come at a fraction of its size, down to ``least_side``, which is far faster."""
    with unreadable_on_error():
        image = _open(path)
        if image is None:
            return _read_unusual(path)
        with image:
            if _has_deep_colour(image) or (srgb and _is_deep_grey_tiff(image)):
                content = _read_unusual(path).content
                return Picture(content, _orientation(image), image.info.get("icc_profile"))
            try:
                is_drafted = not srgb or image.format != "HEIF"
                return picture_of(_loaded(image, least_side) if is_drafted else image)
            except OSError:
                if image.format == "JPEG" and (whole := _with_its_end(path, least_side)):
                    return picture_of(whole)
                raise


def read_header(path: str) -> Header:
    with unreadable_on_error():
        image = _open(path)
        if image is None:
            return Header.of(_read_unusual(path).content)
        with image:
            header = Header.of(image)
            # Pillow gives a TIFF's size upright. A PNG would be decoded whole to find the tag.
            is_cheap = image.format != "PNG" or "exif" in image.info
            if image.format != "TIFF" and is_cheap and 5 <= _orientation(image) <= 8:
                header = header._replace(height=header.width, width=header.height)
            has_frames = image.format != "MPO" and getattr(image, "is_animated", False)
            is_deep = header.is_deep or _has_deep_colour(image)
            return header._replace(is_deep=is_deep, has_frames=has_frames)


def picture_of(image: Image.Image) -> Picture:
    image.load()  # It turns a TIFF upright, and drops the tag.
    content = np.asarray(image)[..., None] if Header.of(image).is_deep else image
    return Picture(content, _orientation(image), image.info.get("icc_profile"))


@contextlib.contextmanager
def unreadable_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Decoders raise many kinds on damaged files.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImage(cause) from None


def has_image_suffix(name: str) -> bool:
    return _IMAGE_NAME.search(name) is not None


def decoder_identity() -> tuple[object, ...]:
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


def _open(path: str) -> Image.Image | None:
    """None if Pillow does not understand the file."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF and then turns it wrongly.
        is_tiff = Path(path).suffix.lower() in (".tif", ".tiff")
        image = Image.open(
            io.BytesIO(Path(path).read_bytes()) if is_tiff else path, formats=_formats()
        )
    except Image.DecompressionBombError:
        raise UnreadableImage(_TOO_LARGE) from None
    except (UnidentifiedImageError, ValueError):
        return None
    try:
        _check_size(image.height, image.width)
    except UnreadableImage:
        image.close()
        raise
    return image


def _loaded(image: Image.Image, least_side: int) -> Image.Image:
    image.draft(None, (least_side, least_side))
    image.load()
    return image


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged EXIF data says nothing about the pixels.
        return 1


def _with_its_end(path: str, least_side: int) -> Image.Image | None:
    """A JPEG that lacks only its end marker: the picture is the same whatever follows the file."""
    content = Path(path).read_bytes().removesuffix(_JPEG_END[:1])
    first, second = (
        _loaded(Image.open(io.BytesIO(content + filler + _JPEG_END)), least_side)
        for filler in (b"", b"\x55" * 1024)
    )
    return first if first.tobytes() == second.tobytes() else None


def _has_deep_colour(image: Image.Image) -> bool:
    """Pillow would keep only the high byte, and misreads a TIFF with separate planes."""
    if image.format == "TIFF":
        tags = image.tag_v2  # type: ignore[attr-defined]
        is_premultiplied = tags.get(ExifTags.Base.ExtraSamples) == (1,)
        bits = np.max(tags.get(ExifTags.Base.BitsPerSample, 1))
        return image.mode.startswith("RGB") and bits > 8 and not is_premultiplied
    return image.format == "PNG" and image.tile[0][3] in ("RGB;16B", "RGBA;16B", "LA;16B")  # type: ignore[attr-defined]


def _is_deep_grey_tiff(image: Image.Image) -> bool:
    """Pillow would ignore that white is zero, and the sign of some types."""
    return image.format == "TIFF" and Header.of(image).is_deep


def _read_unusual(path: str) -> Picture:
    with Path(path).open("rb") as file:
        start = file.read(24)
    if start.startswith(b"\x89PNG") and len(start) == 24:
        import imagecodecs

        _check_size(*struct.unpack(">II", start[16:]))
        return Picture(np.atleast_3d(imagecodecs.png_decode(Path(path).read_bytes())))
    if start.startswith((b"II", b"MM")):
        return _read_tiff(path)
    is_heic = start[4:12] in _HEIC_BRANDS and "HEIF" not in _formats()
    raise UnreadableImage(_HEIC_ADVICE if is_heic else "not an image, or damaged")


def _read_tiff(path: str) -> Picture:
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        _check_size(page.imagelength * page.imagedepth, page.imagewidth)
        kind = getattr(page.photometric, "name", "")
        if page.samplesperpixel > 4 or kind not in ("RGB", "MINISBLACK", "MINISWHITE"):
            raise UnreadableImage(f"its {page.samplesperpixel} bands are not grey or RGB")
        pixels = page.asarray()
        if "S" in page.axes:
            pixels = np.moveaxis(pixels, page.axes.index("S"), -1)
        # A fourth band that is not marked as alpha may be infrared.
        pixels = np.atleast_3d(pixels)[..., : 3 if page.extrasamples[:1] == (0,) else 4]
        if kind == "MINISWHITE":
            black = {"f": 1, "i": -1}.get(pixels.dtype.kind, (1 << page.bitspersample) - 1)
            pixels[..., 0] = black - pixels[..., 0]
        return Picture(pixels, page.tags.valueof("Orientation", 1), page.iccprofile)


def _check_size(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise UnreadableImage(_TOO_LARGE)
    if max(height, width) > LONGEST_SIDE:  # Each row, and each step of scaling, takes memory.
        raise UnreadableImage(f"a side is longer than the limit of {LONGEST_SIDE:,} pixels")
